"""The static description of a grouped matmul, by which its implementation is chosen."""

import dataclasses

import numpy as np

from transom.pallas_kernels.target import Target

MAX_TILE_ROWS = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedProblem:
    """The static facts of a grouped matmul that decide its implementation."""

    tokens: int  # Rows in all tiles.
    dtype: np.dtype
    matrix_shape: tuple[int, ...]


def sm90_obstacle(problem: GroupedProblem, target: Target) -> str | None:
    return target.sm90_obstacle or sm80_obstacle(problem, target)


def sm80_obstacle(problem: GroupedProblem, target: Target) -> str | None:
    if obstacle := target.sm80_obstacle:
        return obstacle
    if problem.dtype.itemsize > 2:
        return f"the Mosaic kernel takes 16-bit or FP8 weights, not {problem.dtype}"
    if any(size % 64 for size in problem.matrix_shape):
        return f"the Mosaic kernel takes sizes that are multiples of 64, not {list(problem.matrix_shape)}"
    return None if problem.tokens else "there are no tokens"
