"""The pipeline that copies keys and values from their pages into ring buffers in shared memory, by TMA."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.attention.tiles import MosaicTiles
from transom.pallas_kernels.formats import FP8, LARGEST, Pages, ScaledPages
from transom.pallas_kernels.mosaic import layouts
from transom.pallas_kernels.mosaic.hardware import WGMMA_ROWS
from transom.pallas_kernels.mosaic.layouts import Index, Layout, Ref, Slice, load_untiled, scale_rows, swizzled

PageIds = list[jax.Array]  # One for each piece of a tile.


@dataclasses.dataclass(frozen=True)
class KeySpan:
    """The keys that a work item covers, `[start, stop)`, and their division into tiles.

    A tile is loaded in equal pieces, none of which crosses the end of a page. Tile 0 begins with the
    piece that holds `start`, unless `origin` names an earlier piece's first key.
    """

    start: jax.Array
    stop: jax.Array
    page_size: int
    tile_size: int
    origin: jax.Array | None = None

    @property
    def piece_size(self) -> int:
        return math.gcd(self.page_size, self.tile_size)

    def tile_start(self, tile: Index) -> jax.Array:
        origin = self.start - lax.rem(self.start, self.piece_size) if self.origin is None else self.origin
        return origin + tile * self.tile_size

    def num_tiles(self) -> jax.Array:
        return lax.div(self.stop - self.tile_start(0) + self.tile_size - 1, self.tile_size)

    def is_partial(self, tile: jax.Array) -> jax.Array:
        """Returns whether the tile has keys outside the span."""
        first = self.tile_start(tile)
        return (first < self.start) | (first + self.tile_size > self.stop)

    def contains(self, key: jax.Array) -> jax.Array:
        return (key >= self.start) & (key < self.stop)

    def table_columns(self, tile: Index) -> list[jax.Array]:
        """Returns, for each piece of the tile, the column of the page table that holds its page."""
        return [lax.div(key, self.page_size) for key in self._piece_keys(tile)]

    def page_rows(self, tile: Index) -> list[Slice]:
        """Returns, for each piece of the tile, its rows within its page."""
        size = self.piece_size
        firsts = (lax.div(lax.rem(key, self.page_size), size) * size for key in self._piece_keys(tile))
        return [pl.ds(first if size < self.page_size else 0, size) for first in firsts]

    def _piece_keys(self, tile: Index) -> list[jax.Array]:
        """Returns a key of each piece. Those outside the span repeat the nearest, so no dead table entry is read."""
        last = jnp.maximum(self.stop - 1, 0)
        keys = [self.tile_start(tile) + offset for offset in range(0, self.tile_size, self.piece_size)]
        return [jnp.minimum(key if self.origin is None else jnp.maximum(key, self.start), last) for key in keys]


class RingMemory(NamedTuple):
    """The shared memory of one `Ring`. A field that is not needed is None."""

    tiles: Ref  # [stages, tile_size, head_dim], in the pages' dtype.
    scales: Ref  # [stages, tile_size], for `ScaledPages`.
    dequantized: Ref  # [1, tile_size, head_dim] in the queries' dtype, if a producer fetches 8-bit tiles.
    filled: Ref  # A barrier for each stage, at which its TMA copies arrive.
    # With a producer, each buffer that the matmuls read has two more barriers.
    ready: Ref  # The producer arrives when the consumers may read it.
    emptied: Ref  # The consumers arrive when the producer may overwrite it.

    @classmethod
    def request(cls, pool: Pages, dtype: np.dtype, tiles: MosaicTiles, *, has_producer: bool) -> "RingMemory":
        """Requests the memory for tiles of `pool`, which are multiplied with queries of `dtype`."""
        _, _, page_size, head_dim = pool.shape
        scaled = isinstance(pool, ScaledPages)
        dequantizes = has_producer and pool.dtype in LARGEST
        pieces = tiles.size // math.gcd(page_size, tiles.size)
        buffers = 1 if dequantizes else tiles.stages
        return cls(
            # Giving an 8-bit tile the strips of the dequantised one avoids bank conflicts between the two.
            tiles=swizzled((tiles.stages, tiles.size, head_dim), pool.dtype, dtype if dequantizes else None),
            scales=plgpu.SMEM((tiles.stages, tiles.size), jnp.float32) if scaled else None,
            dequantized=swizzled((buffers, tiles.size, head_dim), dtype) if dequantizes else None,
            filled=plgpu.Barrier(num_arrivals=2 * pieces if scaled else pieces, num_barriers=tiles.stages),
            ready=plgpu.Barrier(num_barriers=buffers) if has_producer else None,
            emptied=plgpu.Barrier(num_arrivals=tiles.warpgroups, num_barriers=buffers) if has_producer else None,
        )


def _ring_index(step: Index, buffers: Ref) -> Index:
    """Returns which of `buffers` a step uses."""
    count = buffers.shape[0]
    return step % count if isinstance(step, int) else lax.rem(step, count)


@dataclasses.dataclass(frozen=True)
class Ring:
    """A ring buffer of the K or V tiles of one KV head. Step `n` of the loop over keys uses stage `n % stages`.

    Consumers call `acquire` and `release` for each tile. A producer, if there is one, calls `produce`.
    """

    pool: Ref
    table_row: Ref
    head: jax.Array
    memory: RingMemory
    span: KeySpan
    zero_outside_span: bool  # Values need this, because a softmax weight of zero does not cancel a NaN.

    @property
    def _buffers(self) -> Ref:
        """The buffers that the matmuls read."""
        return self.memory.tiles if self.memory.dequantized is None else self.memory.dequantized

    @property
    def stages(self) -> int:
        return self.memory.tiles.shape[0]

    @property
    def is_scaled(self) -> bool:
        return self.memory.scales is not None

    def scales(self, step: jax.Array) -> Ref:
        """Returns the scales of a tile that has been acquired in its 8-bit form."""
        return self.memory.scales.at[_ring_index(step, self.memory.scales)]

    def look_up_pages(self, step: Index) -> PageIds:
        """Reads a tile's page ids from the table. Call it well before `fetch`, to hide the latency."""
        return [self.table_row[column] for column in self.span.table_columns(step)]

    def fetch(self, step: Index, pages: PageIds) -> None:
        """Starts the TMA copies of a tile into its stage. Past the last tile, it does nothing."""
        stage = _ring_index(step, self.memory.tiles)
        size = self.span.piece_size
        copies = [(self.pool, self.memory.tiles)]
        if self.is_scaled:
            copies = [(self.pool.values, self.memory.tiles), (self.pool.scales, self.memory.scales)]

        @pl.when(step < self.span.num_tiles())
        def _start_copies() -> None:
            pieces = list(zip(pages, self.span.page_rows(step), strict=True))
            for source, target in copies:
                for i, (page, rows) in enumerate(pieces):
                    piece = target.at[stage, pl.ds(i * size, size)]
                    plgpu.copy_gmem_to_smem(source.at[page, self.head, rows], piece, self.memory.filled.at[stage])

    def acquire(self, step: jax.Array) -> Ref:
        """Waits for a tile and returns it: in the queries' dtype if there is a producer, and else in the pages'."""
        index = _ring_index(step, self._buffers)
        if self.memory.ready is None:
            plgpu.barrier_wait(self.memory.filled.at[index])
            self._zero_dead_keys(step)
        else:
            plgpu.barrier_wait(self.memory.ready.at[index])
        return self._buffers.at[index]

    def release(self, step: jax.Array, next_pages: PageIds | None) -> None:
        """Frees a tile's buffer. A consumer without a producer refills it at once, from `next_pages`."""
        next_use = step + self._buffers.shape[0]
        if next_pages is not None:
            self.fetch(next_use, next_pages)
        else:
            emptied = self.memory.emptied.at[_ring_index(step, self._buffers)]
            pl.when(next_use < self.span.num_tiles())(lambda: plgpu.barrier_arrive(emptied))

    def produce(self, step: jax.Array) -> None:
        """Makes one tile ready for the consumers, and fetches a later one."""
        memory = self.memory
        dequantizes = memory.dequantized is not None
        # This step's stage is free as soon as it is dequantised. Otherwise the consumers still need it, and the
        # previous step's stage is the one to refill.
        later = step + self.stages - (0 if dequantizes else 1)
        pages = self.look_up_pages(later)

        def wait_until_free(step: jax.Array) -> None:
            plgpu.barrier_wait(memory.emptied.at[_ring_index(step, self._buffers)])

        plgpu.barrier_wait(memory.filled.at[_ring_index(step, memory.tiles)])
        if dequantizes:
            pl.when(step >= self._buffers.shape[0])(lambda: wait_until_free(step))
            self._dequantize_tile(step)
        self._zero_dead_keys(step)
        plgpu.barrier_arrive(memory.ready.at[_ring_index(step, self._buffers)])
        if dequantizes:
            self.fetch(later, pages)
            return

        @pl.when((step > 0) & (later < self.span.num_tiles()))
        def _refill() -> None:
            wait_until_free(later)
            self.fetch(later, pages)

    def _dequantize_tile(self, step: jax.Array) -> None:
        memory = self.memory
        stage = _ring_index(step, memory.tiles)
        strips, layout = self._strips()

        def load(rows: Slice, columns: Slice) -> tuple[jax.Array, jax.Array | None]:
            values = load_untiled(memory.tiles.at[stage, rows, columns], layout)
            return values, load_untiled(memory.scales.at[stage, rows], layout.reduce(1)) if self.is_scaled else None

        loaded = [load(*strip) for strip in strips]  # All loads come first, since none can be moved past a store.
        for strip, (values, scales) in zip(strips, loaded, strict=True):
            dequantized = _dequantize(values, scales, memory.dequantized.dtype, layout)
            memory.dequantized[_ring_index(step, memory.dequantized), *strip] = dequantized
        plgpu.commit_smem()

    def _zero_dead_keys(self, step: jax.Array) -> None:
        """Zeroes the rows of a tile that are outside the span, if this ring needs that."""
        tile = self._buffers.at[_ring_index(step, self._buffers)]
        if not self.zero_outside_span or tile.dtype in LARGEST:  # `mma_ptx` reads any 8 bits as a finite number.
            return

        @pl.when(self.span.is_partial(step))
        def _zero() -> None:
            strips, layout = self._strips()
            for rows, columns in strips:
                strip = load_untiled(tile.at[rows, columns], layout)
                key = plgpu.broadcasted_iota(jnp.int32, strip.shape, 0, layout=layout) + rows.start
                live = self.span.contains(key + self.span.tile_start(step))
                tile[rows, columns] = jnp.where(live, strip, jnp.zeros_like(strip))
            plgpu.commit_smem()

    def _strips(self) -> tuple[list[tuple[Slice, Slice]], Layout]:
        """Returns the parts in which to rewrite a tile, which are small to spare registers, and their layout.

        In that layout each thread stores 16 bytes at a time. In wgmma's, JAX 0.11 would also garble heads of 80.
        """
        _, size, head_dim = self.memory.tiles.shape
        width = head_dim if head_dim % 64 else 64
        strips = [
            (pl.ds(row, WGMMA_ROWS), pl.ds(column, width))
            for row in range(0, size, WGMMA_ROWS)
            for column in range(0, head_dim, width)
        ]
        dtype = self._buffers.dtype
        return strips, plgpu.Layout.SMEM_GMEM_COPY((WGMMA_ROWS, width), dtype, layouts.swizzle_bytes(head_dim, dtype))


def _dequantize(values: jax.Array, scales: jax.Array | None, dtype: np.dtype, layout: Layout) -> jax.Array:
    """Converts 8-bit rows to `dtype`, and multiplies each by its scale."""
    # Hopper converts quickly from FP8 to float16 and from int8 to bfloat16, and both are exact.
    exact = values.astype(jnp.float16 if values.dtype == FP8 else jnp.bfloat16)
    if scales is None:
        return exact if exact.dtype == dtype else exact.astype(jnp.float32).astype(dtype)
    if exact.dtype == dtype == jnp.bfloat16:  # Two products in 16 bits cost less than going through float32.
        high = scales.astype(dtype)
        product = scale_rows(exact, high, layout)
        low = (scales - high.astype(jnp.float32)).astype(dtype)
        return product + scale_rows(exact, low, layout)
    return scale_rows(exact.astype(jnp.float32), scales, layout).astype(dtype)
