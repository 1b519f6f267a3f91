"""The entry point of the MoE grouped matmul: multiplies each token by the matrices of the experts that it chose.

A group is the rows of one expert. The matrix of an expert that no token chose is never read.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.pallas_kernels.invariant.matmul import tiled_matmul
from transom.pallas_kernels.moe import check
from transom.pallas_kernels.moe.problem import MAX_TILE_ROWS, GroupedProblem, sm80_obstacle, sm90_obstacle
from transom.pallas_kernels.moe.xla import xla_grouped_matmul, xla_matrix_gradient
from transom.pallas_kernels.target import Implementation, Operation, Target, default_device


class Grouping(NamedTuple):
    """The routing of tokens to experts, sorted into tiles of rows with one expert each. Tiles in use come first."""

    groups: jax.Array  # [tiles]: each tile's expert.
    tokens: jax.Array  # [tiles, rows]: each row's token. Padding has an index past the last token.
    places: jax.Array  # [tokens, choices]: each choice's row, counted over all tiles.
    used: jax.Array  # How many tiles are in use.

    @classmethod
    def of(cls, chosen: jax.Array, num_groups: int, parts: int = 1) -> "Grouping":
        """Sorts the experts that the router has `chosen`, `[tokens, choices]`, into tiles.

        Under expert parallelism, this device has one of `parts` sets of experts, and choices of others get no row.
        """
        num_tokens, choices = chosen.shape
        flat = chosen.reshape(-1).astype(jnp.int32)
        order = jnp.arange(chosen.size, dtype=jnp.int32)
        few = 2 * chosen.size <= num_groups or num_tokens <= 1  # Few choices coincide, so sorting would not pay.
        if not chosen.size or (few and parts == 1):  # Each choice is a tile of one row.
            return cls(flat, order[:, None] // choices, order.reshape(chosen.shape), jnp.int32(chosen.size))
        # A tile has a power of two of rows, above the average for an expert.
        rows = min(1 << (-(-chosen.size // (num_groups * parts))).bit_length(), MAX_TILE_ROWS)
        tiles = min(chosen.size, (chosen.size + num_groups * (rows - 1)) // rows)
        member = flat[:, None] == jnp.arange(num_groups, dtype=jnp.int32)[None]
        seen = jnp.cumsum(member, axis=0, dtype=jnp.int32)  # How often each expert has been chosen so far.
        bounds = jnp.cumulative_sum(-(-seen[-1] // rows), include_initial=True)  # Each expert's first tile.
        places = jnp.where(member.any(axis=1), bounds[flat] * rows + seen[order, flat] - 1, tiles * rows)
        tokens = jnp.full(tiles * rows, num_tokens, jnp.int32).at[places].set(order // choices, mode="drop")
        tile = jnp.minimum(jnp.arange(tiles, dtype=jnp.int32), bounds[-1] - 1)
        groups = (tile[:, None] >= bounds[None, 1:]).sum(axis=1, dtype=jnp.int32)
        return cls(groups, tokens.reshape(tiles, rows), places.reshape(chosen.shape), bounds[-1])

    def gather(self, x: jax.Array) -> jax.Array:
        """Arranges `[tokens, size]` as `[tiles, rows, size]`. Padding repeats the last token.

        Zeros would make each GPU thread wait for a third load, that of a mask.
        """
        return x.at[self.tokens].get(mode="clip")

    def scatter(self, tiles: jax.Array) -> jax.Array:
        """Arranges `[tiles, rows, size]` as `[tokens, choices, size]`, with zeros for choices that have no row."""
        return lax.collapse(tiles, 0, 2).at[self.places].get(mode="fill", fill_value=0)

    def zero_unused(self, tiles: jax.Array) -> jax.Array:
        """Zeroes the tiles that are not in use. A kernel leaves them unwritten, and a NaN would reach the gradients."""
        return jnp.where((jnp.arange(len(tiles)) < self.used)[:, None, None], tiles, 0)


def grouped_matmul(tiles: jax.Array, matrices: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
    """Multiplies `[tiles, rows, in]` by `[groups, in, out]`, into float32. Tiles that are not in use may hold anything.

    In FP8 the matrices are `[groups, out, in]`, as for `fp8_matmul`. Otherwise it has a reverse-mode gradient.
    With operands of up to 16 bits, the result may have been rounded to 16.
    """
    return _multiply(target, tiles, matrices, grouping)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(target: Target, tiles: jax.Array, matrices: jax.Array, grouping: Grouping) -> jax.Array:
    problem = GroupedProblem(tokens=grouping.tokens.size, dtype=tiles.dtype, matrix_shape=matrices.shape[1:])
    target = check.checked(target, default_device(), [problem])  # An engine has done so already, but not a trainer.
    return MOE.implementation(target.choose(MOE, problem).backend)(tiles, matrices, grouping, target)


_Residuals = tuple[jax.Array, jax.Array, Grouping]


def _forward(target: Target, tiles: jax.Array, matrices: jax.Array, grouping: Grouping) -> tuple[jax.Array, _Residuals]:
    return grouping.zero_unused(_multiply(target, tiles, matrices, grouping)), (tiles, matrices, grouping)


def _backward(target: Target, residuals: _Residuals, d_out: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    """Returns the gradients. That of the tiles is itself a grouped matmul, by the transposed matrices."""
    tiles, matrices, grouping = residuals
    target = dataclasses.replace(target, batch_invariant=False)
    d_out = d_out.astype(tiles.dtype)
    d_tiles = grouping.zero_unused(_multiply(target, d_out, matrices.swapaxes(1, 2), grouping))
    d_matrices = xla_matrix_gradient(tiles, d_out, grouping.groups, grouping.used, len(matrices))
    return d_tiles.astype(tiles.dtype), d_matrices.astype(matrices.dtype), None


_multiply.defvjp(_forward, _backward)


def _sm90(tiles: jax.Array, matrices: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
    """Runs one of two kernels. They sum in the same order and round alike, so the choice changes no bit."""
    from transom.pallas_kernels.moe.sm90 import mosaic_grouped_matmul  # JAX 0.10 cannot import these.
    from transom.pallas_kernels.moe.sm90_prefill import mosaic_prefill_matmul

    if tiles.shape[1] == MAX_TILE_ROWS:
        return mosaic_prefill_matmul(tiles, matrices, grouping.groups, grouping.used, cores=target.core_count)
    return mosaic_grouped_matmul(tiles, matrices, grouping.groups, grouping.used)


def _portable(tiles: jax.Array, matrices: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
    from transom.pallas_kernels.moe.portable import portable_grouped_matmul  # JAX 0.10 cannot import it.

    return portable_grouped_matmul(tiles, matrices, grouping.groups, grouping.used)


def _xla(tiles: jax.Array, matrices: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
    return xla_grouped_matmul(tiles, matrices, grouping.groups)


def _invariant(tiles: jax.Array, matrices: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
    """Multiplies in tiles of a fixed height, since that of the grouping's follows from the batch."""
    dot = functools.partial(tiled_matmul, "ti,io->to", platform=target.platform)
    return xla_grouped_matmul(tiles, matrices, grouping.groups, dot)


MOE: Operation[GroupedProblem] = Operation(
    "moe",
    (
        Implementation("mosaic", _sm90, sm90_obstacle, batch_invariant=True),
        Implementation("portable", _portable, sm80_obstacle),
        Implementation("xla", _xla),
        Implementation("invariant", _invariant, batch_invariant=True),
    ),
)
