"""The `transom` command. Text goes to standard output, and everything else to standard error."""

import argparse
import dataclasses
import importlib.metadata
import logging
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

import transom
from transom.engine.compile_cache import compile_cache_folder
from transom.models.loading import LOAD_FORMATS, Checkpoint
from transom.models.registry import FAMILIES
from transom.models.saving import check_destination
from transom.models.weights import DTYPES
from transom.pallas_kernels import dispatch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_TOKENS = 256

# Keyword name -> arguments of its flag. A flag that is not given leaves the keyword at its default.
Flags = dict[str, dict[str, Any]]
_LOAD_FLAGS: Flags = {
    "config": {"help": "hub id or folder whose config.json replaces the checkpoint's"},
    "revision": {"help": "branch, tag or commit of a hub id"},
    "load_format": {"choices": LOAD_FORMATS, "help": "dummy draws random weights"},
}
_ENGINE_FLAGS: Flags = _LOAD_FLAGS | {
    "tokenizer": {"help": "hub id or folder whose tokenizer replaces the model's"},
    "dtype": {"choices": DTYPES, "help": "default: float32 on a CPU, 16 bits on a GPU"},
    "kv_cache_dtype": {"choices": DTYPES, "help": "default: the model's dtype"},
    "page_size": {"type": int, "help": "tokens per page"},
    "max_model_len": {"type": int, "help": "most tokens in a prompt and its answer together"},
    "max_num_seqs": {"type": int, "help": "most sequences that run at once"},
    "max_num_batched_tokens": {"type": int, "help": "most tokens in a step"},
    "kv_cache_memory_bytes": {"type": int, "help": "size of the KV cache"},
    "gpu_memory_utilization": {"type": float, "help": "share of JAX's GPU memory to fill"},
    "attention_backend": {"choices": dispatch.BACKENDS, "help": "what serves decode steps"},
}
_SAMPLING_FLAGS: Flags = {
    "temperature": {"type": float, "help": "0 is greedy; default: from generation_config.json"},
    "max_tokens": {"type": int, "help": f"default: from generation_config.json, or else {DEFAULT_MAX_TOKENS}"},
    "seed": {"type": int, "help": "makes sampling repeatable"},
    "stop_token_ids": {"type": int, "nargs": "+", "metavar": "ID", "help": "further tokens that end generation"},
    "ignore_eos": {"action": "store_true", "help": "carry on past the end-of-sequence token"},
    "skip_special_tokens": {"action": argparse.BooleanOptionalAction, "help": "leave special tokens out of the text"},
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")

    def add_flags(self, title: str, flags: Flags) -> None:
        group = self.add_argument_group(title)
        for name, options in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **options)


def _given(args: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: getattr(args, name) for name in flags if name in args}


def _generate(args: argparse.Namespace) -> None:
    prompt = args.prompt
    if prompt is None and not sys.stdin.isatty():
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"standard input is not UTF-8 (at byte {error.start})") from None
    if not prompt:
        raise ValueError("the prompt is empty: give it as an argument or on standard input")
    overrides = _given(args, _SAMPLING_FLAGS)
    transom.SamplingParams(**overrides)  # Refuses a bad value before the model loads.
    llm = transom.LLM(args.model, **_given(args, _ENGINE_FLAGS))
    defaults = llm.get_default_sampling_params()
    overrides.setdefault("max_tokens", defaults.max_tokens or DEFAULT_MAX_TOKENS)
    params = dataclasses.replace(defaults, **overrides)
    if args.chat:
        [result] = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=sys.stderr.isatty())
    else:
        [result] = llm.generate(prompt, params, use_tqdm=sys.stderr.isatty())
    if result.outputs[0].finish_reason == "error":
        raise ValueError("the model's logits were not finite: its weights hold NaN, or overflow in this dtype")
    print(result.outputs[0].text, flush=True)


def _convert(args: argparse.Namespace) -> None:
    check_destination(args.dest, overwrite=args.overwrite)
    checkpoint = Checkpoint.open(args.source, **_given(args, _LOAD_FLAGS))
    with jax.default_device(dispatch.host_device()):  # The model need not fit the GPU.
        model = checkpoint.fill(checkpoint.build(args.dtype or checkpoint.weights.dtype))
    transom.save(model, args.dest, overwrite=args.overwrite)
    print(f"Saved {args.dest} in {model.dtype}", file=sys.stderr)


def _info(args: argparse.Namespace) -> None:
    device = dispatch.default_device()
    obstacle = dispatch.device_obstacle(device)
    packages = ("jax", "jaxlib", "flax", "orbax-checkpoint", "tokenizers")
    facts = {"transom": transom.__version__, "python": platform.python_version()}
    facts |= {name: importlib.metadata.version(name) for name in packages}
    facts |= {
        "devices": f"{jax.local_device_count(device.platform)} x {device.device_kind}",
        "decode attention": f"xla ({obstacle})" if obstacle else "mosaic",
        "architectures": ", ".join(FAMILIES),
        "compile cache": str(compile_cache_folder() or "off"),
    }
    for name, value in facts.items():
        print(f"{name + ':':18}{value}")


def _parser() -> _Parser:
    parser = _Parser(prog="transom", description=transom.__doc__)
    parser.add_argument("--version", action="version", version=transom.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate = commands.add_parser("generate", help="continue a prompt")
    generate.set_defaults(run=_generate)
    generate.add_argument("prompt", nargs="?", help="default: standard input")
    generate.add_argument("--model", default=DEFAULT_MODEL, help="hub id or folder; default: %(default)s")
    generate.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    generate.add_flags("sampling", _SAMPLING_FLAGS)
    generate.add_flags("engine", _ENGINE_FLAGS)

    convert = commands.add_parser("convert", help="save a checkpoint in Transom's orbax format")
    convert.set_defaults(run=_convert)
    convert.add_argument("source", help="hub id or folder")
    convert.add_argument("dest", help="folder to create")
    convert.add_argument("--dtype", choices=DTYPES, help="default: as the source stores it")
    convert.add_argument("--overwrite", action="store_true", help="replace an earlier Transom checkpoint")
    convert.add_flags("loading", _LOAD_FLAGS)

    commands.add_parser("info", help="show versions, devices and the attention backend").set_defaults(run=_info)
    return parser


def _hush_abandoned_io() -> None:
    """When one of orbax's reads or writes fails, it logs a traceback for that one and for all others under way."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logger, handler = logging.getLogger("transom"), logging.StreamHandler()
    logger.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    logger.addHandler(handler)
    logger.propagate = False  # orbax gives the root logger a handler too.
    _hush_abandoned_io()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
        return 141
    except (ValueError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        message = " ".join(str(error).splitlines())
        if message.startswith("RESOURCE_EXHAUSTED"):
            message += " (lower --gpu-memory-utilization or --max-num-batched-tokens, or use a smaller model)"
        print(f"transom: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0
