"""The calls on which the portable grouped matmul is checked at its first use."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels import first_use
from transom.pallas_kernels.formats import FP8, to_stored
from transom.pallas_kernels.moe.problem import MAX_TILE_ROWS, GroupedProblem, sm80_obstacle
from transom.pallas_kernels.moe.xla import xla_grouped_matmul
from transom.pallas_kernels.target import Target

_LARGEST_BLOCK = 256  # Of inputs or outputs, in the kernel.


def checked(target: Target, device: Any, problems: Iterable[GroupedProblem]) -> Target:
    """Returns `target`, without the portable kernels if this one would serve one of `problems` and gets it wrong."""
    served = (problem for problem in problems if sm80_obstacle(problem, target) is None)
    layers = (
        dataclasses.replace(each, tokens=1, matrix_shape=tuple(map(_alike, each.matrix_shape))) for each in served
    )
    return first_use.checked(target, device, _samples, layers)


def _alike(size: int) -> int:
    """Returns a small size for which the kernel has the same blocks."""
    return 3 * int(np.gcd(size, _LARGEST_BLOCK))


def _samples(layer: GroupedProblem, _: Target) -> Iterator[tuple[str, Any, Any]]:
    from transom.pallas_kernels.moe.portable import portable_grouped_matmul  # JAX 0.10 cannot import it.

    rng = np.random.default_rng(0)
    in_size = layer.matrix_shape[1 if layer.dtype == FP8 else 0]
    matrices = to_stored(jnp.asarray(rng.normal(size=(3, *layer.matrix_shape)) * in_size**-0.5), layer.dtype)
    groups = jnp.int32([2, 0, 0])
    for rows in (1, 32, MAX_TILE_ROWS):
        tiles = to_stored(jnp.asarray(rng.normal(size=(len(groups), rows, in_size))), layer.dtype)
        found = portable_grouped_matmul(tiles, matrices, groups, jnp.int32(len(groups)))
        yield f"the experts' matmul of {rows} rows", found, xla_grouped_matmul(tiles, matrices, groups)
