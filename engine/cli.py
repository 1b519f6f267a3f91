"""The `transom` command. Text goes to standard output, and everything else to standard error."""

import argparse
import contextlib
import dataclasses
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import transom
from transom.engine import cli_attention
from transom.engine.batch_input import InputFile
from transom.engine.batch_job import run_batch
from transom.engine.batch_output import OutputFile
from transom.engine.cli_flags import (
    ATTENTION_FLAGS,
    DEFAULT_MAX_TOKENS,
    ENGINE_FLAGS,
    LOAD_FLAGS,
    MODEL_FLAGS,
    RESULT_FLAGS,
    SAMPLING_FLAGS,
    SIZE_FLAGS,
    SPECULATIVE_FLAGS,
    WEIGHT_FLAGS,
    Flags,
    Parser,
    engine_options,
    given,
)
from transom.engine.outputs import NOT_FINITE
from transom.engine.server.settings import API_KEY_VARIABLE, Settings
from transom.models.causal_lm import dtype_of
from transom.models.loading import Checkpoint
from transom.models.quantization import held_in_fp8
from transom.models.saving import check_destination
from transom.models.weights import DTYPES
from transom.pallas_kernels import dispatch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# They change how fast answers come and not what they are, so a job may be resumed with other values.
_TUNING = {"page_size", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "gpu_memory_utilization"}
_TUNING |= {"enable_prefix_caching", "attention_backend", "tensor_parallel_size"}
_SERVER_FLAGS: Flags = {
    "host": {"help": f"address to listen on; default: {Settings.host}"},
    "port": {"type": int, "help": f"0 picks a free one; default: {Settings.port}"},
    "served_model_name": {"help": "the name by which requests ask for the model; default: --model"},
    "api_key": {"help": f"clients must send it; default: ${API_KEY_VARIABLE}, which other users cannot see"},
    "max_queue_len": {"type": int, "help": f"sequences beyond --max-num-seqs; default: {Settings.max_queue_len}"},
    "max_body_bytes": {"type": int, "help": f"largest body of a request; default: {Settings.max_body_bytes}"},
}


def _new_llm(args: argparse.Namespace) -> transom.LLM:
    return transom.LLM(args.model, **engine_options(args))


@contextlib.contextmanager
def _open_llm(args: argparse.Namespace) -> Iterator[tuple[transom.LLM, transom.SamplingParams]]:
    overrides = given(args, SAMPLING_FLAGS | RESULT_FLAGS)
    transom.SamplingParams(**overrides)  # Refuses a bad value before the model loads.
    with _new_llm(args) as llm:
        defaults = llm.get_default_sampling_params()
        most = max(defaults.max_tokens or DEFAULT_MAX_TOKENS, overrides.get("min_tokens", 0))
        overrides.setdefault("max_tokens", most)
        yield llm, dataclasses.replace(defaults, **overrides)
        if "speculative" in args:
            _report_acceptance(llm.stats())


def _report_acceptance(stats: dict[str, Any]) -> None:
    accepted, drafted, rounds = (stats[name] for name in ("accepted_tokens", "drafted_tokens", "draft_rounds"))
    rates = f" ({accepted / drafted:.0%}), {1 + accepted / rounds:.2f} tokens a round" if drafted else ""
    print(f"Accepted {accepted} of {drafted} drafted tokens{rates}", file=sys.stderr)


def _print_answers(llm: transom.LLM, prompt: Any, params: transom.SamplingParams) -> str:
    """Prints the first answer as it grows, and any others after it. Returns the first."""
    texts: list[list[str]] = [[] for _ in range(params.n)]
    with contextlib.closing(llm.stream(prompt, params)) as deltas:
        for delta in deltas:
            if delta.finish_reason == "error":
                raise ValueError(NOT_FINITE)
            texts[delta.index].append(delta.text)
            if delta.index == 0:
                print(delta.text, end="", flush=True)
    print("", *("".join(parts) for parts in texts[1:]), sep="\n\n", flush=True)
    return "".join(texts[0])


def _generate(args: argparse.Namespace) -> None:
    if args.input or args.output or args.resume:
        return _generate_file(args)
    if "logprobs" in args:
        raise ValueError("--logprobs needs --input and --output")
    prompt = args.prompt
    if prompt is None and not sys.stdin.isatty():
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"standard input is not UTF-8 (at byte {error.start})") from None
    if not prompt:
        raise ValueError("the prompt is empty: give it as an argument or on standard input")
    with _open_llm(args) as (llm, params):
        _print_answers(llm, [{"role": "user", "content": prompt}] if args.chat else prompt, params)


def _generate_file(args: argparse.Namespace) -> None:
    if not (args.input and args.output) or args.prompt is not None:
        raise ValueError("a batch job takes both --input and --output, and no prompt")
    source = InputFile.read(args.input)
    flags = given(args, SAMPLING_FLAGS | RESULT_FLAGS | ENGINE_FLAGS) | {"model": args.model, "chat": args.chat}
    settings = {name: value for name, value in flags.items() if name not in _TUNING}
    for name in {"model", "config", "tokenizer"} & settings.keys():
        settings[name] = os.path.normpath(settings[name])
    with OutputFile.open(args.output, source, settings, resume=args.resume) as output:
        if source.lines.keys() - output.failed.keys():
            args.max_model_len = output.max_model_len or flags.get("max_model_len")
            with _open_llm(args) as (llm, params):
                output.max_model_len = llm.stats()["max_model_len"]
                # Enough lines are under way to refill every slot, and few enough for any file.
                run_batch(llm, source, output, params, chat=args.chat, in_flight=4 * llm.stats()["max_num_seqs"])
    if failed := sum(output.failed.values()):
        raise ValueError(f'{failed} of {len(source.lines)} lines failed: see "error" in {args.output}')


def _chat(args: argparse.Namespace) -> None:
    start = [{"role": "system", "content": args.system}] if args.system else []
    messages, interactive = start, sys.stdin.isatty()
    with _open_llm(args) as (llm, params):
        llm.get_tokenizer().apply_chat_template(
            [*start, {"role": "user", "content": "?"}]
        )  # Fails before anyone types.
        if interactive:
            print("Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
        while True:
            print("> " * interactive, end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return
            text = line.removeprefix("\ufeff").rstrip("\r\n")
            if text == "/clear":
                messages = start
            elif text.strip():
                asked = [*messages, {"role": "user", "content": text}]
                try:
                    messages = [*asked, {"role": "assistant", "content": _print_answers(llm, asked, params)}]
                except (KeyboardInterrupt, ValueError) as error:
                    if not interactive:
                        raise
                    print(f"\n{str(error) or 'Stopped'}. That turn is forgotten.", file=sys.stderr)


def _serve(args: argparse.Namespace) -> None:
    defaults = {"served_model_name": args.model, "api_key": os.environ.get(API_KEY_VARIABLE)}
    settings = Settings(**defaults | given(args, _SERVER_FLAGS))
    try:
        from transom.engine.server import run
    except ModuleNotFoundError as error:
        raise ValueError(f"{error.name} is missing: install Transom with its serve extra, transom[serve]") from None
    with run.bind(settings) as listener, _new_llm(args) as llm:
        run.prepare(llm, settings).run([listener])


def _convert(args: argparse.Namespace) -> None:
    check_destination(args.dest, overwrite=args.overwrite)
    checkpoint = Checkpoint.open(args.source, **given(args, LOAD_FLAGS))
    with jax.default_device(dispatch.host_device()):  # The model need not fit the GPU.
        model = checkpoint.fill(checkpoint.build(args.dtype or checkpoint.weights.dtype, **given(args, WEIGHT_FLAGS)))
    transom.save(model, args.dest, overwrite=args.overwrite)
    print(f"Saved {args.dest} in {'FP8 and ' * bool(held_in_fp8(model))}{dtype_of(model)}", file=sys.stderr)


def _parser() -> Parser:
    parser = Parser(prog="transom", description=transom.__doc__)
    parser.add_argument("--version", action="version", version=transom.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate = commands.add_parser("generate", help="continue a prompt, or a file of them")
    generate.set_defaults(run=_generate)
    generate.add_argument("prompt", nargs="?", help="default: standard input")
    generate.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    generate.add_argument("--input", type=Path, help="JSON Lines, or text with one prompt a line")
    generate.add_argument("--output", type=Path, help="JSON Lines file to create")
    generate.add_argument("--resume", action="store_true", help="continue an output that exists")
    generate.add_flags("results", RESULT_FLAGS)

    chat = commands.add_parser("chat", help="talk to a model, one message a line")
    chat.set_defaults(run=_chat)
    chat.add_argument("--system", help="the system message")

    serve = commands.add_parser("serve", help="answer OpenAI's API over HTTP")
    serve.set_defaults(run=_serve)
    serve.add_flags("server", _SERVER_FLAGS)

    for command in (generate, chat, serve):
        command.add_argument("--model", default=DEFAULT_MODEL, help="hub id or folder; default: %(default)s")
        if command is not serve:  # There, each request has its own.
            command.add_flags("sampling", SAMPLING_FLAGS)
        command.add_flags("engine", ENGINE_FLAGS)
        command.add_flags("speculation", SPECULATIVE_FLAGS)

    convert = commands.add_parser("convert", help="save a checkpoint in Transom's orbax format")
    convert.set_defaults(run=_convert)
    convert.add_argument("source", help="hub id or folder")
    convert.add_argument("dest", help="folder to create")
    convert.add_argument("--dtype", choices=DTYPES, help="default: as the source stores it")
    convert.add_argument("--overwrite", action="store_true", help="replace an earlier Transom checkpoint")
    convert.add_flags("loading", LOAD_FLAGS | WEIGHT_FLAGS)

    info = commands.add_parser("info", help="show versions, devices and the attention backend")
    info.set_defaults(run=cli_attention.info)
    info.add_argument("--model", help="also say which attention this model gets, and why")
    info.add_flags("engine", MODEL_FLAGS | ATTENTION_FLAGS)

    tune = commands.add_parser("tune", help="find the fastest attention settings for a model on this device")
    tune.set_defaults(run=cli_attention.tune)
    tune.add_argument("--model", default=DEFAULT_MODEL, help="hub id or folder; default: %(default)s")
    tune.add_argument("--context", type=int, default=2048, help="typical length of a sequence; default: %(default)s")
    tune.add_argument("--force", action="store_true", help="time shapes that have been tuned before too")
    tune.add_flags("engine", MODEL_FLAGS | ATTENTION_FLAGS | SIZE_FLAGS)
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
