"""Paged attention in plain XLA, for any device and any number of queries per sequence.

Queries are cut into blocks, which are sorted by how many keys they see and taken a few lanes at a
time. Both loops have run-time bounds, so the cost follows the tokens present rather than the size
of the pool or the width of the table.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.pallas_kernels.storage import from_stored
from transom.pallas_kernels.tiles import XlaTiles

_MASKED = -1e30


class _Blocks(NamedTuple):
    """Runs of consecutive queries. Every field is `[blocks]`."""

    seq: jax.Array
    token: jax.Array  # Row of `q` that holds the first query.
    position: jax.Array  # Its position in the sequence.
    size: jax.Array  # Queries: 0 for a block that is padding.
    start: jax.Array  # The block's queries see the keys in [start, stop).
    stop: jax.Array


def _cut_blocks(kv_lens: jax.Array, cu_q_lens: jax.Array, size: int, num_blocks: int, window: int | None) -> _Blocks:
    per_seq = -(-jnp.diff(cu_q_lens) // size)
    ends = jnp.cumsum(per_seq)
    block = jnp.arange(num_blocks, dtype=jnp.int32)
    seq = jnp.searchsorted(ends[:-1], block, side="right", method="compare_all")
    token = cu_q_lens[seq] + (block - (ends - per_seq)[seq]) * size
    remaining = cu_q_lens[seq + 1] - token
    count = jnp.clip(remaining, 0, size)
    position = kv_lens[seq] - remaining
    stop = jnp.where(count > 0, jnp.maximum(position + count, 0), 0)
    start = jnp.zeros_like(stop) if window is None else jnp.clip(position - window + 1, 0, stop)
    return _Blocks(seq, token, position, count, start, stop)


@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "tiles"))
def xla_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    tiles: XlaTiles,
) -> jax.Array:
    """`paged_attention` without its checks."""
    tokens, _, head_dim = q.shape
    _, kv_heads, page_size, _ = k_pages.shape
    seqs, max_pages = page_table.shape
    tile_pages = min(max(1, tiles.size // page_size), max_pages)
    tile_size = tile_pages * page_size
    block_size = min(tiles.queries, tokens)
    max_blocks = min(tokens, -(-tokens // block_size) + seqs - 1)
    lanes = min(tiles.lanes, max_blocks)
    max_rounds = -(-max_blocks // lanes)
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    if cu_q_lens is None:
        cu_q_lens = jnp.arange(seqs + 1, dtype=jnp.int32)
    kv_lens = jnp.clip(kv_lens, 0, max_pages * page_size)
    blocks = _cut_blocks(kv_lens, cu_q_lens, block_size, max_rounds * lanes, window)

    def attend(lane: _Blocks, out: jax.Array) -> jax.Array:
        offset = jnp.arange(block_size, dtype=jnp.int32)[None]
        token = jnp.where(offset < lane.size[:, None], lane.token[:, None] + offset, tokens)  # [lanes, block]
        query_position = (lane.position[:, None] + offset)[:, None, :, None, None]
        queries = q.at[token].get(mode="clip").reshape(lanes, block_size, kv_heads, -1, head_dim)
        queries = queries.swapaxes(1, 2)  # [lanes, kv_heads, block, group, head_dim]
        first_page = lane.start // page_size

        def fold_tile(tile: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            acc, row_max, row_sum = carry
            column = first_page + tile * tile_pages
            columns = column[:, None] + jnp.arange(tile_pages, dtype=jnp.int32)[None]
            pages = page_table.at[lane.seq[:, None], columns].get(mode="clip")
            position = column[:, None] * page_size + jnp.arange(tile_size, dtype=jnp.int32)[None]
            live = (position >= lane.start[:, None]) & (position < lane.stop[:, None])  # [lanes, tile]

            def gather(pool: jax.Array) -> jax.Array:
                values = from_stored(pool.at[pages].get(mode="clip")).astype(q.dtype)
                return values.swapaxes(1, 2).reshape(lanes, kv_heads, tile_size, head_dim)

            scores = einsum("lhqgd,lhkd->lhqgk", queries, gather(k_pages)) * scale
            if soft_cap is not None:
                scores = jnp.tanh(scores / soft_cap) * soft_cap
            distance = query_position - position[:, None, None, None]
            visible = live[:, None, None, None] & (distance >= 0)
            if window is not None:
                visible &= distance < window
            scores = jnp.where(visible, scores, _MASKED)
            new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
            weights = jnp.where(visible, jnp.exp(scores - new_max), 0)
            decay = jnp.exp(row_max - new_max)
            # A zero weight does not cancel a NaN, so the values outside the span are cleared too.
            values = jnp.where(live[:, None, :, None], gather(v_pages), 0)
            acc = acc * decay + einsum("lhqgk,lhkd->lhqgd", weights.astype(q.dtype), values)
            return acc, new_max, row_sum * decay + weights.sum(axis=-1, keepdims=True)

        num_tiles = -(-(lane.stop - first_page * page_size).max() // tile_size)
        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        initial = (jnp.zeros(queries.shape, jnp.float32), zeros + _MASKED, zeros)
        acc, _, row_sum = lax.fori_loop(0, num_tiles, fold_tile, initial)
        # A query that saw any key has a sum of at least 1. The others give zeros.
        result = (acc / jnp.maximum(row_sum, 1)).astype(q.dtype).swapaxes(1, 2)
        return out.at[token].set(result.reshape(lanes, block_size, *q.shape[1:]), mode="drop")

    if max_rounds == 1:
        return attend(blocks, jnp.zeros_like(q))
    num_keys = blocks.stop - blocks.start
    order = jnp.argsort(num_keys, descending=True).reshape(max_rounds, lanes)
    rounds = jax.tree.map(lambda field: field[order], blocks)
    return lax.fori_loop(
        0,
        -(-jnp.count_nonzero(num_keys) // lanes),
        lambda i, out: attend(jax.tree.map(lambda field: field[i], rounds), out),
        jnp.zeros_like(q),
    )
