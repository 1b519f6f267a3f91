"""The paged attention kernel for every NVIDIA GPU since Ampere, in Mosaic GPU.

It needs only plain loads and `mma.sync`, so it is the same program on every card. One thread block serves one KV head
of one work item (`schedule.py`). The next tile of keys and values travels to registers while the present one is
multiplied from shared memory. No block waits for another: each stores its own result, for `merge.py` to join.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.attention import masks
from transom.pallas_kernels.attention.blocks import Blocks, max_blocks
from transom.pallas_kernels.attention.portable.merge import merge_splits
from transom.pallas_kernels.attention.problem import MASKED, NO_SCORE, Operands, Options, Result
from transom.pallas_kernels.attention.schedule import plan_schedule
from transom.pallas_kernels.attention.tiles import PortableTiles
from transom.pallas_kernels.formats import Pages, values_and_scales
from transom.pallas_kernels.mosaic import mma
from transom.pallas_kernels.mosaic.hardware import MMA_TILE, WARPS
from transom.pallas_kernels.mosaic.layouts import (
    Ref,
    block_and_head,
    broadcast,
    load_untiled,
    store_untiled,
    swizzled,
)

_UNEVENNESS = 4  # A block gets at most this many times its even share of the splits, which bounds the merge's cost.
_Piece = tuple[jax.Array, jax.Array | None]  # Some stored rows of one page in registers, and their scales.


class _Memory(NamedTuple):
    """A thread block's shared memory. Row `r` of a block is query head `r % group` of its token `r // group`."""

    q: Ref  # [rows, head_dim]
    k: Ref  # [keys, head_dim], dequantised.
    v: Ref
    weights: Ref  # [rows, keys]: the softmax's weights, on their way from one matmul's result to the next's operand.


@functools.partial(jax.jit, static_argnames=("options", "tiles"))
def portable_attention(operands: Operands, *, options: Options, tiles: PortableTiles) -> Result:
    """Schedules the work, launches the kernel and merges its splits. Returns the output and its log-sum-exp."""
    _, heads, head_dim = operands.q.shape
    kv_heads, dtype = operands.k_pages.shape[1], operands.q.dtype
    group = heads // kv_heads
    block_size = 1 if operands.cu_q_lens is None else tiles.rows // group
    most_splits = min(tiles.splits, _UNEVENNESS * -(-tiles.splits // max_blocks(operands, block_size)))
    with jax.named_scope("attention_schedule"):
        schedule = plan_schedule(operands, options, block_size, tiles, most_splits)
        work_table = jnp.stack([schedule.items.slot, *schedule.items.block], axis=1)

    slots = len(work_table), kv_heads, tiles.rows
    q, kv = swizzled((tiles.rows, head_dim), dtype), swizzled((tiles.size, head_dim), dtype)
    outs, lses = plgpu.kernel(
        functools.partial(_kernel, group=group, options=options),
        out_type=(jax.ShapeDtypeStruct((*slots, head_dim), dtype), jax.ShapeDtypeStruct(slots, jnp.float32)),
        scratch_types=[_Memory(q, kv, kv, swizzled((tiles.rows, tiles.size), dtype))],
        grid=(len(work_table) * kv_heads,),
        grid_names=("block",),
        kernel_name="transom_portable_attention",
        compiler_params=mma.COMPILER_PARAMS,
    )(_by_row(operands, tiles.rows), work_table)
    return merge_splits(operands, outs, lses, schedule, block_size, most_splits)


def _by_row(operands: Operands, rows: int) -> Operands:
    """Returns the operands with whatever varies by token or query head in the order of a block's rows.

    They are padded, so that the last block can load as many rows as the others.
    """
    tokens, heads, head_dim = operands.q.shape
    kv_heads = operands.k_pages.shape[1]
    group = heads // kv_heads
    q = operands.q.reshape(tokens, kv_heads, group, head_dim).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    return Operands(
        jnp.pad(q, ((0, 0), (0, rows), (0, 0))),
        operands.k_pages,
        operands.v_pages,
        jnp.clip(operands.page_table, 0, operands.k_pages.shape[0] - 1),  # Plain loads check no bounds.
        kv_lens=None,  # type: ignore[arg-type]
        skips=jax.tree.map(lambda x: jnp.pad(jnp.repeat(x, group, axis=1), ((0, 0), (0, rows))), operands.skips),
        alibi_slopes=jax.tree.map(lambda x: jnp.tile(x.reshape(kv_heads, -1), rows)[:, :rows], operands.alibi_slopes),
        kv_scales=operands.kv_scales,
    )


def _kernel(
    refs: Operands, work_table: Ref, outs: Ref, lses: Ref, memory: _Memory, *, group: int, options: Options
) -> None:
    """Runs the online softmax of one work item, for one KV head."""
    index, head = block_and_head(refs.q.shape[0])
    slot, *fields = (work_table[index, column] for column in range(work_table.shape[1]))
    block = Blocks(*fields)
    rows, size = memory.weights.shape
    out_shape, dtype = memory.q.shape, memory.q.dtype
    layouts = mma.MatmulLayouts.of(dtype, row_warps=min(rows // MMA_TILE, WARPS))
    origin = block.start - lax.rem(block.start, size)
    k, v = (_Tiles(pool, refs.page_table, block, head, tile) for pool, tile in zip(refs[1:3], memory[1:3], strict=True))

    def by_row(values: jax.Array, shape: tuple[int, ...] = (rows, size)) -> jax.Array:
        return broadcast(values, 0, shape, layouts.result)

    def scores_of(products: jax.Array, first_key: jax.Array) -> jax.Array:
        row, column = (plgpu.broadcasted_iota(jnp.int32, (rows, size), n, layout=layouts.result) for n in (0, 1))
        key = column + first_key
        scores = products * (options.scale if refs.kv_scales is None else options.scale * refs.kv_scales[0])
        if options.soft_cap is not None:
            scores = jnp.tanh(scores / options.soft_cap) * options.soft_cap
        visible = (key >= block.start) & (key < block.stop)
        if options.causal:
            words = () if refs.skips is None else range(refs.skips.shape[0])
            skips = [by_row(load_untiled(refs.skips.at[word, own_rows], layouts.rows)) for word in words]  # type: ignore[union-attr]
            distance = masks.distances(block.position + lax.div(row, group), key, block.first_new, skips, exact=True)
            visible &= masks.is_visible(distance, options)
            if refs.alibi_slopes is not None:
                scores -= by_row(load_untiled(refs.alibi_slopes.at[head], layouts.rows)) * distance.astype(jnp.float32)
        return jnp.where(visible, scores, MASKED)

    def attend_to_tile(tile: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        acc, row_max, row_sum = state
        first_key = origin + tile * size
        next_keys, next_values = k.fetch(first_key + size), v.fetch(first_key + size)
        products = mma.matmul(by_row(zeros), memory.q, memory.k, layouts, transposed=True)
        scores = scores_of(products, first_key)
        new_max = jnp.maximum(row_max, scores.max(axis=1))
        weights = jnp.exp(scores - by_row(new_max))
        rescale = jnp.exp(row_max - new_max)
        store_untiled(memory.weights, weights.astype(dtype))
        acc = mma.matmul(acc * by_row(rescale, out_shape), memory.weights, memory.v, layouts)
        k.store(next_keys, first_key + size)
        v.store(next_values, first_key + size)
        # The denominator keeps a term for each column, so that warps add theirs up only once, after the loop.
        return acc, new_max, row_sum * by_row(rescale) + weights

    own_rows = pl.ds(block.token * group, rows)
    zeros = plgpu.layout_cast(jnp.zeros(rows, jnp.float32), layouts.rows)

    @pl.when(block.size > 0)
    def _attend() -> None:
        first_keys, first_values = k.fetch(origin), v.fetch(origin)
        store_untiled(memory.q, load_untiled(refs.q.at[head, own_rows], mma.copy_layout(out_shape[1])))
        k.store(first_keys, origin)
        v.store(first_values, origin)
        initial = by_row(zeros, out_shape), zeros + NO_SCORE, by_row(zeros)
        acc, row_max, terms = lax.fori_loop(0, lax.div(block.stop - origin + size - 1, size), attend_to_tile, initial)
        row_sum = jnp.maximum(terms.sum(axis=1), 1)  # A query that saw any key has a sum of at least 1.
        store_untiled(outs.at[slot, head], (acc * by_row(1 / row_sum, out_shape)).astype(dtype))
        store_untiled(lses.at[slot, head], row_max + jnp.log(row_sum))


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """Moves a block's tiles of keys or of values from their pages, through registers, to shared memory."""

    pool: Pages
    page_table: Ref
    block: Blocks
    head: jax.Array
    tile: Ref

    @property
    def _piece_size(self) -> int:
        return math.gcd(self.pool.shape[2], self.tile.shape[0])

    def fetch(self, first_key: jax.Array) -> list[_Piece]:
        """Loads a tile into registers. In place of a piece outside the block's keys, it loads the nearest within."""
        values, scales = values_and_scales(self.pool)
        page_size, size = self.pool.shape[2], self._piece_size
        layout = mma.copy_layout(self.tile.shape[1])
        pieces = []
        for offset in range(0, self.tile.shape[0], size):
            key = jnp.maximum(jnp.minimum(jnp.maximum(first_key + offset, self.block.start), self.block.stop - 1), 0)
            page = self.page_table[self.block.seq, lax.div(key, page_size)]
            where = page, self.head, pl.ds(lax.div(lax.rem(key, page_size), size) * size, size)
            factors = None if scales is None else load_untiled(scales.at[where], layout.reduce(1))
            pieces.append((load_untiled(values.at[where], layout), factors))
        return pieces

    def store(self, pieces: list[_Piece], first_key: jax.Array) -> None:
        """Dequantises a fetched tile. Rows outside the block's keys become zeros, as a zero weight keeps a NaN."""
        size, layout = self._piece_size, mma.copy_layout(self.tile.shape[1])
        for number, (values, scales) in enumerate(pieces):
            key = plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=layout) + (first_key + number * size)
            values = mma.widened(values) if values.dtype.itemsize == 1 else values
            values = values if scales is None else values * broadcast(scales, 0, values.shape, layout)
            live = jnp.where((key >= self.block.start) & (key < self.block.stop), values.astype(self.tile.dtype), 0)
            store_untiled(self.tile.at[pl.ds(number * size, size)], live)
