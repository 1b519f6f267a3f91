"""Decides what each step computes. It owns the block table and never waits for the GPU."""

import collections
import functools
import heapq
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.engine.limits import Limits
from transom.engine.request import Batch, Chunk, Request, Sample
from transom.kvcache import BlockTable
from transom.kvcache.layout import KVLayout
from transom.pallas_kernels.dispatch import host_device

_RELEASE, _COMMIT, _RESERVE = range(3)


@functools.partial(jax.jit, donate_argnums=0)
def _advance(table: BlockTable, changes: jax.Array) -> tuple[BlockTable, jax.Array, jax.Array, jax.Array]:
    """Everything that the table undergoes between two launches, in one call."""
    # A release visits every entry of the table, so it is skipped when nothing has ended.
    table = lax.cond(changes[_RELEASE].any(), lambda t: t.release(changes[_RELEASE] > 0), lambda t: t, table)
    table, reservation = table.commit(changes[_COMMIT]).reserve(changes[_RESERVE])
    kv_lens = jnp.stack([table.kv_lens(group) for group in range(len(table.windows))])
    return table, reservation.fits, kv_lens, table.num_free_pages


class Scheduler:
    """First come, first served. A step feeds either prompt chunks or one token per sequence, prompts first.

    At most one launched batch may be unread when `schedule` is called.
    """

    def __init__(self, layout: KVLayout, limits: Limits) -> None:
        self._layout = layout
        self._limits = limits
        self.peak_pages = 0
        self.preemptions = 0
        self.reset()

    def reset(self) -> None:
        """Forgets every request."""
        limits, host = self._limits, host_device()
        with jax.default_device(host):
            table = BlockTable.create(
                num_pages=limits.num_pages,
                page_size=self._layout.page_size,
                num_slots=limits.max_num_seqs,
                max_len=limits.max_model_len,
                windows=self._layout.windows,
                max_uncommitted=limits.max_uncommitted,
            )
        self._table: BlockTable = jax.device_put(table, host)
        self._changes = np.zeros((3, limits.max_num_seqs), np.int32)  # Not yet applied to the table.
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: list[Request] = []  # Oldest first.
        self._free_slots = list(range(limits.max_num_seqs))
        self._unread = 0
        self._starved = False
        self.pages_in_use = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._unread)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def schedule(self) -> Batch | None:
        """The next step's work, with its pages reserved. None if there is none before the next `record`."""
        if self._starved and self._unread:
            return None  # Reading that step may free the missing pages.
        self._admit()
        chunks = self._choose()
        if not chunks:
            return None
        for request, start, stop in chunks:
            self._changes[_RESERVE, request.slot] = stop - start
        fits, kv_lens = self._apply_changes()
        self._starved = not fits.all()
        if self._starved and not self._unread:
            self._preempt(self._running[-1])
        chunks = [chunk for chunk in chunks if chunk.request.slot >= 0 and fits[chunk.request.slot]]
        if not chunks:
            return None
        for request, _, stop in chunks:
            request.launched = stop
        self._unread += 1
        slots = [chunk.request.slot for chunk in chunks]
        page_tables = [np.asarray(self._table.page_table(group))[slots] for group in range(len(kv_lens))]
        return Batch(chunks, page_tables, kv_lens[:, slots])

    def record(self, batch: Batch, samples: Sequence[Sample]) -> list[Request]:
        """Takes in the result of a step, and returns the requests that it finished."""
        self._unread -= 1
        finished: list[Request] = []
        for (request, start, stop), sample in zip(batch.chunks, samples, strict=True):
            if request.finish_reason is not None:  # It stopped in the step before, after this one was launched.
                continue
            request.committed = stop
            self._changes[_COMMIT, request.slot] += stop - start
            if stop == len(request.tokens):
                request.append(sample)
            if request.finish_reason is not None:
                self._vacate(request)
                finished.append(request)
        if not self.busy:
            self._apply_changes()
        return finished

    def _admit(self) -> None:
        """Starts waiting requests while every running one could still reach its next token."""
        if not (self._waiting and self._free_slots):
            return
        spare = self._limits.num_pages - sum(map(self._peak_pages, self._running))
        while self._waiting and self._free_slots and (spare := spare - self._peak_pages(self._waiting[0])) >= 0:
            request = self._waiting.popleft()
            request.slot = heapq.heappop(self._free_slots)
            self._running.append(request)

    def _peak_pages(self, request: Request) -> int:
        length = len(request.tokens) + 1
        return self._layout.sequence_pages(length, min(length - request.committed, self._limits.max_uncommitted))

    def _choose(self) -> list[Chunk]:
        budget = self._limits.max_num_batched_tokens
        chunks = []
        for request in self._running:
            unfed = len(request.tokens) - request.launched
            if unfed > 1 and budget > 0:
                size = min(unfed, budget)
                budget -= size
                chunks.append(Chunk(request, request.launched, request.launched + size))
        # A request's last token is sampled and never fed.
        decoding = (request for request in self._running if request.launched + 1 < request.max_len)
        return chunks or [Chunk(request, request.launched, request.launched + 1) for request in decoding][:budget]

    def _apply_changes(self) -> tuple[np.ndarray, np.ndarray]:
        changes, self._changes = self._changes, np.zeros_like(self._changes)
        self._table, fits, kv_lens, num_free = _advance(self._table, changes)
        self.pages_in_use = self._limits.num_pages - int(num_free)
        self.peak_pages = max(self.peak_pages, self.pages_in_use)
        return np.asarray(fits), np.asarray(kv_lens)

    def _preempt(self, request: Request) -> None:
        """Its tokens are kept, and their keys and values are computed again when it is readmitted."""
        self._vacate(request)
        request.launched = request.committed = 0
        self._waiting.appendleft(request)
        self.preemptions += 1

    def _vacate(self, request: Request) -> None:
        # An unread step may still write to these pages. Steps run in order, so their next owner writes later.
        self._changes[_RELEASE, request.slot] = 1
        heapq.heappush(self._free_slots, request.slot)
        self._running.remove(request)
        request.slot = -1
