"""The static description of a layer's KV cache pages, which attention and the KV write share."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels.formats import LARGEST, Pages, ScaledPages
from transom.pallas_kernels.mosaic.hardware import MMA_TILE, WGMMA_ROWS
from transom.pallas_kernels.target import Target

HEAD_DIMS = (64, 80, 96, 128, 256)
WIDE_HEAD = 512  # Only the portable kernel has room for it, since its warps can divide a head's columns.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedProblem:
    """The shapes and dtypes that decide which kernel can read or write a layer's pages."""

    dtype: np.dtype  # Of the queries.
    kv_dtype: np.dtype
    head_dim: int
    page_size: int
    kv_heads: int
    group: int  # Query heads per KV head, under GQA.
    scaled: bool = False  # The pages have a scale for each token.
    tokens: int = 1

    @classmethod
    def of_arrays(cls, q: jax.Array, pages: Pages) -> Self:
        tokens, heads, head_dim = q.shape
        _, kv_heads, page_size, _ = pages.shape
        return cls(
            dtype=q.dtype,
            kv_dtype=pages.dtype,
            head_dim=head_dim,
            page_size=page_size,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            scaled=isinstance(pages, ScaledPages),
            tokens=tokens,
        )


def sm90_obstacle(problem: PagedProblem, target: Target) -> str | None:
    """Returns why Hopper's kernels cannot read or write these pages, or None if they can."""
    return target.sm90_obstacle or _shape_obstacle(problem, HEAD_DIMS, WGMMA_ROWS)


def sm80_obstacle(problem: PagedProblem, target: Target) -> str | None:
    """Returns the same for the portable kernel."""
    rows = MMA_TILE if problem.head_dim == WIDE_HEAD else WGMMA_ROWS
    return target.sm80_obstacle or _shape_obstacle(problem, (*HEAD_DIMS, WIDE_HEAD), rows)


def _shape_obstacle(problem: PagedProblem, head_dims: tuple[int, ...], rows: int) -> str | None:
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the Mosaic kernel takes bfloat16 or float16, not {problem.dtype}"
    if problem.kv_dtype not in (problem.dtype, *LARGEST):
        return f"the Mosaic kernel needs pages of FP8, int8 or the queries' {problem.dtype}, not {problem.kv_dtype}"
    if problem.head_dim not in head_dims:
        return f"the Mosaic kernel takes head sizes {head_dims}, not {problem.head_dim}"
    unit = 32 if problem.scaled else 16  # TMA writes to multiples of 128 bytes, which is 32 scales.
    if problem.page_size % unit:
        return f"the Mosaic kernel takes these pages in multiples of {unit} tokens, not {problem.page_size}"
    if problem.group > rows:  # A token's query heads must fit in the rows of one block.
        return f"the Mosaic kernel takes at most {rows} query heads per KV head, not {problem.group}"
    return None
