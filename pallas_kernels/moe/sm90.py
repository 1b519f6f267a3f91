"""The grouped matmul for Hopper. A thread block multiplies one tile of rows by some columns of its expert's matrix.

It computes the transposed product, because wgmma needs 64 rows but only 8 columns, and a tile may have few tokens.
"""

import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.mosaic.hardware import MAX_SWIZZLE_BYTES, WGMMA_ROWS
from transom.pallas_kernels.mosaic.layouts import Ref, store_untiled, swizzling

_STAGE_BYTES = 96 * 1024  # In flight for each thread block, so that two blocks fit on an SM.


@jax.jit
def mosaic_grouped_matmul(tiles: jax.Array, matrices: jax.Array, groups: jax.Array, used: jax.Array) -> jax.Array:
    """Multiplies each tile by its group's matrix. The results of tiles from `used` on are not written.

    The matrices are in 16 bits or FP8, and both of their sizes are multiples of 64. The sums are rounded to 16 bits.
    """
    fp8 = matrices.dtype == FP8
    itemsize = matrices.dtype.itemsize
    num_tiles, true_rows, in_size = tiles.shape
    out_size = matrices.shape[1 if fp8 else 2]
    depth = math.gcd(in_size, MAX_SWIZZLE_BYTES // itemsize)  # Inputs in one step along the contracted axis.
    rows = -(-true_rows // 8) * 8
    # Narrow blocks spread a few tiles over the whole GPU. Wide ones read a large tile less often.
    columns = math.gcd(out_size, 2 * WGMMA_ROWS) if rows >= 32 else WGMMA_ROWS
    transforms = swizzling(depth, matrices.dtype)

    def kernel(tiles_ref: Ref, matrices_ref: Ref, groups_ref: Ref, used_ref: Ref, out_ref: Ref) -> None:
        tile, column = divmod(jax.lax.axis_index("block"), out_size // columns)
        if fp8:
            matrix_spec = plgpu.BlockSpec((columns, depth), lambda i: (column, i), transforms=transforms)
        else:
            matrix_spec = plgpu.BlockSpec((depth, columns), lambda i: (i, column), transforms=transforms)

        def multiply(acc_ref: Ref) -> jax.Array:
            def step(_: object, x: Ref, w: Ref) -> None:
                plgpu.wgmma(acc_ref, w if fp8 else w.transpose((1, 0)), x.transpose((1, 0)))
                plgpu.wgmma_wait(0)

            plgpu.emit_pipeline(
                step,
                grid=(in_size // depth,),
                in_specs=[plgpu.BlockSpec((rows, depth), lambda i: (0, i), transforms=transforms), matrix_spec],
                max_concurrent_steps=min(_STAGE_BYTES // (itemsize * depth * (rows + columns)), 8),
            )(tiles_ref.at[tile], matrices_ref.at[groups_ref[tile]])
            return acc_ref[...]

        @pl.when(tile < used_ref[0])
        def _() -> None:
            product = pl.run_scoped(multiply, plgpu.ACC((columns, rows), jnp.float32))
            target = out_ref.at[tile, :, pl.ds(column * columns, columns)].transpose((1, 0))
            store_untiled(target, plgpu.layout_cast(product.astype(target.dtype), plgpu.Layout.WGMMA_TRANSPOSED))

    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        out = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct((num_tiles, rows, out_size), jnp.bfloat16 if fp8 else tiles.dtype),
            grid=(num_tiles * (out_size // columns),),
            grid_names=("block",),
            kernel_name="transom_grouped_matmul",
        )(jnp.pad(tiles, ((0, 0), (0, rows - true_rows), (0, 0))), matrices, groups, used[None])
    return out[:, :true_rows].astype(jnp.float32)
