"""The batch-invariant matmul for Hopper.

The weight's shape alone decides into how many parts its depth is split. The kernel sums each part in order, and XLA
adds the parts in order. The size of an item of work follows from the batch too, since it changes no bit.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from transom.pallas_kernels.mosaic.hardware import WGMMA_ROWS
from transom.pallas_kernels.mosaic.layouts import Ref
from transom.pallas_kernels.mosaic.persistent_matmul import WIDTHS, Item, ItemShape, banded_tile, persistent_matmul

# A narrow weight has too few columns to occupy the GPU while decoding. These are the most for each number of splits.
_SPLITS = {4: 2048, 2: 7168}
_LEAST_INPUTS = 512  # In a split.
_PRODUCTS_PER_LOAD = 92  # How many an SM multiplies in the time in which it loads one number.


@functools.partial(jax.jit, static_argnames=("transposed", "dtype", "cores"))
def mosaic_invariant_matmul(
    x: jax.Array, weight: jax.Array, *, transposed: bool, dtype: np.dtype, cores: int
) -> jax.Array:
    """Multiplies `[tokens, in]` by `[in, out]`, or by its transpose, into `dtype`. Both sizes are multiples of 64."""
    num_tokens, in_size = x.shape
    out_size = weight.size // in_size
    splits = _count_splits(in_size, out_size)
    rows = -(-num_tokens // 8) * 8 if num_tokens <= WGMMA_ROWS else 2 * WGMMA_ROWS
    row_tiles = -(-num_tokens // rows)
    shape = ItemShape(rows, _columns(rows, row_tiles * splits, out_size, cores), in_size // splits, transposed)
    column_tiles = out_size // shape.columns
    count = splits * row_tiles * column_tiles

    def work(x: Ref, weight: Ref, out: Ref) -> tuple[int, Callable[[jax.Array], Item]]:
        def find(number: jax.Array) -> Item:
            split = lax.div(number, row_tiles * column_tiles)
            row, column = banded_tile(lax.rem(number, row_tiles * column_tiles), row_tiles, column_tiles)
            tokens = pl.ds(row * rows, rows)
            inputs = pl.ds(split * shape.inputs, shape.inputs)
            outputs = pl.ds(column * shape.columns, shape.columns)
            weights = weight.at[outputs, inputs] if transposed else weight.at[inputs, outputs]
            return Item(x.at[tokens, inputs], [weights], out.at[split, tokens, outputs])

        return count, find

    parts = persistent_matmul(
        work,
        (jnp.pad(x, ((0, -num_tokens % rows), (0, 0))), weight),
        jax.ShapeDtypeStruct((splits, row_tiles * rows, out_size), dtype if splits == 1 else jnp.float32),
        shape,
        blocks=min(cores, count),
        name="transom_invariant_matmul",
    )
    return functools.reduce(jnp.add, parts[:, :num_tokens]).astype(dtype)


def _count_splits(in_size: int, out_size: int) -> int:
    for splits, most_columns in _SPLITS.items():
        if out_size <= most_columns and in_size >= splits * _LEAST_INPUTS and in_size % (splits * 64) == 0:
            return splits
    return 1


def _columns(rows: int, items_per_column: int, out_size: int, cores: int) -> int:
    """Returns the width of an item with which the last wave of items ends soonest."""

    def time(columns: int) -> float:
        waves = -(-items_per_column * (out_size // columns) // cores)
        return waves * max(rows + columns, max(rows, WGMMA_ROWS) * columns / _PRODUCTS_PER_LOAD)

    return min((width for width in WIDTHS if out_size % width == 0), key=time)
