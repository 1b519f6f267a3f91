"""The fused linear kernels' tiles and shared memory, and the search for the tiles that suit a matrix.

This module imports no Mosaic, so that the dispatcher can use it on any version of JAX.
"""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.linear.problem import Gate, LowRankShape
from transom.pallas_kernels.mosaic.hardware import MAX_SWIZZLE_BYTES, WGMMA_ROWS

GEMV_TOKENS = 8  # The most tokens for the GEMV kernel. It is the fewest columns that wgmma takes.
GATED_TILE = 128  # The tokens, and the columns of the result, in an item of the gated prefill kernel.
SQUARES_WIDTH = 8  # A token's sum of squares passes between thread blocks in this many copies.
# A thread block's shared memory, by the size of its cluster. Clusters of four are all resident at once only if two
# blocks fit on an SM, which slows the small-batch kernel down. Barriers and token scales fit in what is left over.
_GEMV_BLOCK_BYTES = {1: 208 * 1024, 2: 208 * 1024, 4: 108 * 1024}
_BATCH_BLOCK_BYTES = {1: 220 * 1024, 2: 220 * 1024}
_ADAPTED_BLOCK_BYTES = {1: 221 * 1024, 2: 221 * 1024}  # A little more, so that an adapter seldom costs a stage.
# The size of a pipeline stage. The small-batch kernel's steps cost more, so it takes fewer and larger ones.
_GEMV_STAGE_BYTES = 32 * 1024
_BATCH_STAGE_BYTES = 84 * 1024
_ENOUGH_CORES = 0.7  # This fraction of the SMs reads memory as fast as all of them.
_MAX_COLUMNS = 256  # The small-batch kernel's registers hold the accumulators of this many columns.
_FLOAT32 = np.dtype(np.float32)


class ProjectionTiles(NamedTuple):
    """How a matmul is divided among thread blocks and pipeline steps."""

    columns: int  # Output columns for each thread block.
    depth: int  # Inputs in one step along the contracted axis.
    stages: int  # Steps in flight.
    splits: int  # Thread blocks in a cluster, which share the contracted axis (split-K).


class ProjectionPlan(NamedTuple):
    """The static arguments of a fused linear kernel."""

    tiles: ProjectionTiles
    is_gemv: bool  # Otherwise it is the small-batch kernel.
    eps: float = 0
    offset: float = 0  # Added to the norm's gain.
    gate: Gate | None = None
    low_rank: LowRankShape | None = None
    starts_early: bool = False  # It fetches its first weights while the previous kernel is still running.

    @property
    def parts(self) -> int:
        """How many matrices lie side by side in the weight: a gated layer has its gate and its up projection."""
        return 2 if self.gate else 1


class Buffer(NamedTuple):
    """An array in shared memory. The kernels allocate from these, and the tile search adds up their sizes."""

    shape: tuple[int, ...]
    dtype: np.dtype


def low_rank_buffers(shape: LowRankShape | None, parts: int, rows: int, columns: int) -> dict[str, Buffer]:
    """Returns the buffers for an adapter's shrunk tokens, and for a thread block's columns of its B."""
    if shape is None:
        return {}
    dtype = np.dtype(jnp.bfloat16)
    return {
        "low_rank_values": Buffer((parts, rows, shape.rank), dtype),
        "low_rank_b": Buffer((parts, shape.rank, columns), dtype),
    }


def gemv_buffers(
    tiles: ProjectionTiles, in_size: int, parts: int, dtype: np.dtype, low_rank: LowRankShape | None
) -> dict[str, Buffer]:
    """Returns every buffer that the GEMV kernel may need, for weights of `dtype`."""
    weight_tile = (tiles.columns, tiles.depth) if dtype == FP8 else (tiles.depth, tiles.columns)
    return {
        "tokens": Buffer((GEMV_TOKENS, in_size // tiles.splits), dtype),
        "weights": Buffer((tiles.stages, parts, *weight_tile), dtype),
        "partial_sums": Buffer((tiles.splits, parts, tiles.columns, GEMV_TOKENS), _FLOAT32),
        "sums": Buffer((parts, tiles.columns, GEMV_TOKENS), _FLOAT32),
        **low_rank_buffers(low_rank, parts, GEMV_TOKENS, tiles.columns),
    }


def batch_buffers(
    tiles: ProjectionTiles, parts: int, dtype: np.dtype, low_rank: LowRankShape | None
) -> dict[str, Buffer]:
    """Returns every buffer that the small-batch kernel may need."""
    strip = tiles.columns // tiles.splits
    buffers = {
        "tokens": Buffer((tiles.stages, WGMMA_ROWS, tiles.depth), dtype),
        "gains": Buffer((tiles.stages, tiles.depth), dtype),
        "weights": Buffer((tiles.stages, parts, tiles.depth, tiles.columns), dtype),
        "result": Buffer((WGMMA_ROWS, strip), dtype),
        **low_rank_buffers(low_rank, parts, WGMMA_ROWS, strip),
    }
    if tiles.splits > 1:
        for part in range(parts):
            buffers[f"partial_sums_{part}"] = Buffer((tiles.splits, WGMMA_ROWS, strip), _FLOAT32)
        buffers["partial_squares"] = Buffer((tiles.splits, WGMMA_ROWS, SQUARES_WIDTH), _FLOAT32)
    return buffers


def projection_tiles(
    in_size: int,
    out_size: int,
    dtype: np.dtype,
    *,
    is_gemv: bool,
    gated: bool,
    cores: int,
    low_rank: LowRankShape | None = None,
) -> ProjectionTiles | None:
    """Returns the tiles for a matmul, or None if none fit.

    The best tiles make a single wave of thread blocks that is large enough to use all the memory bandwidth. Among
    those, the fewest splits win, and then the fewest columns.
    """
    parts = 2 if gated else 1
    block_bytes = _GEMV_BLOCK_BYTES if is_gemv else _BATCH_BLOCK_BYTES
    block_bytes = block_bytes | _ADAPTED_BLOCK_BYTES if low_rank else block_bytes
    stage_bytes = _GEMV_STAGE_BYTES if is_gemv else _BATCH_STAGE_BYTES
    unit = MAX_SWIZZLE_BYTES // dtype.itemsize  # A step's depth is a whole number of swizzled strips.

    def size_of(tiles: ProjectionTiles) -> int:
        layer = parts, dtype, low_rank
        buffers = gemv_buffers(tiles, in_size, *layer) if is_gemv else batch_buffers(tiles, *layer)
        return sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in buffers.values())

    fitting = []
    for splits, columns in itertools.product(block_bytes, range(WGMMA_ROWS, _MAX_COLUMNS + 1, WGMMA_ROWS)):
        blocks = out_size // columns * splits
        if out_size % columns or in_size % (splits * unit) or blocks > cores:
            continue
        if not is_gemv and parts * columns > _MAX_COLUMNS:
            continue
        if low_rank and math.gcd(*low_rank.widths) % columns:  # A block's columns must be of one part.
            continue
        fixed_bytes = size_of(ProjectionTiles(columns, depth=1, stages=0, splits=splits))
        bytes_per_input = size_of(ProjectionTiles(columns, depth=1, stages=1, splits=splits)) - fixed_bytes
        inputs = in_size // splits
        room = block_bytes[splits] - fixed_bytes
        most_bytes = min(stage_bytes, room // 2) if low_rank else stage_bytes
        max_depth = max(min(most_bytes // bytes_per_input, 4 * unit), unit)
        depth = max(each for each in range(unit, max_depth + 1, unit) if inputs % each == 0)
        steps = inputs // depth
        stages = min(room // (depth * bytes_per_input), steps)
        if stages >= min(2, steps):
            fitting.append((min(blocks, cores * _ENOUGH_CORES), ProjectionTiles(columns, depth, stages, splits)))
    return max(fitting, key=lambda each: each[0])[1] if fitting else None
