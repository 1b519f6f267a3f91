"""A persistent, warp-specialised matmul for Hopper, over items of work that its caller defines.

An item is some rows by some columns of a result, and each thread block works through its share of them. One warpgroup
only fetches, so the next item's operands arrive while the last result is stored. One or two others multiply 64 rows
each. An item's depth is summed from first to last, so a result's bits do not depend on the size of its item.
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

from transom.pallas_kernels.mosaic.hardware import MAX_SWIZZLE_BYTES, WGMMA_ROWS
from transom.pallas_kernels.mosaic.layouts import Index, Ref, Slice, swizzled

WIDTHS = (256, 192, 128, 64)  # The columns that an item may have.
_SHARED_MEMORY = 225 * 1024
_MAX_STAGES = 12
_BAND = 16  # Tiles of rows that pass over a weight together, so that L2 serves all but one of them.


class ItemShape(NamedTuple):
    """The static sizes of every item."""

    rows: int  # A multiple of 8 up to 64, or 128.
    columns: int
    inputs: int  # A multiple of 64.
    transposed: bool  # The weights are `[columns, inputs]`.
    gate: Callable[[jax.Array], jax.Array] | None = None  # With it, the result is `gate(first part) * second part`.

    @property
    def parts(self) -> int:
        return 2 if self.gate else 1

    @property
    def consumers(self) -> int:
        return -(-self.rows // WGMMA_ROWS)


class Item(NamedTuple):
    """Views of one item's operands and result in global memory."""

    tokens: Ref  # [rows, inputs]
    weights: list[Ref]  # For each part: [inputs, columns], or its transpose.
    out: Ref  # [rows, columns]


class _Memory(NamedTuple):
    tokens: Ref  # [stages, consumers * 64, depth]
    weights: Ref  # [stages, parts, depth, columns], or its transpose.
    filled: Ref  # A barrier for each stage.
    freed: Ref
    strips: Ref  # [consumers, 2, 64, some columns] of a result: one is filled while the other is stored.


def banded_tile(number: jax.Array, row_tiles: int, column_tiles: int) -> tuple[jax.Array, jax.Array]:
    """Returns the row and the column of a dense result's nth tile, in the order that makes the best use of L2."""
    band = max(size for size in range(1, _BAND + 1) if row_tiles % size == 0)
    row = lax.div(number, band * column_tiles) * band + lax.rem(number, band)
    return row, lax.rem(lax.div(number, band), column_tiles)


def persistent_matmul(
    work: Callable[..., tuple[Index, Callable[[jax.Array], Item]]],
    operands: tuple[jax.Array, ...],
    out_type: jax.ShapeDtypeStruct,
    shape: ItemShape,
    *,
    blocks: int,
    name: str,
) -> jax.Array:
    """Launches the kernel with this many thread blocks, and returns its result.

    Within the kernel, `work` gets references to `operands` and then to the result. It returns the number of items, and
    a function that finds an item by its number. The first operand has the dtype of both factors.
    """

    def kernel(*refs: Ref) -> None:
        *arrays, memory = refs
        _run_items(*work(*arrays), memory, shape, blocks)

    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        return plgpu.kernel(
            kernel,
            out_type=out_type,
            scratch_types=[_request_memory(shape, operands[0].dtype, np.dtype(out_type.dtype))],
            grid=(blocks,),
            grid_names=("block",),
            num_threads=shape.consumers + 1,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        )(*operands)


def _request_memory(shape: ItemShape, dtype: np.dtype, out_dtype: np.dtype) -> _Memory:
    depth = math.gcd(shape.inputs, MAX_SWIZZLE_BYTES // dtype.itemsize)
    height = shape.consumers * WGMMA_ROWS
    stage_bytes = (height + shape.parts * shape.columns) * depth * dtype.itemsize
    stages = min((_SHARED_MEMORY - 2 * height * MAX_SWIZZLE_BYTES) // stage_bytes, _MAX_STAGES)
    weight_tile = (shape.columns, depth) if shape.transposed else (depth, shape.columns)
    return _Memory(
        tokens=swizzled((stages, height, depth), dtype),
        weights=swizzled((stages, shape.parts, *weight_tile), dtype),
        filled=plgpu.Barrier(num_arrivals=1 + shape.parts, num_barriers=stages),
        freed=plgpu.Barrier(num_arrivals=shape.consumers, num_barriers=stages),
        strips=swizzled((shape.consumers, 2, WGMMA_ROWS, MAX_SWIZZLE_BYTES // out_dtype.itemsize), out_dtype),
    )


def _run_items(count: Index, find: Callable[[jax.Array], Item], memory: _Memory, shape: ItemShape, blocks: int) -> None:
    """Gives each warpgroup its role in this thread block's items."""
    stages, _, depth = memory.tokens.shape
    steps = shape.inputs // depth
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    own_items = lax.div(count - block + blocks - 1, blocks)

    def each_item(work: Callable[[Item, jax.Array], None]) -> None:
        """Calls `work` with each item, and how many steps this block took before it."""
        pl.loop(0, own_items)(lambda nth: work(find(block + nth * blocks), nth * steps))

    def fetch(item: Item, earlier: jax.Array) -> None:
        @pl.loop(0, steps)
        def _step(step: jax.Array) -> None:
            stage, inputs = lax.rem(earlier + step, stages), pl.ds(step * depth, depth)
            filled = memory.filled.at[stage]
            pl.when(earlier + step >= stages)(lambda: plgpu.barrier_wait(memory.freed.at[stage]))
            plgpu.copy_gmem_to_smem(item.tokens.at[:, inputs], memory.tokens.at[stage, : shape.rows], filled)
            for part, weights in enumerate(item.weights):
                source = weights.at[:, inputs] if shape.transposed else weights.at[inputs]
                plgpu.copy_gmem_to_smem(source, memory.weights.at[stage, part], filled)

    def multiply(item: Item, earlier: jax.Array) -> None:
        rows = pl.ds(warpgroup * WGMMA_ROWS, WGMMA_ROWS)
        accumulators = [plgpu.ACC((WGMMA_ROWS, shape.columns), jnp.float32)] * shape.parts
        sums = pl.run_scoped(functools.partial(_accumulate, memory, shape, rows, earlier), *accumulators)
        result = shape.gate(sums[0]) * sums[1] if shape.gate else sums[0]
        _store(result, memory.strips.at[warpgroup], item.out.at[rows] if shape.consumers > 1 else item.out)

    @pl.when(warpgroup == shape.consumers)
    def _produce() -> None:
        if shape.consumers > 1:  # Two warpgroups have all the registers that they can use anyway.
            plgpu.set_max_registers(40, action="decrease")
        each_item(fetch)
        # Every phase of a barrier must be awaited before the kernel ends.
        pl.loop(0, jnp.minimum(own_items * steps, stages))(lambda stage: plgpu.barrier_wait(memory.freed.at[stage]))

    @pl.when(warpgroup < shape.consumers)
    def _consume() -> None:
        if shape.consumers > 1:
            plgpu.set_max_registers(232, action="increase")
        each_item(multiply)
        plgpu.wait_smem_to_gmem(0)


def _accumulate(memory: _Memory, shape: ItemShape, rows: Slice, earlier: jax.Array, *parts: Ref) -> list[jax.Array]:
    """Returns an item's sums for some rows. A stage is freed one step late, so a `wgmma` is always in flight."""
    stages, _, depth = memory.tokens.shape
    steps = shape.inputs // depth

    def free(step: Index) -> None:
        plgpu.barrier_arrive(memory.freed.at[lax.rem(earlier + step, stages)])

    @pl.loop(0, steps)
    def _step(step: jax.Array) -> None:
        stage = lax.rem(earlier + step, stages)
        plgpu.barrier_wait(memory.filled.at[stage])
        for part, accumulator in enumerate(parts):
            weights = memory.weights.at[stage, part]
            weights = weights.transpose((1, 0)) if shape.transposed else weights
            plgpu.wgmma(accumulator, memory.tokens.at[stage, rows], weights)
        plgpu.wgmma_wait(shape.parts)
        pl.when(step > 0)(lambda: free(step - 1))

    sums = [accumulator[...] for accumulator in parts]
    free(steps - 1)
    return sums


def _store(sums: jax.Array, strips: Ref, out: Ref) -> None:
    """Rounds an item's sums, and starts to copy them out through shared memory. `out` may have fewer rows."""
    width = strips.shape[-1]
    for number, column in enumerate(range(0, sums.shape[1], width)):
        strip = strips.at[number % 2]
        plgpu.wait_smem_to_gmem(min(number, 1), wait_read_only=True)
        strip[...] = sums[:, column : column + width].astype(strip.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(strip.at[: out.shape[0]], out.at[:, column : column + width])
