"""A linear layer with LoRA adapters, each of which shrinks the tokens by its A and expands the result by its B."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels.invariant.arithmetic import pinned
from transom.pallas_kernels.linear import xla
from transom.pallas_kernels.linear.api import fused_linear, fused_obstacle
from transom.pallas_kernels.linear.problem import LinearProblem, LowRank, LowRankShape, Projection
from transom.pallas_kernels.linear.sm90.tiles import GEMV_TOKENS
from transom.pallas_kernels.mosaic.hardware import MMA_TILE, WGMMA_ROWS
from transom.pallas_kernels.norm.api import rms_norm
from transom.pallas_kernels.target import Implementation, Operation, Target

_SHRINK_DEPTH = 256  # Inputs for each thread block, when a few tokens are multiplied by A.

Base = Callable[..., jax.Array]  # Runs a `Projection` with the layer's norm and without its gate.


class Adapter(NamedTuple):
    """The adapters of a layer's parts, such as the queries, keys and values of a merged projection."""

    a: jax.Array  # [in, parts, rank]
    b: jax.Array  # [rank, *out]
    scales: np.ndarray  # [parts, rank]: the factor of each column of `a`.
    part_sizes: list[int]  # How the parts share the second last axis of `b`, if there are several.
    mask: jax.Array | None = None  # [tokens, rank or 1]: the columns that each token uses.
    sharded: bool = False


def update(x: jax.Array, adapter: Adapter) -> jax.Array:
    """Returns what an adapter adds to the layer's result. Its matrices are rounded to the dtype of `x`."""
    added = expand(_shrink(x, adapter), adapter)
    if adapter.mask is None:
        return added
    # A token that uses no column is safe even from a B that training has made infinite.
    return jnp.where(adapter.mask.any(axis=1).reshape(-1, *[1] * (added.ndim - 1)), added, 0)


def expand(low_rank: jax.Array, adapter: Adapter) -> jax.Array:
    """Multiplies each part of `[tokens, parts, rank]` by that part's B."""
    tokens, parts, _ = low_rank.shape
    b = pinned(adapter.b.astype(low_rank.dtype))
    if parts > 1:  # With the Bs on the diagonal of one matrix, one matmul yields the merged order.
        is_own = np.eye(parts, dtype=bool).repeat(adapter.part_sizes, axis=1)
        b = jnp.where(is_own.reshape(parts, *[1] * (b.ndim - 2), -1, 1), b[None], 0).reshape(-1, *b.shape[1:])
    return xla.linear(Projection(low_rank.reshape(tokens, len(b)), b), sharded=adapter.sharded)


def _shrink(x: jax.Array, adapter: Adapter) -> jax.Array:
    """Returns `x @ a` as `[tokens, parts, rank]`, scaled and masked."""
    a = pinned(adapter.a.astype(x.dtype))
    low_rank = xla.matmul("ti,io->to", x, a.reshape(len(a), -1), jnp.float32).reshape(len(x), *a.shape[1:])
    if adapter.mask is not None:
        low_rank = jnp.where(adapter.mask[:, None], low_rank, 0)
    return pinned((low_rank * adapter.scales[None]).astype(x.dtype))


def adapted_linear(
    operands: Projection, adapters: Sequence[Adapter], problem: LinearProblem, target: Target, base: Base
) -> jax.Array:
    """Returns `residual + gate(norm(x) @ weight + bias + updates)`, where `problem` describes the layer alone."""
    problem = dataclasses.replace(problem, low_rank=tuple(map(_shape_of, adapters)))
    return LORA.implementation(target.choose(LORA, problem).backend)(operands, adapters, problem, target, base)


def _shape_of(adapter: Adapter) -> LowRankShape:
    rank, *out = adapter.b.shape
    widths = [size * out[-1] for size in adapter.part_sizes] if len(adapter.scales) > 1 else [math.prod(out)]
    return LowRankShape(rank + -rank % MMA_TILE, tuple(widths))


def _obstacle(problem: LinearProblem, target: Target) -> str | None:
    if obstacle := fused_obstacle(problem, target):
        return obstacle
    if target.sharded:
        return "the fused kernels take an adapter only on one device"
    if len(problem.low_rank) > 1:
        return "the fused kernels take a model's own adapter or a bank, and not both"
    # The tokens are shrunk before the norm's factor is known, where float16 could overflow.
    return None if problem.dtype == jnp.bfloat16 else "the fused kernels take an adapter only in bfloat16"


def _fused(
    operands: Projection, adapters: Sequence[Adapter], problem: LinearProblem, target: Target, _: Base
) -> jax.Array:
    """Shrinks the tokens through XLA, and leaves their expansion to the layer's own kernel."""
    [adapter], x = adapters, operands.x
    rank = problem.low_rank[0].rank
    mask = jnp.ones((len(x), 1), bool) if adapter.mask is None else adapter.mask
    with jax.named_scope("lora"):
        # Split-K by hand: the mask and the scales then fuse into the sum, where XLA's own would leave them a kernel.
        depth = math.gcd(problem.in_size, _SHRINK_DEPTH)
        a = adapter.a.astype(x.dtype).reshape(-1, depth, adapter.scales.size)
        if (gain := operands.gain) is not None:  # XLA fuses this product into the matmul only if it is in 16 bits.
            x = (x * (gain.astype(jnp.float32) + problem.offset if problem.offset else gain)[None]).astype(x.dtype)
        terms = jnp.einsum("tsi,sio->sto", x.reshape(len(x), -1, depth), a, preferred_element_type=jnp.float32)
        terms = terms.reshape(len(a), len(x), *adapter.scales.shape) * adapter.scales[None, None]
        terms = _padded(jnp.where(mask[None, :, None], terms, 0), 0, GEMV_TOKENS, 0, rank)
        values = terms.reshape(*terms.shape[:2], -1).sum(axis=0).astype(x.dtype)
    b = _padded(adapter.b.astype(x.dtype).reshape(len(adapter.b), -1), rank, 0)
    used = _padded(mask.any(axis=1), WGMMA_ROWS).astype(jnp.float32)
    return fused_linear(operands._replace(low_rank=LowRank(values, b, used)), problem, target)


def _padded(x: jax.Array, *least: int) -> jax.Array:
    """Pads each axis with zeros to at least that size."""
    return jnp.pad(x, [(0, max(size - own, 0)) for size, own in zip(least, x.shape, strict=True)])


def _beside(
    operands: Projection, adapters: Sequence[Adapter], problem: LinearProblem, _: Target, base: Base
) -> jax.Array:
    """Adds the updates to the product: before the gate, and before a large residual could round them away."""
    x, residual = operands.x, operands.residual
    if operands.gain is not None:
        x = rms_norm(x, operands.gain, eps=problem.eps, offset=problem.offset)
    with jax.named_scope("lora"):
        added = functools.reduce(add, (update(x, adapter) for adapter in adapters))
    # With the updates in the residual's place, the layer keeps its fused kernel.
    adapted = add(base(operands), added) if residual is None else base(operands._replace(residual=added))
    return xla.epilogue(adapted, None, problem.gate, residual)


def add(x: jax.Array, y: jax.Array) -> jax.Array:
    return pinned(x + y)


LORA: Operation[LinearProblem] = Operation(
    "lora", (Implementation("mosaic", _fused, _obstacle), Implementation("xla", _beside, batch_invariant=True))
)
