"""The gated matmul for many tokens. The gate is applied in registers, so the two products never pass through memory."""

import functools
from collections.abc import Callable

import jax
from jax.experimental import pallas as pl

from transom.pallas_kernels.linear.problem import Gate
from transom.pallas_kernels.linear.sm90.tiles import GATED_TILE
from transom.pallas_kernels.mosaic.layouts import Ref
from transom.pallas_kernels.mosaic.persistent_matmul import Item, ItemShape, banded_tile, persistent_matmul


@functools.partial(jax.jit, static_argnames=("gate", "cores"))
def mosaic_gated_matmul(x: jax.Array, weight: jax.Array, *, gate: Gate, cores: int) -> jax.Array:
    """Returns `gate(x @ first) * (x @ second)`, where `weight` has those two matrices side by side."""
    num_tokens, in_size = x.shape
    out_size = weight.shape[1] // 2
    row_tiles, column_tiles = num_tokens // GATED_TILE, out_size // GATED_TILE

    def work(x: Ref, weight: Ref, out: Ref) -> tuple[int, Callable[[jax.Array], Item]]:
        def find(number: jax.Array) -> Item:
            row, column = (nth * GATED_TILE for nth in banded_tile(number, row_tiles, column_tiles))
            tokens = pl.ds(row, GATED_TILE)
            weights = [weight.at[:, pl.ds(first + column, GATED_TILE)] for first in (0, out_size)]
            return Item(x.at[tokens], weights, out.at[tokens, pl.ds(column, GATED_TILE)])

        return row_tiles * column_tiles, find

    return persistent_matmul(
        work,
        (x, weight),
        jax.ShapeDtypeStruct((num_tokens, out_size), x.dtype),
        ItemShape(GATED_TILE, GATED_TILE, in_size, transposed=False, gate=gate),
        blocks=min(cores, row_tiles * column_tiles),
        name="transom_gated_matmul",
    )
