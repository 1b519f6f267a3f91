"""The grouped matmul for Hopper when experts have many tokens, so that arithmetic is the limit and not memory.

The kernel is persistent: each thread block works through its share of the items, an item being one tile of rows by
some columns. One warpgroup only fetches, so the next item's operands arrive while the last result is stored. Two others
multiply half of the rows each.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.mosaic.hardware import MAX_SWIZZLE_BYTES, WGMMA_ROWS
from transom.pallas_kernels.mosaic.launch import await_inputs
from transom.pallas_kernels.mosaic.layouts import Ref, Slice, swizzled

_CONSUMERS = 2
_STAGES = 4
_STRIP = 64  # Columns of a result that pass through shared memory together.
_WIDTHS = (256, 192, 128, 64)  # Of an item. The first that divides the matrix is used.


class _Memory(NamedTuple):
    tokens: Ref  # [stages, rows, depth]
    weights: Ref  # [stages, depth, columns], or in FP8 its transpose.
    filled: Ref  # A barrier for each stage.
    freed: Ref
    strips: Ref  # [consumers, 2, 64, strip]: one is filled while the other is stored.


@functools.partial(jax.jit, static_argnames="cores")
def mosaic_prefill_matmul(
    tiles: jax.Array, matrices: jax.Array, groups: jax.Array, used: jax.Array, *, cores: int
) -> jax.Array:
    """Multiplies each tile of 128 rows by its group's matrix. The results of tiles from `used` on are not written.

    The matrices are as for `mosaic_grouped_matmul`. The sums are rounded to 16 bits, as a dense layer's are.
    """
    fp8 = matrices.dtype == FP8
    num_tiles, rows, in_size = tiles.shape
    out_size = matrices.shape[1 if fp8 else 2]
    depth = math.gcd(in_size, MAX_SWIZZLE_BYTES // matrices.dtype.itemsize)
    columns = next(width for width in _WIDTHS if out_size % width == 0)
    dtype = np.dtype(jnp.bfloat16) if fp8 else tiles.dtype
    memory = _Memory(
        tokens=swizzled((_STAGES, rows, depth), tiles.dtype),
        weights=swizzled((_STAGES, columns, depth) if fp8 else (_STAGES, depth, columns), matrices.dtype),
        filled=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        freed=plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=_STAGES),
        strips=swizzled((_CONSUMERS, 2, WGMMA_ROWS, _STRIP), dtype),
    )
    blocks = min(cores, num_tiles * (out_size // columns))
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        out = plgpu.kernel(
            functools.partial(_kernel, blocks=blocks, columns=columns),
            out_type=jax.ShapeDtypeStruct((num_tiles, rows, out_size), dtype),
            scratch_types=[memory],
            grid=(blocks,),
            grid_names=("block",),
            num_threads=_CONSUMERS + 1,
            thread_name="warpgroup",
            kernel_name="transom_grouped_prefill_matmul",
            compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        )(tiles, matrices, groups, used[None])
    return out.astype(jnp.float32)


def _kernel(
    tiles: Ref, matrices: Ref, groups: Ref, used: Ref, out: Ref, memory: _Memory, *, blocks: int, columns: int
) -> None:
    await_inputs()
    fp8 = matrices.dtype == FP8
    depth = memory.tokens.shape[2]
    steps, items_per_tile = tiles.shape[2] // depth, out.shape[2] // columns
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    own_items = lax.div(used[0] * items_per_tile - block + blocks - 1, blocks)

    def each_item(work: Callable[[jax.Array, jax.Array, jax.Array], None]) -> None:
        """Calls `work` with each item's tile, its first column, and how many steps this block took before it."""

        @pl.loop(0, own_items)
        def _item(nth: jax.Array) -> None:
            item = block + nth * blocks
            work(lax.div(item, items_per_tile), lax.rem(item, items_per_tile) * columns, nth * steps)

    def fetch(tile: jax.Array, column: jax.Array, earlier: jax.Array) -> None:
        matrix, outputs = matrices.at[groups[tile]], pl.ds(column, columns)

        @pl.loop(0, steps)
        def _step(step: jax.Array) -> None:
            stage, inputs = lax.rem(earlier + step, _STAGES), pl.ds(step * depth, depth)
            pl.when(earlier + step >= _STAGES)(lambda: plgpu.barrier_wait(memory.freed.at[stage]))
            weights = matrix.at[outputs, inputs] if fp8 else matrix.at[inputs, outputs]
            plgpu.copy_gmem_to_smem(tiles.at[tile, :, inputs], memory.tokens.at[stage], memory.filled.at[stage])
            plgpu.copy_gmem_to_smem(weights, memory.weights.at[stage], memory.filled.at[stage])

    def multiply(tile: jax.Array, column: jax.Array, earlier: jax.Array) -> None:
        rows = pl.ds(warpgroup * WGMMA_ROWS, WGMMA_ROWS)
        accumulator = plgpu.ACC((WGMMA_ROWS, columns), jnp.float32)
        sums = pl.run_scoped(functools.partial(_accumulate, memory, rows, earlier, steps), accumulator)
        _store(sums, memory.strips.at[warpgroup], out.at[tile, rows, pl.ds(column, columns)])

    @pl.when(warpgroup == _CONSUMERS)
    def _produce() -> None:
        plgpu.set_max_registers(40, action="decrease")
        each_item(fetch)
        # Every phase of a barrier must be awaited before the kernel ends.
        pl.loop(0, jnp.minimum(own_items * steps, _STAGES))(lambda stage: plgpu.barrier_wait(memory.freed.at[stage]))

    @pl.when(warpgroup < _CONSUMERS)
    def _consume() -> None:
        plgpu.set_max_registers(232, action="increase")
        each_item(multiply)
        plgpu.wait_smem_to_gmem(0)


def _accumulate(memory: _Memory, rows: Slice, earlier: jax.Array, steps: int, accumulator: Ref) -> jax.Array:
    """Returns an item's sums for some rows. A stage is freed one step late, so a `wgmma` is always in flight."""

    def free(step: jax.Array | int) -> None:
        plgpu.barrier_arrive(memory.freed.at[lax.rem(earlier + step, _STAGES)])

    @pl.loop(0, steps)
    def _step(step: jax.Array) -> None:
        stage = lax.rem(earlier + step, _STAGES)
        weights = memory.weights.at[stage]
        weights = weights.transpose((1, 0)) if weights.dtype == FP8 else weights
        plgpu.barrier_wait(memory.filled.at[stage])
        plgpu.wgmma(accumulator, memory.tokens.at[stage, rows], weights)
        plgpu.wgmma_wait(1)
        pl.when(step > 0)(lambda: free(step - 1))

    sums = accumulator[...]
    free(steps - 1)
    return sums


def _store(sums: jax.Array, strips: Ref, out: Ref) -> None:
    """Rounds an item's sums, and starts to copy them out through shared memory."""
    for number, column in enumerate(range(0, sums.shape[1], _STRIP)):
        strip = strips.at[number % 2]
        plgpu.wait_smem_to_gmem(min(number, 1), wait_read_only=True)
        strip[...] = sums[:, column : column + _STRIP].astype(strip.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(strip, out.at[:, column : column + _STRIP])
