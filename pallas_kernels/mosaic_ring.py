"""How the Mosaic kernel gets keys and values: by TMA, page by page, into rings of shared-memory stages."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.mosaic_rows import spread
from transom.pallas_kernels.storage import FP8, LARGEST, ScaledPages, values_and_scales
from transom.pallas_kernels.tiles import WGMMA_ROWS, MosaicTiles

Pieces = list[tuple[jax.Array, Any]]  # A page, and rows of it.


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


@dataclasses.dataclass(frozen=True)
class Span:
    """The keys that a block sees, `[start, stop)`, and how tiles cover them.

    A tile is loaded in equal pieces, none of which crosses the end of a page. Tile 0 begins with the
    piece that holds `start`.
    """

    start: jax.Array
    stop: jax.Array
    page_size: int
    tile_size: int

    @property
    def piece_size(self) -> int:
        return math.gcd(self.page_size, self.tile_size)

    def tile_start(self, tile: jax.Array | int) -> jax.Array:
        return self.start - lax.rem(self.start, self.piece_size) + tile * self.tile_size

    def num_tiles(self) -> jax.Array:
        return lax.div(self.stop - self.tile_start(0) + self.tile_size - 1, self.tile_size)

    def is_partial(self, tile: jax.Array) -> jax.Array:
        first = self.tile_start(tile)
        return (first < self.start) | (first + self.tile_size > self.stop)

    def holds(self, key: jax.Array) -> jax.Array:
        return (key >= self.start) & (key < self.stop)

    def locate(self, table_row: Any, tile: jax.Array) -> Pieces:
        """Pieces past the end repeat the last live one, so no other table entry is ever read."""
        last = jnp.maximum(self.stop - 1, 0)
        pieces = []
        for offset in range(0, self.tile_size, self.piece_size):
            position = jnp.minimum(self.tile_start(tile) + offset, last)
            row: jax.Array | int = 0
            if self.piece_size < self.page_size:
                row = lax.div(lax.rem(position, self.page_size), self.piece_size) * self.piece_size
            pieces.append((table_row[lax.div(position, self.page_size)], pl.ds(row, self.piece_size)))
        return pieces


class RingMemory(NamedTuple):
    tiles: Any  # [stages, tile_size, head_dim], as the pool stores them.
    scales: Any  # [stages, tile_size], if the pool has them.
    widened: Any  # [1, tile_size, head_dim] in the queries' dtype, if the pool has 8 bits.
    filled: Any  # A barrier for each stage.
    # If another warpgroup fetches, two more for each buffer that the matmuls read.
    ready: Any
    emptied: Any

    @classmethod
    def plan(cls, pool: Any, dtype: np.dtype, tiles: MosaicTiles, *, alone: bool) -> "RingMemory":
        _, _, page_size, head_dim = pool.shape
        scaled, narrow = isinstance(pool, ScaledPages), pool.dtype in LARGEST
        copies = tiles.size // math.gcd(page_size, tiles.size) * (1 + scaled)
        buffers = 1 if narrow else tiles.stages
        return cls(
            tiles=swizzled((tiles.stages, tiles.size, head_dim), pool.dtype),
            scales=plgpu.SMEM((tiles.stages, tiles.size), jnp.float32) if scaled else None,
            widened=swizzled((buffers, tiles.size, head_dim), dtype) if narrow else None,
            filled=plgpu.Barrier(num_arrivals=copies, num_barriers=tiles.stages),
            ready=None if alone else plgpu.Barrier(num_barriers=buffers),
            emptied=None if alone else plgpu.Barrier(num_arrivals=tiles.warpgroups, num_barriers=buffers),
        )


def _strip_width(head_dim: int) -> int:
    return math.gcd(head_dim, 64)


def swizzled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Shared memory as wgmma reads it. 8-bit tiles get the same strips, so that widening meets no bank conflicts."""
    width = _strip_width(shape[-1])
    tiling, swizzle = plgpu.TilingTransform((8, width)), width * dtype.itemsize
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)) if swizzle > 16 else (tiling,))


def _slot(step: Any, buffers: Any) -> Any:
    count = buffers.shape[0]
    return step % count if isinstance(step, int) else lax.rem(step, count)


@dataclasses.dataclass(frozen=True)
class Ring:
    """The tiles of one KV head of K or of V. Step `n` of a block's loop finds its tile in stage `n % stages`.

    The warpgroups that compute call `take` and `release`. If another fetches for them, it calls `serve`.
    """

    pool: Any
    table_row: Any
    head: jax.Array
    memory: RingMemory
    span: Span
    clears: bool  # Values outside the span must be zeros: a weight of zero does not cancel a NaN.

    @property
    def _buffers(self) -> Any:
        return self.memory.tiles if self.memory.widened is None else self.memory.widened

    def locate(self, step: Any) -> Pieces:
        """Call it well before `fetch`, to hide the latency of reading the table."""
        return self.span.locate(self.table_row, step)

    def fetch(self, step: Any, pieces: Pieces) -> None:
        """Does nothing past the last tile."""
        stage, size = _slot(step, self.memory.tiles), self.span.piece_size

        @pl.when(step < self.span.num_tiles())
        def _() -> None:
            for source, target in zip(values_and_scales(self.pool), self.memory[:2], strict=True):
                for i, (page, rows) in enumerate(pieces if source is not None else ()):
                    part = target.at[stage, pl.ds(i * size, size)]
                    plgpu.copy_gmem_to_smem(source.at[page, self.head, rows], part, self.memory.filled.at[stage])

    def take(self, step: jax.Array) -> Any:
        """Waits for a tile in the queries' dtype."""
        slot = _slot(step, self._buffers)
        if self.memory.ready is None:
            plgpu.barrier_wait(self.memory.filled.at[slot])
            self._clear(step)
        else:
            plgpu.barrier_wait(self.memory.ready.at[slot])
        return self._buffers.at[slot]

    def release(self, step: jax.Array, later: Pieces | None) -> None:
        """A lone warpgroup refills the stage at once, from `later`."""
        again = step + self._buffers.shape[0]
        if later is not None:
            return self.fetch(again, later)
        emptied = self.memory.emptied.at[_slot(step, self._buffers)]
        pl.when(again < self.span.num_tiles())(lambda: plgpu.barrier_arrive(emptied))

    def serve(self, step: jax.Array) -> None:
        """Makes one tile ready, and fetches another."""
        memory, widens = self.memory, self.memory.widened is not None
        # A stage is free once it has been widened, or else once the matmuls have finished with it.
        later = step + memory.tiles.shape[0] - (not widens)
        pieces = self.locate(later)

        def await_buffer(step: jax.Array) -> None:
            plgpu.barrier_wait(memory.emptied.at[_slot(step, self._buffers)])

        plgpu.barrier_wait(memory.filled.at[_slot(step, memory.tiles)])
        if widens:
            pl.when(step >= self._buffers.shape[0])(lambda: await_buffer(step))
            self._widen(step)
        self._clear(step)
        plgpu.barrier_arrive(memory.ready.at[_slot(step, self._buffers)])
        if widens:
            return self.fetch(later, pieces)

        @pl.when((step > 0) & (later < self.span.num_tiles()))
        def _() -> None:
            await_buffer(later)
            self.fetch(later, pieces)

    def _widen(self, step: jax.Array) -> None:
        memory, stage, dtype = self.memory, _slot(step, self.memory.tiles), self.memory.widened.dtype
        strips, layout = self._strips()

        def load(rows: Any, columns: Any) -> tuple[jax.Array, jax.Array | None]:
            values = plgpu.load(memory.tiles.at[stage, rows, columns], layout=layout, optimized=False)
            if memory.scales is None:
                return values, None
            return values, plgpu.load(memory.scales.at[stage, rows], layout=layout.reduce(1), optimized=False)

        # All loads come first, since none can pass a store.
        for strip, loaded in zip(strips, [load(*strip) for strip in strips], strict=True):
            memory.widened[_slot(step, memory.widened), *strip] = _dequantize(*loaded, dtype, layout)
        plgpu.commit_smem()

    def _clear(self, step: jax.Array) -> None:
        tile = self._buffers.at[_slot(step, self._buffers)]

        def clear() -> None:
            strips, layout = self._strips()
            for rows, columns in strips:
                part = plgpu.load(tile.at[rows, columns], layout=layout, optimized=False)
                key = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=layout) + rows.start
                live = self.span.holds(key + self.span.tile_start(step))
                tile[rows, columns] = jnp.where(live, part, jnp.zeros_like(part))
            plgpu.commit_smem()

        if self.clears:
            pl.when(self.span.is_partial(step))(clear)

    def _strips(self) -> tuple[list[tuple[Any, Any]], Any]:
        """A tile in parts, to spare registers, and a layout in which each thread stores 16 bytes at a time.

        In wgmma's layout, JAX 0.11 would also garble heads of 80.
        """
        _, size, head_dim = self.memory.tiles.shape
        width = head_dim if head_dim % 64 else 64
        strips = [
            (pl.ds(row, WGMMA_ROWS), pl.ds(column, width))
            for row in range(0, size, WGMMA_ROWS)
            for column in range(0, head_dim, width)
        ]
        return strips, plgpu.Layout.SMEM_GMEM_COPY((WGMMA_ROWS, width), self._buffers.dtype, 2 * _strip_width(head_dim))


def _dequantize(values: jax.Array, scales: jax.Array | None, dtype: np.dtype, layout: Any) -> jax.Array:
    def by_row(column: jax.Array) -> jax.Array:
        return spread(column, 0, values.shape, layout)

    # Hopper is quick from FP8 to float16 and from int8 to bfloat16, and both are exact.
    exact = values.astype(jnp.float16 if values.dtype == FP8 else jnp.bfloat16)
    if scales is None:
        return exact if exact.dtype == dtype else exact.astype(jnp.float32).astype(dtype)
    if exact.dtype == dtype == jnp.bfloat16:  # Two products in 16 bits cost less than the way through float32.
        high = scales.astype(dtype)
        return exact * by_row(high) + exact * by_row((scales - high.astype(jnp.float32)).astype(dtype))
    return (exact.astype(jnp.float32) * by_row(scales)).astype(dtype)
