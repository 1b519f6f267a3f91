"""`transom info`, which lists the kernels that a model gets here, and `transom tune`, which tunes its attention."""

import argparse
import dataclasses
import importlib.metadata
import platform
from typing import Any

import jax

import transom
from transom.engine.api.checks import check_int
from transom.engine.api.config import AttentionOptions, SizeOptions, StepKind
from transom.engine.build import plan_step
from transom.engine.cli.flags import ATTENTION_FLAGS, LOAD_FLAGS, MODEL_FLAGS, SIZE_FLAGS, WEIGHT_FLAGS, given
from transom.engine.forward.plan import AttentionPlan
from transom.engine.runner.compilation.disk_cache import compile_cache_folder
from transom.engine.runner.memory import requested_limits
from transom.engine.runner.packing.buckets import Bucket
from transom.models.checkpoint.load import Checkpoint
from transom.models.families.registry import FAMILIES
from transom.pallas_kernels.attention.problem import Problem
from transom.pallas_kernels.attention.tune import tune_attention
from transom.pallas_kernels.target import Target, default_device
from transom.pallas_kernels.tuning import cache as tuning_cache


def _plan(args: argparse.Namespace, device: Any) -> AttentionPlan:
    """Returns the model's attention plan, from its config alone. No weights are fetched."""
    options: dict[str, Any] = given(args, LOAD_FLAGS) | {"load_format": "dummy"}
    checkpoint = Checkpoint.open(args.model, **options)
    model = checkpoint.build(getattr(args, "dtype", None), getattr(args, "quantization", None))
    attention = AttentionOptions(**given(args, ATTENTION_FLAGS))
    return plan_step(model, None, device, attention, length=getattr(args, "max_model_len", None)).attention


def info(args: argparse.Namespace) -> None:
    """Prints versions, devices and cache folders, and with a model, each operation's kernel and the reason for it."""
    device = default_device()
    packages = ("jax", "jaxlib", "flax", "orbax-checkpoint", "tokenizers", "transformers")
    facts = {"transom": transom.__version__, "python": platform.python_version()}
    facts |= {name: importlib.metadata.version(name) for name in packages}
    facts["devices"] = f"{jax.local_device_count(device.platform)} x {device.device_kind}"
    if args.model:
        plan = _plan(args, device)
        for choice in plan.kernels:
            described = f"{choice.backend} ({choice.reason})"
            facts[choice.operation] = "; ".join(filter(None, [facts.get(choice.operation), described]))
        facts["attention"] = "{} ({})".format(*plan.summary)
    elif flags := given(args, MODEL_FLAGS | WEIGHT_FLAGS | ATTENTION_FLAGS):
        raise ValueError(f"--{next(iter(flags)).replace('_', '-')} needs --model")
    else:
        target = Target.of(device)
        kernel = "portable" if target.sm90_obstacle else "mosaic"
        facts["attention"] = f"xla ({target.sm80_obstacle})" if target.sm80_obstacle else kernel
    facts |= {
        "architectures": ", ".join(FAMILIES),
        "compile cache": str(compile_cache_folder() or "off"),
        "tuning cache": str(tuning_cache.cache_path()),
    }
    for name, value in facts.items():
        print(f"{name + ':':18}{value}")


def tune(args: argparse.Namespace) -> None:
    """Times the tile sizes of each attention problem that an engine would meet, and prints the fastest."""
    device = default_device()
    context = check_int("context", args.context, 1, 2**20)
    plan = _plan(args, device)
    if plan.target.batch_invariant:
        raise ValueError("--batch-invariant leaves nothing to tune: its tiles are fixed, since they decide the bits")
    sizes = SizeOptions(**given(args, SIZE_FLAGS))
    limits = requested_limits(sizes, device.platform, device.memory_stats(), plan.max_len)
    for backend, problem in _problems(plan, Bucket.all(plan.layout, limits)):
        tiles = tune_attention(backend, problem, device, context=context, force=args.force)
        work = f"{problem.tokens} prompt tokens" if problem.ragged else f"{problem.seqs} decoding"
        settings = ", ".join(f"{name} {value}" for name, value in dataclasses.asdict(tiles).items())
        print(f"{work}, up to {problem.max_keys} keys, {backend}: {settings}", flush=True)


def _problems(plan: AttentionPlan, buckets: list[Bucket]) -> list[tuple[str, Problem]]:
    """Returns each distinct attention problem of an engine's steps, with the backend that gets it."""
    found = []
    for bucket in buckets:
        ragged = bucket.kind is StepKind.PREFILL
        for (group, *_), base, choice in zip(plan.places, plan.problems, plan.choices, strict=True):
            keys = min(bucket.widths[group] * base.page_size, plan.layout.groups[group].window or 2**31)
            problem = dataclasses.replace(base, max_keys=keys, ragged=ragged, tokens=bucket.tokens, seqs=bucket.seqs)
            found.append((choice.backend, problem))
    return list(dict.fromkeys(found))
