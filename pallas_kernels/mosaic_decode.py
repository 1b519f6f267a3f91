"""Paged decode attention for Hopper GPUs, in Mosaic GPU.

One warpgroup serves one (sequence, KV head, split). The query heads that share the KV head are
the rows of both matmuls, so every key and value is read once. Tiles arrive by TMA through a ring
of shared-memory stages and fold into an online softmax.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.jax_versions import store_untiled
from transom.pallas_kernels.tiles import WGMMA_ROWS, DecodeTiles

_LOG2_E = math.log2(math.e)
# Finite, so that the difference of two masked maxima is 0 rather than NaN.
_MASKED = -1e30


@dataclasses.dataclass(frozen=True)
class _Span:
    """The keys that a query sees, `[start, stop)`, and how tiles cover them.

    A tile is loaded in pieces, each a page or the part of a page that fills a tile. Tile 0 begins
    with the piece that holds `start`.
    """

    start: jax.Array
    stop: jax.Array
    page_size: int
    tile_size: int

    @property
    def piece_size(self) -> int:
        return min(self.page_size, self.tile_size)

    def tile_start(self, tile: jax.Array | int) -> jax.Array:
        return self.start - lax.rem(self.start, self.piece_size) + tile * self.tile_size

    def num_tiles(self) -> jax.Array:
        return lax.div(self.stop - self.tile_start(0) + self.tile_size - 1, self.tile_size)

    def is_partial(self, tile: jax.Array) -> jax.Array:
        first = self.tile_start(tile)
        return (first < self.start) | (first + self.tile_size > self.stop)

    def mask(self, tile: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
        position = _iota(shape, axis) + self.tile_start(tile)
        return (position >= self.start) & (position < self.stop)

    def locate(self, table_row: Any, tile: jax.Array) -> list[tuple[jax.Array, Any]]:
        """The page and the rows within it of each piece of `tile`.

        Pieces past the end repeat the last live one, so no other table entry is ever read.
        """
        last = jnp.maximum(self.stop - 1, 0)
        pieces = []
        for offset in range(0, self.tile_size, self.piece_size):
            position = jnp.minimum(self.tile_start(tile) + offset, last)
            row: jax.Array | int = 0
            if self.piece_size < self.page_size:
                row = lax.div(lax.rem(position, self.page_size), self.piece_size) * self.piece_size
            pieces.append((table_row[lax.div(position, self.page_size)], pl.ds(row, self.piece_size)))
        return pieces


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _per_row(column: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(column, like.shape, [0])


def _matmul(a: Any, b: Any, initial: jax.Array | None = None) -> jax.Array:
    """`initial + a @ b` in float32. The wgmma has finished reading `b` on return."""
    if initial is not None:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, a, b))(plgpu.ACC.init(initial))

    def product(acc: Any) -> jax.Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(product, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _decode_kernel(
    q_ref: Any,  # [seqs, kv_heads, group, head_dim]
    k_ref: Any,  # [pages, kv_heads, page_size, head_dim]
    v_ref: Any,
    table_ref: Any,  # [seqs, max_pages]
    lens_ref: Any,  # [seqs]
    out_ref: Any,  # [seqs, kv_heads, splits, group, head_dim]
    lse_ref: Any,  # [seqs, kv_heads, splits, WGMMA_ROWS], base 2
    *,
    rows_smem: Any,  # [WGMMA_ROWS, head_dim]: the queries on their way in, the result on its way out
    k_smem: Any,  # [stages, tile_size, head_dim]
    v_smem: Any,
    q_barrier: Any,
    k_barriers: Any,
    v_barriers: Any,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    tiles: DecodeTiles,
) -> None:
    seq, split, head = (lax.axis_index(name) for name in ("seq", "split", "head"))
    group, head_dim = q_ref.shape[2:]
    page_size = k_ref.shape[2]
    plgpu.copy_gmem_to_smem(q_ref.at[seq, head], rows_smem.at[pl.ds(0, group)], q_barrier)

    stop = lens_ref[seq]
    start = jnp.zeros_like(stop) if window is None else jnp.maximum(stop - window, 0)
    span = _Span(start, stop, page_size, tiles.size)
    first_tile = lax.div(span.num_tiles() * split, tiles.splits)
    num_steps = lax.div(span.num_tiles() * (split + 1), tiles.splits) - first_tile

    def fetch(step: Any, pieces: list[tuple[jax.Array, Any]], pool: Any, smem: Any, barriers: Any) -> None:
        @pl.when(step < num_steps)
        def _() -> None:
            stage = step % tiles.stages if isinstance(step, int) else lax.rem(step, tiles.stages)
            for i, (page, rows) in enumerate(pieces):
                target = smem.at[stage, pl.ds(i * span.piece_size, span.piece_size)]
                plgpu.copy_gmem_to_smem(pool.at[page, head, rows], target, barriers.at[stage])

    first_pieces = [span.locate(table_ref.at[seq], first_tile + step) for step in range(tiles.stages)]
    for step, pieces in enumerate(first_pieces):
        fetch(step, pieces, k_ref, k_smem, k_barriers)
        fetch(step, pieces, v_ref, v_smem, v_barriers)

    plgpu.barrier_wait(q_barrier)
    q = plgpu.load(rows_smem, layout=plgpu.Layout.WGMMA, optimized=False)
    q = jnp.where(_iota(q.shape, 0) < group, q, jnp.zeros_like(q))

    def fold_tile(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        acc, row_max, row_sum = carry
        tile = first_tile + step
        stage = lax.rem(step, tiles.stages)
        # Read the table before waiting, so that the wait hides the latency of these loads.
        next_pieces = span.locate(table_ref.at[seq], tile + tiles.stages)

        plgpu.barrier_wait(k_barriers.at[stage])
        scores = _matmul(q, k_smem.at[stage].transpose((1, 0)))
        fetch(step + tiles.stages, next_pieces, k_ref, k_smem, k_barriers)
        if soft_cap is None:
            scores *= scale * _LOG2_E
        else:
            scores = jnp.tanh(scores * (scale / soft_cap)) * (soft_cap * _LOG2_E)
        scores = jnp.where(span.mask(tile, scores.shape, 1), scores, _MASKED)
        new_max = jnp.maximum(row_max, scores.max(axis=1))
        decay = jnp.exp2(row_max - new_max)
        weights = jnp.exp2(scores - _per_row(new_max, scores))
        row_sum = row_sum * decay + weights.sum(axis=1)
        acc *= _per_row(decay, acc)

        plgpu.barrier_wait(v_barriers.at[stage])

        # A zero weight does not cancel a NaN, so the values outside the span are cleared too.
        @pl.when(span.is_partial(tile))
        def _() -> None:
            for column in range(0, head_dim, 64):  # In strips, to spare registers.
                strip = v_smem.at[stage, :, pl.ds(column, 64)]
                values = strip[...]
                strip[...] = jnp.where(span.mask(tile, values.shape, 0), values, jnp.zeros_like(values))
            plgpu.commit_smem()  # Orders these stores before the wgmma's reads.

        acc = _matmul(weights.astype(q.dtype), v_smem.at[stage], acc)
        fetch(step + tiles.stages, next_pieces, v_ref, v_smem, v_barriers)
        return acc, new_max, row_sum

    row_layout = plgpu.Layout.WGMMA.reduce(1)
    acc, row_max, row_sum = lax.fori_loop(
        0,
        num_steps,
        fold_tile,
        (
            plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, head_dim), jnp.float32), plgpu.Layout.WGMMA),
            plgpu.layout_cast(jnp.full((WGMMA_ROWS,), _MASKED, jnp.float32), row_layout),
            plgpu.layout_cast(jnp.zeros((WGMMA_ROWS,), jnp.float32), row_layout),
        ),
    )

    # A split that saw any key has a sum of at least 1. An empty one gives zeros.
    row_sum = jnp.maximum(row_sum, 1.0)
    store_untiled(rows_smem, (acc * _per_row(1 / row_sum, acc)).astype(q.dtype))
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(rows_smem.at[pl.ds(0, group)], out_ref.at[seq, head, split])
    store_untiled(lse_ref.at[seq, head, split], row_max + jnp.log(row_sum) * _LOG2_E)
    plgpu.wait_smem_to_gmem(0)


@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "tiles"))
def mosaic_decode(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    tiles: DecodeTiles,
) -> jax.Array:
    """`paged_attention` for one query per sequence."""
    seqs, heads, head_dim = q.shape
    _, kv_heads, page_size, _ = k_pages.shape
    group = heads // kv_heads
    # XLA may pass a slice of a larger array by its address, which Mosaic refuses unless it is 256-byte
    # aligned. Clamping gives each a buffer of its own, which the layers of a step then share.
    page_table = jnp.maximum(page_table, -1)
    kv_lens = jnp.clip(kv_lens, 0, page_table.shape[1] * page_size)
    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    ring = plgpu.SMEM((tiles.stages, tiles.size, head_dim), q.dtype, transforms=swizzled)
    ring_barriers = plgpu.Barrier(num_arrivals=max(1, tiles.size // page_size), num_barriers=tiles.stages)
    out, lse = plgpu.kernel(
        functools.partial(_decode_kernel, scale=scale, window=window, soft_cap=soft_cap, tiles=tiles),
        out_type=(
            jax.ShapeDtypeStruct((seqs, kv_heads, tiles.splits, group, head_dim), q.dtype),
            jax.ShapeDtypeStruct((seqs, kv_heads, tiles.splits, WGMMA_ROWS), jnp.float32),
        ),
        scratch_types={
            "rows_smem": plgpu.SMEM((WGMMA_ROWS, head_dim), q.dtype),
            "k_smem": ring,
            "v_smem": ring,
            "q_barrier": plgpu.Barrier(),
            "k_barriers": ring_barriers,
            "v_barriers": ring_barriers,
        },
        grid=(seqs, tiles.splits, kv_heads),
        grid_names=("seq", "split", "head"),
        kernel_name="transom_paged_decode",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(q.reshape(seqs, kv_heads, group, head_dim), k_pages, v_pages, page_table, kv_lens)
    return (_merge_splits(out, lse[..., :group, None]) if tiles.splits > 1 else out).reshape(q.shape)


def _merge_splits(out: jax.Array, lse: jax.Array) -> jax.Array:
    """Averages the splits, axis 2, by their softmax denominators."""
    # Unrolled, because XLA launches more kernels for reductions.
    outs, lses = jnp.unstack(out, axis=2), jnp.unstack(lse, axis=2)
    top = functools.reduce(jnp.maximum, lses)
    shares = [jnp.exp2(each - top) for each in lses]
    total = functools.reduce(jnp.add, map(jnp.multiply, shares, outs))
    return (total / sum(shares)).astype(out.dtype)
