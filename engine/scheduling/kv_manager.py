"""The scheduler's account of the KV cache: the block table, which lives on the CPU device, and the prefix cache."""

import functools
from collections import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transom.engine.api.config import Limits
from transom.engine.scheduling.batch import Chunk
from transom.engine.scheduling.sequence import Sequence
from transom.kvcache import BlockTable, Reservation
from transom.kvcache.layout import KVLayout
from transom.kvcache.prefix_cache import PrefixCache
from transom.kvcache.snapshots import Snapshots

# The rows of the array of pending changes, which has a column for each slot.
_RELEASE, _COMMIT, _REWIND, _ATTACH, _RESERVE = range(5)
_TEMPLATE_TAIL = 8  # A conversation's next turn may write this many of a prompt's last tokens differently.


class Hit(NamedTuple):
    """A cached prefix of a sequence."""

    length: int
    rows: list[list[int]]  # Each group's pages.
    paged: int  # The tokens whose pages are cached, which is more than `length` if recurrent states are missing.


def _advance(
    table: BlockTable, changes: jax.Array, retains: jax.Array, rows: list[jax.Array]
) -> tuple[BlockTable, Reservation, jax.Array]:
    """Applies all changes between two launches in one call, and returns the table, the reservation and the lengths.

    `retains` is the change in each page's reference count that the prefix cache asks for: 1, 0 or -1.
    """
    pages = jnp.arange(table.num_pages, dtype=jnp.int32)
    table = table.retain(jnp.where(retains > 0, pages, -1)).drop(jnp.where(retains < 0, pages, -1))
    table = table.release(changes[_RELEASE] > 0).commit(changes[_COMMIT]).rewind(changes[_REWIND])
    table, reservation = table.attach(changes[_ATTACH], rows).reserve(changes[_RESERVE])
    return table, reservation, jnp.stack([table.kv_lens(group) for group in range(len(table.windows))])


@functools.lru_cache(maxsize=2)
def _table_programs(**sizes: Any) -> tuple[jax.stages.Wrapped, jax.stages.Wrapped]:
    """Returns `BlockTable.create` and `_advance` for one size of table. A shared `jax.jit` would keep every size."""
    return jax.jit(lambda: BlockTable.create(**sizes)), jax.jit(functools.partial(_advance), donate_argnums=0)


class KVManager:
    """Allocates pages to slots. Changes are collected, and reach the block table at the next `reserve` or `flush`.

    A page is free, in use by a slot, or idle. An idle page is held by the prefix cache alone, until it is evicted.
    """

    def __init__(self, layout: KVLayout, limits: Limits, host: Any) -> None:
        self._layout = layout
        self._host = host
        self._limits = limits
        self._create, self._advance = _table_programs(
            num_pages=limits.num_pages,
            **layout.table_options,
            num_slots=limits.max_num_seqs,
            max_len=limits.max_model_len,
            max_uncommitted=limits.max_uncommitted,
        )
        self.reset()

    def reset(self) -> None:
        """Frees every page, and forgets every cached prefix."""
        layout = self._layout
        limits = self._limits
        with jax.default_device(self._host):
            self.table: BlockTable = jax.device_put(self._create(), self._host)
        self.prefixes = PrefixCache(limits.num_pages, layout.page_size, layout.groups)
        self.snapshots = Snapshots(range(limits.max_num_seqs, limits.num_states))
        self.pages_in_use = 0
        self._in_use = np.zeros(limits.num_pages, bool)
        self._retained = np.zeros(limits.num_pages, bool)  # The cached pages, as the table knows them.
        self._changes = np.zeros((5, limits.max_num_seqs), np.int32)
        # The prefixes that wait to be attached. The table reads nothing else of these, so old ones may stay.
        self._attached = [np.zeros(self.table.page_table(group).shape, np.int32) for group in range(len(layout.groups))]
        self._none_attached = jax.device_put(self._attached, self._host)

    def commit(self, slot: int, num_tokens: int) -> None:
        """Marks tokens as read and kept, which lets pages leave a sliding window."""
        self._changes[_COMMIT, slot] += num_tokens

    def rewind(self, slot: int, num_tokens: int) -> None:
        """Gives back the last places of a slot, such as those of rejected drafts."""
        self._changes[_REWIND, slot] += num_tokens

    def release(self, slot: int) -> None:
        self._changes[_RELEASE, slot] = 1

    def match(self, sequence: Sequence) -> Hit:
        """Returns the longest prefix of a sequence that has its pages cached, and any recurrent states saved."""
        size = self._layout.page_size

        def pages_for(length: int) -> tuple[int, list[list[int]]]:
            return self.prefixes.match(sequence.page_keys(length, size), length)

        paged, rows = pages_for(sequence.max_cached)
        if not self._layout.states:
            return Hit(paged, rows, paged)
        # Only a snapshot tells at which length within a further page that page was shared.
        for length in self.snapshots.lengths(min(paged + size - 1, sequence.max_cached)):
            if sequence.prefix(length, size) in self.snapshots and (found := pages_for(length))[0] == length:
                return Hit(*found, paged)
        return Hit(*pages_for(0), paged)

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        """Starts a sequence's empty slot from a cached prefix."""
        if hit.length:
            self._changes[_ATTACH, sequence.slot] = hit.length
            for table, row in zip(self._attached, hit.rows, strict=True):
                table[sequence.slot, : len(row)] = row
                self._in_use[row] = True
        if self._layout.states and sequence.salt is not None:
            sequence.snapshot_at = self._snapshot_lengths(sequence, hit)
            if hit.length:
                self.snapshots.restore(sequence.slot, sequence.prefix(hit.length, self._layout.page_size))

    def save_state(self, sequence: Sequence, length: int) -> None:
        """Takes a snapshot of a sequence whose recurrent states will be those after `length` tokens."""
        if not sequence.stale:
            self.snapshots.save(sequence.slot, sequence.prefix(length, self._layout.page_size))

    def _snapshot_lengths(self, sequence: Sequence, hit: Hit) -> list[int]:
        """Returns where others may continue from a prompt: near its end, and where it parted from an earlier one."""
        if sequence.targets is not None:
            return []
        size = self._layout.page_size
        near_end = (sequence.prompt_len - 1 - _TEMPLATE_TAIL) // size * size
        lengths = {hit.paged, sequence.branch or near_end}
        return sorted(length for length in lengths if hit.length < length < sequence.prompt_len)

    def count_idle(self, rows: list[list[int]]) -> int:
        """Returns how many of a cached prefix's pages no slot is using."""
        return sum(len(row) - int(self._in_use[row].sum()) for row in rows)

    def shared(self, slots: abc.Sequence[int]) -> tuple[np.ndarray, int]:
        """Returns how many of each slot's first tokens need no page of its own, and how many pages slots share."""
        self.flush()
        is_shared = np.asarray(self.table.owners) - self._retained > 1
        if not is_shared.any():
            return np.zeros(len(slots), int), 0
        tables, kv_lens = self.rows(slots)
        widest = max(range(len(tables)), key=lambda group: tables[group].shape[1])
        pages = np.count_nonzero(is_shared[tables[widest]] & (tables[widest] >= 0), axis=1)
        departed = np.asarray(self.table.lengths)[slots] - kv_lens[widest]
        return departed + pages * self._layout.page_size, int(np.count_nonzero(is_shared))

    def count_new(self, chunks: abc.Sequence[Chunk]) -> int:
        """Returns how many new pages `chunks` need."""
        size = self._layout.page_size
        return len(self._layout.groups) * sum((stop - 1) // size - (start - 1) // size for _, start, stop in chunks)

    def reserve(self, chunks: abc.Sequence[Chunk]) -> tuple[list[Chunk], np.ndarray]:
        """Reserves pages for `chunks`, and evicts idle ones as need be.

        Returns the chunks that fit, and the `[2, copies]` sources and targets of copy-on-write.
        """
        self._evict_for(self.count_new(chunks))
        unfit = list(chunks)
        copies = []
        while True:
            for sequence, start, stop in unfit:
                self._changes[_RESERVE, sequence.slot] = stop - start
            fits, sources, targets = map(np.asarray, self.flush())
            copies.append(np.stack([sources, targets])[:, targets >= 0])
            unfit = [chunk for chunk in unfit if not fits[chunk.sequence.slot]]
            # Rarely, that call made pages idle, or a shared last page needs room for its copy.
            if not unfit or not self._evict_for(self.count_new(unfit) + len(unfit) * len(self._layout.groups)):
                return [chunk for chunk in chunks if fits[chunk.sequence.slot]], np.concatenate(copies, axis=1)

    def rows(self, slots: abc.Sequence[int]) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns the used columns of each group's page table and the `[groups, slots]` lengths, as last flushed."""
        kv_lens = self._kv_lens[:, slots]
        widths = -(-kv_lens.max(axis=1) // self._layout.page_size)
        return [np.asarray(self.table.page_table(group))[slots, :width] for group, width in enumerate(widths)], kv_lens

    def forget_prefixes(self) -> None:
        """Empties the prefix cache."""
        self.prefixes.evict(len(self._in_use), self.prefixes.cached)
        self.snapshots.clear()

    def flush(self) -> Reservation:
        """Applies the collected changes to the block table."""
        changes = self._changes
        self._changes = np.zeros_like(changes)
        retains = self.prefixes.cached.astype(np.int8) - self._retained
        self._retained = self.prefixes.cached.copy()
        rows = jax.device_put(self._attached, self._host) if changes[_ATTACH].any() else self._none_attached
        self.table, reservation, kv_lens = self._advance(self.table, changes, retains, rows)
        self._kv_lens = np.asarray(kv_lens)
        self._in_use = np.asarray(self.table.owners) > self._retained
        self.pages_in_use = int(np.count_nonzero(self._in_use))
        self.prefixes.touch(self._in_use)
        return reservation

    def _evict_for(self, num_pages: int) -> int:
        """Evicts idle pages until `num_pages` are free or none is idle. Returns how many it evicted."""
        free = len(self._in_use) - int(np.count_nonzero(self._in_use | self.prefixes.cached))
        return self.prefixes.evict(num_pages - free, ~self._in_use)
