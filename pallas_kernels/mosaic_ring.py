"""How the Mosaic kernel gets keys and values: by TMA, page by page, into rings of shared-memory stages."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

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
    widened: Any  # [tile_size, head_dim] in the queries' dtype, if the pool has 8 bits.
    filled: Any  # A barrier for each stage.
    emptied: Any  # Another, if a warpgroup of its own does the fetching.

    @classmethod
    def plan(cls, pool: Any, dtype: np.dtype, tiles: MosaicTiles) -> "RingMemory":
        _, _, page_size, head_dim = pool.shape
        scaled = isinstance(pool, ScaledPages)
        copies = tiles.size // math.gcd(page_size, tiles.size) * (1 + scaled)
        return cls(
            tiles=_swizzled((tiles.stages, tiles.size, head_dim), pool.dtype),
            scales=plgpu.SMEM((tiles.stages, tiles.size), jnp.float32) if scaled else None,
            widened=_swizzled((tiles.size, head_dim), dtype) if pool.dtype in LARGEST else None,
            filled=plgpu.Barrier(num_arrivals=copies, num_barriers=tiles.stages),
            emptied=plgpu.Barrier(num_arrivals=tiles.warpgroups, num_barriers=tiles.stages)
            if tiles.warpgroups > 1
            else None,
        )


def _swizzle(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.gcd(shape[-1] * dtype.itemsize, 128)


def _swizzled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    swizzle = _swizzle(shape, dtype)
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)) if swizzle > 16 else (tiling,))


@dataclasses.dataclass(frozen=True)
class Ring:
    """The tiles of one KV head of K or of V. Step `n` of a block's loop finds its tile in stage `n % stages`."""

    pool: Any
    head: jax.Array
    memory: RingMemory
    span: Span
    # Runs each of a list of jobs on one of the block's warpgroups, and returns when wgmma may read what all wrote.
    share: Callable[[list[Callable[[], None]]], None]

    def stage(self, step: Any) -> Any:
        stages = self.memory.tiles.shape[0]
        return step % stages if isinstance(step, int) else lax.rem(step, stages)

    def fetch(self, step: Any, pieces: Pieces) -> None:
        stage, size = self.stage(step), self.span.piece_size
        for source, target in zip(values_and_scales(self.pool), self.memory[:2], strict=True):
            for i, (page, rows) in enumerate(pieces if source is not None else ()):
                part = target.at[stage, pl.ds(i * size, size)]
                plgpu.copy_gmem_to_smem(source.at[page, self.head, rows], part, self.memory.filled.at[stage])

    def take(self, step: jax.Array) -> Any:
        """Waits for a tile, and returns it in the queries' dtype."""
        plgpu.barrier_wait(self.memory.filled.at[self.stage(step)])
        tile, widened = self.memory.tiles.at[self.stage(step)], self.memory.widened
        if widened is None:
            return tile

        # Keys and values take turns here, so all warpgroups have finished with the last tile in `widened`.
        def widen(strip: tuple[Any, Any]) -> None:
            part = tile.at[strip]
            # With this layout each thread moves 16 bytes at a time.
            layout = plgpu.Layout.SMEM_GMEM_COPY(part.shape, widened.dtype, _swizzle(part.shape, widened.dtype))
            values = plgpu.load(part, layout=layout, optimized=False)
            if values.dtype == FP8 and widened.dtype == jnp.bfloat16:  # Hopper has no instruction for this pair.
                values = values.astype(jnp.float32)
            widened[strip] = values.astype(widened.dtype)

        self._for_strips(widen, tile)
        return widened

    def clear_outside_span(self, values: Any, tile: jax.Array) -> None:
        """A zero weight does not cancel a NaN."""

        def clear(strip: tuple[Any, Any]) -> None:
            part = values[strip]
            key = iota(part.shape, 0) + (self.span.tile_start(tile) + strip[0].start)
            values[strip] = jnp.where(self.span.holds(key), part, jnp.zeros_like(part))

        if self.pool.dtype != jnp.int8:
            pl.when(self.span.is_partial(tile))(lambda: self._for_strips(clear, values))

    def scales(self, step: jax.Array) -> jax.Array:
        """`[WGMMA_ROWS, tile_size]`: each key's scale, in every row. Call it after `take`."""
        row = plgpu.load(self.memory.scales.at[self.stage(step)], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
        plgpu.commit_smem()  # Or TMA might refill the stage before this read.
        return plgpu.layout_cast(lax.broadcast_in_dim(row, (WGMMA_ROWS, len(row)), [1]), plgpu.Layout.WGMMA)

    def _for_strips(self, work: Callable[[tuple[Any, Any]], None], tile: Any) -> None:
        """In strips, to spare registers."""
        size, head_dim = tile.shape
        width = head_dim if head_dim % 64 else math.gcd(head_dim, 128 // tile.dtype.itemsize)
        strips = [
            (pl.ds(row, WGMMA_ROWS), pl.ds(column, width))
            for column in range(0, head_dim, width)
            for row in range(0, size, WGMMA_ROWS)
        ]
        self.share([lambda strip=strip: work(strip) for strip in strips])  # type: ignore[misc]
