"""The grouped matmul for Hopper when experts have many tokens, so that arithmetic is the limit and not memory."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.mosaic.layouts import Ref
from transom.pallas_kernels.mosaic.persistent_matmul import WIDTHS, Item, ItemShape, persistent_matmul


@functools.partial(jax.jit, static_argnames="cores")
def mosaic_prefill_matmul(
    tiles: jax.Array, matrices: jax.Array, groups: jax.Array, used: jax.Array, *, cores: int
) -> jax.Array:
    """Multiplies each tile of 128 rows by its group's matrix. The results of tiles from `used` on are not written.

    The matrices are as for `mosaic_grouped_matmul`. The sums are rounded to 16 bits, as a dense layer's are.
    """
    fp8 = matrices.dtype == FP8
    num_tiles, rows, in_size = tiles.shape
    out_size = matrices.shape[1 if fp8 else 2]
    columns = next(width for width in WIDTHS if out_size % width == 0)
    per_tile = out_size // columns

    def work(
        tiles: Ref, matrices: Ref, groups: Ref, used: Ref, out: Ref
    ) -> tuple[jax.Array, Callable[[jax.Array], Item]]:
        def find(number: jax.Array) -> Item:
            tile, outputs = lax.div(number, per_tile), pl.ds(lax.rem(number, per_tile) * columns, columns)
            weights = matrices.at[groups[tile], outputs] if fp8 else matrices.at[groups[tile], :, outputs]
            return Item(tiles.at[tile], [weights], out.at[tile, :, outputs])

        return used[0] * per_tile, find

    out = persistent_matmul(
        work,
        (tiles, matrices, groups, used[None]),
        jax.ShapeDtypeStruct((num_tiles, rows, out_size), jnp.bfloat16 if fp8 else tiles.dtype),
        ItemShape(rows, columns, in_size, transposed=fp8),
        blocks=min(cores, num_tiles * per_tile),
        name="transom_grouped_prefill_matmul",
    )
    return out.astype(jnp.float32)
