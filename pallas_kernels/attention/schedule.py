"""The split-KV schedule, which balances attention over a GPU's SMs.

A block of queries with many keys is split into several work items, and the longest items start first. XLA computes the
schedule once for all the layers of a step that share their lengths.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from transom.pallas_kernels.attention.blocks import Blocks, cut_blocks, max_blocks
from transom.pallas_kernels.attention.problem import Operands, Options
from transom.pallas_kernels.attention.tiles import MosaicTiles, PortableTiles


class WorkItem(NamedTuple):
    """One thread block's work, for each KV head. Fields are `[items]` in a `Schedule`, and scalars in the kernel."""

    block: Blocks  # Its queries, with only this split's keys.
    split: jax.Array  # Its number among its block's splits.
    num_splits: jax.Array  # How many splits its block has.
    slot: jax.Array  # Where it leaves its partial result. A block's splits have consecutive slots.


class Schedule(NamedTuple):
    """The work items of one call, and where each token's partial results are."""

    items: WorkItem  # In launch order. Spare items have no queries.
    rows: jax.Array  # [tokens]: the first slot of each token's block, times the block size, plus its offset there.
    num_splits: jax.Array  # [tokens]: how many splits each token's block has.


def plan_schedule(
    operands: Operands,
    options: Options,
    block_size: int,
    tiles: MosaicTiles | PortableTiles,
    most_splits: int | None = None,
) -> Schedule:
    """Returns the schedule for blocks of up to `block_size` queries, each of which gets at most `most_splits`."""
    num_blocks = max_blocks(operands, block_size)
    blocks = cut_blocks(operands, options, block_size, num_blocks)
    slot = jnp.arange(num_blocks + tiles.splits - 1, dtype=jnp.int32)
    if tiles.splits == 1:
        num_splits = jnp.ones(num_blocks, jnp.int32)
        first_slot = slot
        cost = blocks.stop - blocks.start
        items = WorkItem(blocks, num_splits - 1, num_splits, slot)
    else:
        origins = blocks.start - blocks.start % tiles.size
        tile_counts = -((origins - blocks.stop) // tiles.size)
        num_splits = _count_splits(tile_counts, tiles.splits)
        num_splits = num_splits if most_splits is None else jnp.minimum(num_splits, most_splits)
        first_slot = jnp.cumsum(num_splits) - num_splits
        # From here on there is an entry for each slot. A split gets an even share of its block's tiles.
        owner = _last_at_or_before(first_slot, slot)
        block, origin, num_tiles, total = jax.tree.map(lambda x: x[owner], (blocks, origins, tile_counts, num_splits))
        split = slot - first_slot[owner]

        def first_key(number: jax.Array) -> jax.Array:
            key = origin + num_tiles * jnp.minimum(number, total) // total * tiles.size
            return jnp.clip(key, block.start, block.stop)

        queries = jnp.where(split < total, block.size, 0)
        cost = jnp.where(split < total, -(-num_tiles // total), 0)
        block = block._replace(size=queries, start=first_key(split), stop=first_key(split + 1))
        items = WorkItem(block, split, total, slot)
    if num_blocks > 1:  # A GPU mostly starts thread blocks in order, so the short ones fill the gaps at the end.
        order = jnp.argsort(-cost, stable=True)
        items = jax.tree.map(lambda field: field[order], items)
    token = jnp.arange(len(operands.q), dtype=jnp.int32)
    owner = token if operands.cu_q_lens is None else _last_at_or_before(blocks.token, token)
    return Schedule(items, first_slot[owner] * block_size + token - blocks.token[owner], num_splits[owner])


def _count_splits(tile_counts: jax.Array, splits: int) -> jax.Array:
    """Returns how many splits each block gets. There are fewer than `len(tile_counts) + splits` in all.

    A fair share is `1 / splits` of the work. Rounding down keeps a batch of equal lengths to one wave of thread
    blocks, unless that would leave a split with more than one and a half shares.
    """
    total = jnp.maximum(tile_counts.sum(dtype=jnp.int32), 1)
    counts = jnp.maximum(tile_counts * splits // total, -(-2 * tile_counts * splits // (3 * total)))
    return jnp.maximum(jnp.minimum(counts, tile_counts), 1)


def _last_at_or_before(ascending: jax.Array, values: jax.Array) -> jax.Array:
    """Returns, for each value, the index of the last entry of `ascending` that does not exceed it."""
    return jnp.searchsorted(ascending[1:], values, side="right", method="compare_all")
