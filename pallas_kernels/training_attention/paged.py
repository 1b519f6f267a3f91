"""Runs packed rows through paged attention, so that a batch-invariant training pass uses the sampler's own kernel.

Every sequence must begin a page, and only the width of the rows bounds their number. So they are copied into pages a
limited number at a time, in a loop that mostly has one round.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

PAGE_SIZE = 64
_TOKENS_PER_SEQ = 128  # A round has room for a sequence for every so many tokens.
_LEAST_SEQS = 8


def attend_in_pages(
    attend: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array, width: int
) -> jax.Array:
    """Returns the attention output for tokens on one axis. `attend` takes `paged_attention`'s positional arguments.

    `positions` are -1 for padding, whose result is zero. No sequence is longer than `width`.
    """
    num_tokens = len(q)
    per_round = max(num_tokens // _TOKENS_PER_SEQ, _LEAST_SEQS)
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    # A run of padding counts as a sequence without keys.
    begins = (positions == 0) | ((positions < 0) & (jnp.roll(positions, 1) >= 0)) | (token == 0)
    starts = jnp.flatnonzero(begins, size=num_tokens + per_round, fill_value=num_tokens).astype(jnp.int32)
    page = jnp.arange(num_tokens // PAGE_SIZE + per_round, dtype=jnp.int32)

    def run_round(number: jax.Array, out: jax.Array) -> jax.Array:
        # The first sequence stands for those of the earlier rounds, and has no keys either.
        cu_q_lens = jnp.pad(lax.dynamic_slice_in_dim(starts, number * per_round, per_round + 1), (1, 0))
        has_keys = (positions.at[cu_q_lens[:-1]].get(mode="clip") == 0).at[0].set(False)
        kv_lens = jnp.where(has_keys, jnp.diff(cu_q_lens), 0)
        bounds = jnp.cumulative_sum(-(-kv_lens // PAGE_SIZE), include_initial=True)  # Each sequence's first page.
        owner = jnp.searchsorted(bounds[1:-1], page, side="right", method="compare_all")
        first_tokens = cu_q_lens[owner] + (page - bounds[owner]) * PAGE_SIZE
        rows = first_tokens[:, None] + jnp.arange(PAGE_SIZE, dtype=jnp.int32)[None]
        pages = (x.at[rows].get(mode="clip").swapaxes(1, 2) for x in (k, v))
        page_table = bounds[:-1, None] + jnp.arange(-(-width // PAGE_SIZE), dtype=jnp.int32)[None]
        result = attend(q, *pages, jnp.minimum(page_table, len(page) - 1), kv_lens, cu_q_lens)
        return jnp.where((token >= cu_q_lens[1])[:, None, None], result, out)

    return lax.fori_loop(0, -(-begins.sum(dtype=jnp.int32) // per_round), run_round, jnp.zeros_like(q))
