"""The grouped matmul for every NVIDIA GPU since Ampere, from plain loads and `mma.sync`.

A thread block multiplies some rows of one tile by some columns of its expert's matrix. The next step's operands travel
to registers while the present ones are multiplied from shared memory.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.mosaic import mma
from transom.pallas_kernels.mosaic.hardware import MMA_TILE
from transom.pallas_kernels.mosaic.layouts import Ref, load_untiled, store_untiled, swizzled

_MOST_ROWS = 64  # Of a thread block.


@jax.jit
def portable_grouped_matmul(tiles: jax.Array, matrices: jax.Array, groups: jax.Array, used: jax.Array) -> jax.Array:
    """Multiplies each tile by its group's matrix. The results of tiles from `used` on are not written.

    The matrices are in 16 bits or FP8, and both of their sizes are multiples of 64.
    """
    fp8 = matrices.dtype == FP8
    tiles = tiles.astype(jnp.bfloat16) if fp8 else tiles
    num_tiles, true_rows, in_size = tiles.shape
    out_size = matrices.shape[1 if fp8 else 2]
    height = max(true_rows, MMA_TILE)
    rows = min(height, _MOST_ROWS)
    # With few rows, reading the matrix takes all the time: narrow, deep blocks keep the most bytes on their way.
    is_thin = rows == MMA_TILE
    columns, depth = math.gcd(out_size, 64 if is_thin else 128), math.gcd(in_size, 256 if is_thin else 64)
    strips, bands, steps = out_size // columns, height // rows, in_size // depth
    layouts = mma.MatmulLayouts.of(tiles.dtype, row_warps=1 if is_thin else 2)

    def kernel(tiles_ref: Ref, matrices_ref: Ref, groups_ref: Ref, used_ref: Ref, out_ref: Ref, x: Ref, w: Ref) -> None:
        block = lax.axis_index("block")
        tile = lax.div(block, strips * bands)
        tokens = pl.ds(lax.rem(lax.div(block, strips), bands) * rows, rows)
        outputs = pl.ds(lax.rem(block, strips) * columns, columns)
        matrix = matrices_ref.at[groups_ref[tile]]

        def fetch(step: jax.Array | int) -> list[jax.Array]:
            inputs = pl.ds(step * depth, depth)
            sources = (
                tiles_ref.at[tile, tokens, inputs],
                matrix.at[outputs, inputs] if fp8 else matrix.at[inputs, outputs],
            )
            return [load_untiled(source, mma.copy_layout(source.shape[1])) for source in sources]

        def store(operands: list[jax.Array]) -> None:
            for buffer, values in zip((x, w), operands, strict=True):
                store_untiled(buffer, mma.widened(values).astype(buffer.dtype) if values.dtype == FP8 else values)

        def multiply(step: jax.Array, sums: jax.Array) -> jax.Array:
            following = fetch(step + 1)
            sums = mma.matmul(sums, x, w, layouts, transposed=fp8)
            store(following)
            return sums

        @pl.when(tile < used_ref[0])
        def _() -> None:
            store(fetch(0))
            zeros = plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), layouts.result)
            sums = mma.matmul(lax.fori_loop(0, steps - 1, multiply, zeros), x, w, layouts, transposed=fp8)
            store_untiled(out_ref.at[tile, tokens, outputs], sums)

    shapes = (rows, depth), (columns, depth) if fp8 else (depth, columns)
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        out = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct((num_tiles, height, out_size), jnp.float32),
            scratch_types=[swizzled(shape, tiles.dtype) for shape in shapes],
            grid=(num_tiles * bands * strips,),
            grid_names=("block",),
            kernel_name="transom_portable_grouped_matmul",
            compiler_params=mma.COMPILER_PARAMS,
        )(jnp.pad(tiles, ((0, 0), (0, height - true_rows), (0, 0))), matrices, groups, used[None])
    return out[:, :true_rows]
