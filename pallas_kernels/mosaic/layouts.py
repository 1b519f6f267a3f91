"""Register and shared-memory layouts for Mosaic kernels, and the loads and stores that use them."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.mosaic.hardware import LANES, MAX_SWIZZLE_BYTES, WARPS

# Pallas exports no type that covers all the forms of either of these.
Ref: TypeAlias = Any  # A buffer or barrier as a kernel sees it, a view of one, or the request to allocate one.
Layout: TypeAlias = Any  # How an array's elements are spread over the registers of a warpgroup.
Index: TypeAlias = jax.Array | int
Slice: TypeAlias = Any  # A Python slice, or the result of `pl.ds`.


def block_and_head(kv_heads: int) -> tuple[jax.Array, jax.Array]:
    """Returns this thread block's item of work and its KV head.

    Both come from the one grid axis `"block"`, because a second axis could hold no more than 65,535.
    """
    block = lax.axis_index("block")
    return lax.div(block, kv_heads), lax.rem(block, kv_heads)


def row_layout(rows: int, columns: int, vector: int = 1) -> Layout:
    """Returns a layout with rows over warps and columns over lanes, where they divide. Other threads hold copies."""
    warps = 1 if rows % WARPS else WARPS
    lanes = math.gcd(columns // vector, LANES)
    tiling: list[tuple[int, ...]] = [(warps, lanes * vector)]
    if lanes > 1:
        tiling.append((vector,))
    warp_dims = _thread_dims(warps, WARPS, -1 - len(tiling))
    return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiling)), warp_dims, _thread_dims(lanes, LANES, -2), -1)


def stacked_row_layout(stack: int, rows: int, columns: int, vector: int) -> Layout:
    """Returns a layout for `[stack, rows, columns]` with 1, 2 or 4 matrices, each of which has warps of its own."""
    warps = 1 if rows % (WARPS // stack) else WARPS // stack  # For each matrix, over its rows.
    lanes = math.gcd(columns // vector, LANES)
    tiling: list[tuple[int, ...]] = [(stack, warps, lanes * vector)]
    if lanes > 1:
        tiling.append((vector,))
    copies = WARPS // (stack * warps)
    replicated = (plgpu.Replicated(copies),) if copies > 1 else ()
    spread = (dim - len(tiling) for dim, count in ((-2, stack), (-1, warps)) if count > 1)
    return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiling)), (*replicated, *spread), _thread_dims(lanes, LANES, -2), -1)


def result_layout(rows: int, columns: int) -> Layout:
    """Returns the `row_layout` with the widest vectors, for 16-bit rows of a multiple of 64 columns."""
    return row_layout(rows, columns, vector=math.gcd(columns // LANES, 8))


def column_layout(width: int, *, widest: int) -> Layout:
    """Returns a layout in which each thread holds some columns of every row, in vectors of at most `widest`."""
    vector = math.gcd(width // LANES, widest)
    warps = math.gcd(width // (LANES * vector), WARPS)
    tiling: list[tuple[int, ...]] = [(1, warps * LANES * vector), (vector,)]
    if warps > 1:
        tiling.insert(1, (LANES * vector,))
    return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiling)), _thread_dims(warps, WARPS, -3), (-2,), -1)


def _thread_dims(used: int, available: int, dim: int) -> tuple[Any, ...]:
    """Maps `used` of the `available` warps or lanes to the tiled dimension `dim`, and replicates over the rest."""
    replicated = (plgpu.Replicated(available // used),) if used < available else ()
    return (*replicated, dim) if used > 1 else replicated


def swizzle_bytes(columns: int, dtype: np.dtype) -> int:
    """Returns the width of the column strips in which shared memory holds a swizzled matrix."""
    return math.gcd(columns * dtype.itemsize, MAX_SWIZZLE_BYTES)


def swizzling(columns: int, dtype: np.dtype, strips_of: np.dtype | None = None) -> tuple[Any, ...]:
    """Returns the transforms of a swizzled matrix. With `strips_of`, a strip has as many columns as in that dtype."""
    like = dtype if strips_of is None else strips_of
    width = swizzle_bytes(columns, like) // like.itemsize
    swizzle = width * dtype.itemsize
    # JAX leaves a method of both transforms empty, so mypy takes them to be abstract.
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract]
    return (tiling, plgpu.SwizzleTransform(swizzle)) if swizzle > 16 else (tiling,)  # type: ignore[abstract]


def swizzled(shape: tuple[int, ...], dtype: np.dtype, strips_of: np.dtype | None = None) -> Ref:
    """Requests shared memory that is tiled and swizzled as the tensor cores read it."""
    return plgpu.SMEM(shape, dtype, transforms=swizzling(shape[-1], dtype, strips_of))


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Returns each element's index along `axis`, in wgmma's layout."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def broadcast(x: jax.Array, axes: int | tuple[int, ...], shape: tuple[int, ...], layout: Layout = None) -> jax.Array:
    """Broadcasts `x`, which lies along `axes` of the result, to `shape`. The default layout is `row_layout`."""
    axes = axes if isinstance(axes, tuple) else (axes,)
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), layout or row_layout(*shape))


def scale_rows(x: jax.Array, factors: jax.Array, layout: Layout) -> jax.Array:
    """Multiplies each row of `x` by its factor."""
    return x * broadcast(factors, 0, x.shape, layout)


def load_untiled(ref: Ref, layout: Layout) -> jax.Array:
    """Loads a buffer into registers in any layout, even if that causes bank conflicts."""
    return plgpu.load(ref, layout=layout, optimized=False)


def load_columns(ref: Ref, columns: Slice, layout: Layout) -> jax.Array:
    """Loads some columns of a matrix or of a vector, in float32."""
    return load_untiled(ref.at[..., columns], layout if ref.ndim == 2 else layout.reduce(0)).astype(jnp.float32)


def store_untiled(ref: Ref, value: jax.Array) -> None:
    """Stores registers into a plain row-major buffer, even if that causes bank conflicts.

    JAX 0.11 does so by itself. JAX 0.12 must be told, or it searches for a better layout.
    """
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def store_rows(ref: Ref, rows: jax.Array) -> None:
    """Rounds `rows` to the buffer's dtype and stores them."""
    store_untiled(ref, rows.astype(ref.dtype))


def store_first_columns(ref: Ref, rows: jax.Array) -> None:
    """Stores `rows` into a wider buffer, in strips, since Mosaic takes only slices whose width divides the buffer's."""
    strip = math.gcd(rows.shape[-1], ref.shape[-1])
    for column in range(0, rows.shape[-1], strip):
        store_rows(ref.at[..., column : column + strip], rows[..., column : column + strip])
