"""The arguments that an attention backend receives, once `paged_attention` has checked them.

Every backend is `attend(operands, options=, tiles=) -> (out, lse)`. `lse` is `[tokens, heads]` float32,
the natural log of each softmax's denominator: minus infinity for a query that sees nothing. A batch-invariant call
also passes the position offsets, and XLA's takes the target in place of tiles.
"""

import dataclasses
from typing import NamedTuple

import jax

from transom.pallas_kernels.formats import Pages
from transom.pallas_kernels.paged import PagedProblem

# Finite, so that the difference of two is never NaN. A running maximum starts at NO_SCORE, which is far
# enough above MASKED that a row with nothing but masked scores has weights of 0.
MASKED = -1e30
NO_SCORE = -1e29

Result = tuple[jax.Array, jax.Array]  # The attention output and its log-sum-exp.


class Operands(NamedTuple):
    """The arrays of a call. `paged_attention` documents their shapes."""

    q: jax.Array
    k_pages: Pages
    v_pages: Pages
    page_table: jax.Array
    kv_lens: jax.Array
    cu_q_lens: jax.Array | None = None
    skips: jax.Array | None = None  # [words, tokens]: see `ragged.tree_skips`.
    sinks: jax.Array | None = None  # [heads] float32
    alibi_slopes: jax.Array | None = None  # [heads] float32
    kv_scales: jax.Array | None = None  # [2] float32: the per-tensor scales of the keys and of the values.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The static options of a call.

    A causal query sees the keys at a distance in `[min_distance, window)`, among the first `max_keys`. Only the pass
    over the sink tokens sets `min_distance` and `max_keys`.
    """

    scale: float
    soft_cap: float | None = None
    causal: bool = True
    window: int | None = None
    min_distance: int = 0
    max_keys: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(PagedProblem):
    """The static facts of a call that decide its backend and its tiles."""

    ragged: bool = False  # A sequence may have any number of queries.
    tree: bool = False  # There is a tree mask.
    biased: bool = False  # There are attention sinks, ALiBi slopes or per-tensor KV scales.
    seqs: int = 1
    max_keys: int = 1  # The most keys that a query can see.

    @classmethod
    def of(cls, operands: Operands, options: Options) -> "Problem":
        seqs, max_pages = operands.page_table.shape
        return dataclasses.replace(
            cls.of_arrays(operands.q, operands.k_pages),
            ragged=operands.cu_q_lens is not None,
            tree=operands.skips is not None,
            biased=any(each is not None for each in (operands.sinks, operands.alibi_slopes, operands.kv_scales)),
            seqs=seqs,
            max_keys=options.window or options.max_keys or max_pages * operands.k_pages.shape[2],
        )
