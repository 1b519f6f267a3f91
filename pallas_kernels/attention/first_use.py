"""Checks the portable kernel against its XLA twin before `"auto"` relies on it, since it runs on cards that we lack.

A verdict is a file in the cache folder: empty if the kernel was right, and otherwise with the reason.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels.attention.problem import Operands, Options, Problem
from transom.pallas_kernels.attention.tiles import default_tiles
from transom.pallas_kernels.attention.xla import xla_attention
from transom.pallas_kernels.formats import LARGEST, Pages, ScaledPages, to_stored
from transom.pallas_kernels.paged import sm80_obstacle
from transom.pallas_kernels.target import Target
from transom.pallas_kernels.tuning.cache import cache_folder

_TOLERANCE = 0.04  # Of outputs and log-sum-exps that are near 1. Each backend rounds its weights to 16 bits.
_KV_LENS = (9, 150, 77)
_Q_LENS = (9, 70, 1)


def checked(target: Target, device: Any, problems: Iterable[Problem]) -> Target:
    """Returns `target`, with the portable kernel turned off if it would serve one of `problems` and gets it wrong."""
    if target.backend != "auto" or target.batch_invariant or target.sm90_obstacle is None:
        return target
    for problem in problems:
        layer = dataclasses.replace(problem, kv_heads=2, tokens=1, seqs=1, max_keys=1, ragged=False, tree=False)
        if sm80_obstacle(problem, target) is None and (failure := _verdict(layer, target, device)):
            reason = f"the portable kernel failed its check on {target.device_kind}: {failure}"
            return dataclasses.replace(target, portable_failure=reason)
    return target


@functools.cache
def _verdict(layer: Problem, target: Target, device: Any) -> str:
    source = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    name = hashlib.sha256(ascii((layer, target.device_kind, jax.__version__, source)).encode()).hexdigest()
    with contextlib.suppress(OSError, RuntimeError):  # The latter if the user has no home folder.
        return (cache_folder() / "checks" / name).read_text()
    # Another thread is outside the caller's trace and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(_compare, layer, target, device)
    if error := outcome.exception():  # It may be a lack of memory, so the next process tries again.
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    with contextlib.suppress(OSError, RuntimeError):
        path = cache_folder() / "checks" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(outcome.result())
        path.with_suffix(".partial").replace(path)
    return outcome.result()


def _compare(layer: Problem, target: Target, device: Any) -> str:
    """Returns how the kernel differs from XLA, or an empty string."""
    from transom.pallas_kernels.attention.portable.kernel import portable_attention  # JAX 0.10 cannot import it.

    with jax.default_device(device), jax.enable_x64(False):
        for name, (operands, options) in _samples(layer).items():
            problem = Problem.of(operands, options)
            results = [
                attend(operands, options=options, tiles=default_tiles(backend, problem, target))
                for backend, attend in (("portable", portable_attention), ("xla", xla_attention))
            ]
            found, expected = (np.concatenate([np.float32(x).ravel() for x in result]) for result in results)
            if not (error := np.abs(found - expected).max()) <= _TOLERANCE:
                return f"{name} differs from XLA's by {error:.2g}"
    return ""


def _samples(layer: Problem) -> dict[str, tuple[Operands, Options]]:
    """Returns a call of each kind, on random pages in a random order."""
    rng = np.random.default_rng(0)
    heads, width = layer.kv_heads * layer.group, -(-max(_KV_LENS) // layer.page_size)
    shape = len(_KV_LENS) * width, layer.kv_heads, layer.page_size, layer.head_dim
    stretch = 16 if layer.kv_dtype in LARGEST else 1  # Integers must be large enough to be worth rounding.

    def pool() -> Pages:
        values = to_stored(jnp.asarray(stretch * rng.uniform(-2, 2, shape)), layer.kv_dtype)
        return ScaledPages(values, jnp.float32(rng.uniform(0.5, 1, shape[:3]) / stretch)) if layer.scaled else values

    q = jnp.asarray(rng.normal(size=(sum(_Q_LENS), heads, layer.head_dim)), layer.dtype)
    table = jnp.int32(rng.permutation(shape[0]).reshape(-1, width))
    scales = None if layer.scaled or stretch == 1 else jnp.full(2, 1 / stretch)
    prefill = Operands(q, pool(), pool(), table, jnp.int32(_KV_LENS), jnp.int32(np.cumsum([0, *_Q_LENS])))
    prefill = prefill._replace(kv_scales=scales)
    per_head = jnp.float32(rng.uniform(0, 0.1, heads))
    # Every second token of the first sequence does not see that sequence's first.
    skips = jnp.int32([[token % 2 * (token < _Q_LENS[0]) for token in range(len(q))]])
    options = Options(scale=layer.head_dim**-0.5)
    return {
        "decoding": (prefill._replace(q=q[: len(_KV_LENS)], cu_q_lens=None), options),
        "a prefill": (prefill, options),
        "a tree": (prefill._replace(skips=skips), options),
        "a tree with a window and biases": (
            prefill._replace(skips=skips, sinks=per_head, alibi_slopes=per_head),
            dataclasses.replace(options, window=40, soft_cap=3.0),
        ),
    }
