"""The grouped matmul in Mosaic. A thread block streams some columns of one matrix past one tile.

It computes the transposed product: wgmma needs 64 rows, which a matrix has, and only 8 columns, as in a small tile.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.jax_versions import store_untiled
from transom.pallas_kernels.tiles import WGMMA_ROWS

_DEPTH = 64  # Of a step along the shared axis: 128 bytes, the widest swizzle.
_STAGE_BYTES = 96 * 1024  # In flight for each block, so that two blocks share a multiprocessor.


@jax.jit
def mosaic_grouped_matmul(tiles: jax.Array, matrices: jax.Array, groups: jax.Array, used: jax.Array) -> jax.Array:
    """Both sizes of a matrix are multiples of 64, and the dtype has 16 bits. Tiles from `used` on are not written."""
    (count, true_rows, inner), outer = tiles.shape, matrices.shape[2]
    rows = -(-true_rows // 8) * 8
    # Narrow blocks spread a few tiles over the whole GPU. Wide ones read a large tile less often.
    columns = math.gcd(outer, 2 * WGMMA_ROWS) if rows >= 32 else WGMMA_ROWS
    transforms = plgpu.TilingTransform((8, _DEPTH)), plgpu.SwizzleTransform(128)

    def kernel(tiles_ref: Any, matrices_ref: Any, groups_ref: Any, used_ref: Any, out_ref: Any) -> None:
        tile, column = divmod(jax.lax.axis_index("block"), outer // columns)

        def multiply(acc_ref: Any) -> jax.Array:
            def one(_: Any, x: Any, w: Any) -> None:
                plgpu.wgmma(acc_ref, w.transpose((1, 0)), x.transpose((1, 0)))
                plgpu.wgmma_wait(0)

            plgpu.emit_pipeline(
                one,
                grid=(inner // _DEPTH,),
                in_specs=[
                    plgpu.BlockSpec((rows, _DEPTH), lambda step: (0, step), transforms=transforms),
                    plgpu.BlockSpec((_DEPTH, columns), lambda step: (step, column), transforms=transforms),
                ],
                max_concurrent_steps=min(_STAGE_BYTES // (2 * _DEPTH * (rows + columns)), 8),
            )(tiles_ref.at[tile], matrices_ref.at[groups_ref[tile]])
            return acc_ref[...]

        @pl.when(tile < used_ref[0])
        def _() -> None:
            product = pl.run_scoped(multiply, plgpu.ACC((columns, rows), jnp.float32))
            store_untiled(out_ref.at[tile, pl.ds(column * columns, columns)], product)

    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        out = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct((count, outer, rows), jnp.float32),
            grid=(count * (outer // columns),),
            grid_names=("block",),
            kernel_name="transom_grouped_matmul",
        )(jnp.pad(tiles, ((0, 0), (0, rows - true_rows), (0, 0))), matrices, groups, used[None])
    return out[:, :, :true_rows].swapaxes(1, 2)
