"""What the fused projection kernel takes, and how it shares a matrix among thread blocks."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels import dispatch
from transom.pallas_kernels.storage import FP8
from transom.pallas_kernels.tiles import WGMMA_ROWS

MOST_TOKENS = 8  # The fewest columns that wgmma takes.
Gate = Callable[[jax.Array], jax.Array]
_STAGE_BYTES = 32 * 1024
# For each thread block, by the size of its cluster. Clusters of four all find room at once only if blocks can pair up.
_SHARED_BYTES = {1: 208 * 1024, 2: 208 * 1024, 4: 108 * 1024}
_ENOUGH_CORES = 0.7  # The share of the multiprocessors that reads as fast as all of them.
# Values of `x`. Every block reduces all of them, and with more its registers spill until XLA is faster.
_MOST_NORMALIZED, _MOST_QUANTIZED = 24 * 1024, 64 * 1024


class Projection(NamedTuple):
    x: jax.Array  # [tokens, in]
    weight: jax.Array  # [in, out], or in FP8 [out, in]. With a gate, `out` is the gate and then what it gates.
    scales: jax.Array | None = None  # [out], for FP8.
    bias: jax.Array | None = None  # [out]
    gain: jax.Array | None = None  # [in], of an RMS norm of `x`.
    residual: jax.Array | None = None  # Like the result.


class ProjectionTiles(NamedTuple):
    columns: int  # For each thread block.
    depth: int  # Of a step along the shared axis.
    stages: int  # Steps in flight.
    splits: int  # Of the shared axis.


def fused_projection(
    operands: Projection, *, eps: float = 0, offset: float = 0, gate: Gate | None = None
) -> jax.Array | None:
    """On a Hopper GPU. The weight, scales and bias may have several output axes. None where XLA should do it."""
    x, weight = operands[:2]
    fp8, (rows, inner) = weight.dtype == FP8, x.shape
    shape = (weight.shape[:-1] if fp8 else weight.shape[1:])[bool(gate) :]
    if not 0 < rows <= MOST_TOKENS or x.dtype not in (jnp.bfloat16, jnp.float16) or weight.dtype not in (x.dtype, FP8):
        return None
    if (fp8 and x.size > _MOST_QUANTIZED) or (not fp8 and operands.gain is not None and x.size > _MOST_NORMALIZED):
        return None
    cores = dispatch.default_device().core_count
    if not (tiles := projection_tiles(inner, math.prod(shape), weight.dtype, gated=bool(gate), cores=cores)):
        return None
    from transom.pallas_kernels.mosaic_projection import mosaic_projection  # See `dispatch.implementation`.

    scales, bias = jax.tree.map(jnp.ravel, (operands.scales, operands.bias))
    flat = operands._replace(weight=weight.reshape((-1, inner) if fp8 else (inner, -1)), scales=scales, bias=bias)
    return mosaic_projection(flat, eps=eps, offset=offset, gate=gate, tiles=tiles).reshape(rows, *shape)


def projection_tiles(inner: int, outer: int, dtype: np.dtype, *, gated: bool, cores: int) -> ProjectionTiles | None:
    """One wave of enough thread blocks, with the fewest splits and then the fewest columns. None if nothing fits."""
    parts, unit, found = 1 + gated, 128 // dtype.itemsize, []
    for splits, columns in itertools.product(_SHARED_BYTES, range(WGMMA_ROWS, 257, WGMMA_ROWS)):
        blocks, share, row = outer // columns * splits, inner // splits, parts * columns * dtype.itemsize
        if outer % columns or inner % (splits * unit) or blocks > cores:
            continue
        depth = max(each for each in range(unit, max(_STAGE_BYTES // row, unit) + 1, unit) if share % each == 0)
        tokens_and_sums = MOST_TOKENS * (share * dtype.itemsize + (1 + splits) * parts * columns * 4)
        stages = min((_SHARED_BYTES[splits] - tokens_and_sums) // (depth * row), share // depth)
        if stages >= min(2, share // depth):
            found.append((min(blocks, cores * _ENOUGH_CORES), ProjectionTiles(columns, depth, stages, splits)))
    return max(found, key=lambda each: each[0])[1] if found else None
