"""The calls on which the portable attention kernel is checked at its first use."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels import first_use
from transom.pallas_kernels.attention.problem import Operands, Options, Problem
from transom.pallas_kernels.attention.tiles import default_tiles
from transom.pallas_kernels.attention.xla import xla_attention
from transom.pallas_kernels.formats import LARGEST, Pages, ScaledPages, to_stored
from transom.pallas_kernels.paged import sm80_obstacle
from transom.pallas_kernels.target import Target

_KV_LENS = (9, 150, 77)
_Q_LENS = (9, 70, 1)


def checked(target: Target, device: Any, problems: Iterable[Problem]) -> Target:
    """Returns `target`, without the portable kernels if this one would serve one of `problems` and gets it wrong."""
    any_call: dict[str, Any] = {"kv_heads": 2, "tokens": 1, "seqs": 1, "max_keys": 1, "ragged": False, "tree": False}
    layers = (dataclasses.replace(each, **any_call) for each in problems if sm80_obstacle(each, target) is None)
    return first_use.checked(target, device, _samples, layers)


def _samples(layer: Problem, target: Target) -> Iterator[tuple[str, Any, Any]]:
    from transom.pallas_kernels.attention.portable.kernel import portable_attention  # JAX 0.10 cannot import it.

    for name, (operands, options) in _calls(layer).items():
        problem = Problem.of(operands, options)
        found = portable_attention(operands, options=options, tiles=default_tiles("portable", problem, target))
        yield name, found, xla_attention(operands, options=options, tiles=default_tiles("xla", problem, target))


def _calls(layer: Problem) -> dict[str, tuple[Operands, Options]]:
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
        "attention in decoding": (prefill._replace(q=q[: len(_KV_LENS)], cu_q_lens=None), options),
        "attention in a prefill": (prefill, options),
        "attention in a tree": (prefill._replace(skips=skips), options),
        "attention in a tree with a window and biases": (
            prefill._replace(skips=skips, sinks=per_head, alibi_slopes=per_head),
            dataclasses.replace(options, window=40, soft_cap=3.0),
        ),
    }
