"""The scheduler: continuous batching, chunked prefill, prefix caching and preemption.

It decides from integers alone what each call computes. It sees no text, and never waits for the device.
"""

import heapq
import itertools
from collections import abc
from typing import Any, NamedTuple

from transom.engine.api.config import Limits, StepKind
from transom.engine.api.outputs import FinishReason
from transom.engine.scheduling import drafting
from transom.engine.scheduling.admission import Admission
from transom.engine.scheduling.answer_lengths import AnswerLengths
from transom.engine.scheduling.batch import Batch, Chunk
from transom.engine.scheduling.kv_manager import KVManager
from transom.engine.scheduling.sequence import Sample, Sequence
from transom.engine.scheduling.speculation_policy import SpeculationPolicy
from transom.engine.scheduling.stream_policy import StreamPolicy
from transom.engine.scheduling.trimming import trimmed
from transom.engine.scheduling.waiting_queue import WaitingQueue
from transom.kvcache.layout import KVLayout

# With this many sequences and no slot for those that wait, a call for each step would make the host the bottleneck.
# That costs more than slots which stay empty until a call of several steps is read.
_CROWD = 256
# Behind a sequence that waits for pages, this many are searched for short ones, until one of those is refused too.
_PASSING_DEPTH = 512
_PASSING_SHARE = 1 / 8  # Of the KV cache's tokens, for the sequences that have passed it.


class _Call(NamedTuple):
    """What the next call would compute, before it has its pages."""

    chunks: list[Chunk]
    steps: int = 1
    speculates: StepKind | None = None  # Its kind, if it does.
    scratch: int = 0  # The last places of each chunk, which hold a tree's other branches during this call only.


class Scheduler:
    """Serves sequences by priority and then in the order of their arrival, under a budget of tokens for each step.

    At most one launched batch may be unread when `schedule` is called.
    """

    def __init__(self, layout: KVLayout, limits: Limits, host: Any) -> None:
        self.kv_manager = KVManager(layout, limits, host)  # `host` is the CPU device, which holds the block table.
        self._layout = layout
        self._limits = limits
        self.peak_pages = 0
        self.preemptions = 0
        self.recomputed_tokens = 0
        self._answer_lengths = AnswerLengths()
        self._arrivals = itertools.count()
        self.speculation = SpeculationPolicy(limits.speculation, limits.batch_sizes) if limits.speculation else None
        self.streams = StreamPolicy()
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and every cached prefix."""
        self.kv_manager.reset()
        self._admission = Admission(self._layout, self._limits, self.kv_manager, self._answer_lengths)
        self._waiting = WaitingQueue()
        self._restarted: set[Sequence] = set()  # Their chunks in the unread batch follow a sample that was void.
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = list(range(self._limits.max_num_seqs))
        self._refused_in: int | None = None  # The epoch of admission in which the queue, as it is, could not move.
        self._unread = 0  # Batches that were scheduled and not yet recorded.
        self._starved = False  # The last batch did not get all the pages that it wanted.

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._unread)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def sequences(self) -> list[Sequence]:
        """Returns every sequence that is running or waiting."""
        return [*self._running, *self._waiting]

    def add(self, sequence: Sequence, *, continuing: Sequence | None = None) -> None:
        """Queues a sequence. One that is `continuing` another goes to the front, while their pages are still cached."""
        sequence.rank = continuing.rank if continuing else (sequence.priority, next(self._arrivals))
        if not continuing:
            sequence.joined_as_stream = sequence.streams and bool(self._running)
        self._waiting.add(sequence, in_front=continuing is not None)
        self._refused_in = None

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """Ends a sequence for a reason that the scheduler cannot see, and frees its slot or its place in the queue.

        The reason replaces any that `record` gave, since a stop string may lie before the last of a call's tokens.
        """
        sequence.finish_reason = reason
        if sequence.slot >= 0:
            self._vacate(sequence)
        else:
            self._waiting.discard(sequence)
            self._refused_in = None

    def retire_pages(self) -> None:
        """Keeps all that has been computed so far from sequences that start later, because the weights have changed."""
        self.kv_manager.forget_prefixes()
        for sequence in self._running:
            sequence.stale = True

    def preempt_all(self) -> None:
        """Sends every running sequence back to the queue, and forgets every cached prefix. No batch may be unread."""
        while self._running:
            self._preempt_last()
        self._starved = False
        self.kv_manager.reset()

    def schedule(self) -> Batch | None:
        """Returns the next call's work, with its pages reserved, or None if there is none before the next `record`."""
        if self._starved and self._unread:
            return None  # Reading that call may free the missing pages.
        chunks = self._next_chunks()
        self._starved = False
        if not chunks:
            return None
        one_step = any(chunk.sequence.needs_redraw for chunk in chunks)
        call = _Call(chunks) if one_step else self._multi_step(chunks)
        policy = self.speculation
        if policy and not one_step:
            call = self._speculate(policy, chunks, call.steps) or call
        batch = self._reserve(call)
        if batch is None:
            return None
        if policy and not self._unread:
            policy.start_clock()
        self._unread += 1
        return batch

    def record(self, batch: Batch, samples: abc.Sequence[abc.Sequence[Sample]]) -> list[Sequence]:
        """Records the samples of a call, and returns the sequences that it advanced."""
        self._unread -= 1
        self._admission.advance(sum(map(len, samples)) / len(samples) if batch.kind is StepKind.VERIFY else batch.steps)
        advanced = []
        redrawn, drafted = set(batch.redrawn), set(batch.drafting)
        restarted, self._restarted = self._restarted, set()
        for row, (chunk, sampled) in enumerate(zip(batch.chunks, samples, strict=True)):
            sequence = chunk.sequence
            if sequence.finish_reason is not None or sequence in restarted:  # Since this call was launched.
                continue
            start = sequence.committed
            rejected = chunk.size - len(sampled) if row in drafted else 0
            goes_on = sequence.record(start + chunk.size - rejected, sampled, redrawn=row in redrawn)
            self.kv_manager.commit(sequence.slot, sequence.committed - start)
            if start < sequence.computed:
                self.recomputed_tokens += min(sequence.committed, sequence.computed) - start
            if rejected:
                sequence.launched -= rejected
                self.kv_manager.rewind(sequence.slot, rejected)
            if self._limits.num_snapshots and sequence.finish_reason:
                self._keep_last_state(sequence)
            if sequence.finish_reason != "error":
                self._publish(batch, row, start)
            if sequence.finish_reason is not None:
                self._vacate(sequence)
            elif not goes_on:
                self._restart(sequence)
            advanced.append(sequence)
        return advanced

    def _next_chunks(self) -> list[Chunk]:
        """Spends the token budget on running sequences, oldest first, and what is left of it on waiting ones."""
        chunks = []
        budget = self._limits.max_num_batched_tokens
        for sequence in self._running:
            # A sequence's last token is sampled and never fed.
            if budget and sequence.launched + 1 < sequence.max_len:
                chunks.append(Chunk.next_of(sequence, budget))
                budget -= chunks[-1].size
        is_stuck = self._starved or self._refused_in == self._admission.epoch
        if self._waiting and budget and self._free_slots and not is_stuck:
            chunks += self._admit(budget, self._spare_pages(chunks))
        return trimmed(chunks, self._limits)

    def _reserve(self, call: _Call) -> Batch | None:
        """Returns a batch of the chunks that get their pages, and preempts a sequence if some do not."""
        wanted, steps, kind, scratch = call
        chunks, copies = self.kv_manager.reserve(wanted)
        self.peak_pages = max(self.peak_pages, self.kv_manager.pages_in_use)
        self._starved = len(chunks) < len(wanted)
        if self._starved and not self._unread:
            self._preempt()
            chunks = [chunk for chunk in chunks if chunk.sequence.slot >= 0]
        if not chunks:
            return None
        starting = [sequence for sequence, _, _ in chunks if not sequence.started]
        drafts = [row for row, chunk in enumerate(chunks) if drafting.can_draft(chunk)] if kind else []
        tables, kv_lens = self.kv_manager.rows([chunk.sequence.slot for chunk in chunks])
        if scratch:
            chunks = [Chunk(sequence, start, stop - scratch) for sequence, start, stop in chunks]
            for chunk in chunks:  # Calls run in order, so the next one may have these places already.
                self.kv_manager.rewind(chunk.sequence.slot, scratch)
        state_copies = self.kv_manager.snapshots.take_copies()
        for sequence, _, stop in chunks:
            sequence.launched = stop
            sequence.started = True
            if stop in sequence.snapshot_at:
                self.kv_manager.save_state(sequence, stop)
        if kind is None:
            kind = StepKind.DECODE if all(chunk.decodes for chunk in chunks) else StepKind.PREFILL
        redrawn = [row for row, chunk in enumerate(chunks) if self._is_redrawn(chunk)] if steps == 1 else []
        return Batch(kind, chunks, steps, tables, kv_lens - scratch, copies, state_copies, starting, redrawn, drafts)

    def _is_redrawn(self, chunk: Chunk) -> bool:
        """Returns whether a chunk of a single step gets a sample, and needs more for it than the step's sampler."""
        sequence, _, stop = chunk
        needs_more = sequence.needs_redraw or (self._limits.redraws_filters and not sequence.temperature_only)
        return needs_more and stop >= len(sequence.tokens) and sequence.targets is None

    def _spare_pages(self, chunks: list[Chunk]) -> int:
        """Returns how many pages would be free or evictable once `chunks` have theirs."""
        return self._limits.num_pages - self.kv_manager.pages_in_use - self.kv_manager.count_new(chunks)

    def _admit(self, budget: int, spare: int) -> list[Chunk]:
        """Starts waiting sequences, after their cached prefixes, while tokens, slots and pages last."""
        size = self._layout.page_size
        chunks: list[Chunk] = []
        # A sequence whose prompt another is computing lets later ones pass, and then finds it cached.
        deferred = 0
        promised = {key for sequence in self._running for key in sequence.promised_keys(size)}
        is_blocked = False
        queue = iter(self._waiting)
        while budget and deferred < len(self._free_slots) and (sequence := next(queue, None)):
            if not promised.isdisjoint(sequence.page_keys(sequence.max_cached, size)):
                deferred += 1
                continue
            hit = self.kv_manager.match(sequence)
            length = hit.length
            idle = self.kv_manager.count_idle(hit.rows)
            pages = idle + self._layout.sequence_pages(len(sequence.tokens) + 1 - length, self._limits.max_uncommitted)
            fits = pages <= spare or not self._running  # Start-up has made sure that any sequence fits alone.
            queued = len(self._waiting) - len(chunks)
            if fits and self._admission.admit(sequence, length, idle, queued=queued):
                sequence.start(heapq.heappop(self._free_slots), length)
                self.kv_manager.attach(sequence, hit)
                self._running.append(sequence)
                promised.update(sequence.promised_keys(size))
                chunks.append(Chunk.next_of(sequence, budget))
                budget -= chunks[-1].size
                spare -= pages
            elif is_blocked:
                break
            else:
                is_blocked = True
                queue = self._passing(sequence, itertools.islice(queue, _PASSING_DEPTH))
        if is_blocked and not (chunks or deferred):
            self._refused_in = self._admission.epoch
        for chunk in chunks:
            self._waiting.discard(chunk.sequence)
        return chunks

    def _passing(self, blocked: Sequence, behind: abc.Iterable[Sequence]) -> abc.Iterator[Sequence]:
        """Yields those of `behind` that may start before `blocked`: they are at most half as long, now or at the end.

        None may once all that came before `blocked` have ended. So at worst it waits for those, and then for the
        last that passed it.
        """
        passed = [len(each.tokens) for each in self._running if each.rank > blocked.rank]
        if len(passed) == len(self._running):
            return
        room = _PASSING_SHARE * self._limits.num_pages * self._layout.page_size / len(self._layout.groups) - sum(passed)
        for sequence in behind:
            length = len(sequence.tokens)
            if length <= room and (2 * length <= len(blocked.tokens) or 2 * sequence.final_len <= blocked.final_len):
                room -= length
                yield sequence

    def _multi_step(self, chunks: list[Chunk]) -> _Call:
        """Returns a call of several decode steps if that is worth it, and otherwise of one."""
        steps = self._limits.decode_steps
        crowded = len(chunks) >= _CROWD and not self._free_slots
        if steps == 1 or (self._waiting and not crowded) or not all(chunk.decodes for chunk in chunks):
            return _Call(chunks)
        if not (crowded or self.speculation) and self.streams.wants_single_step(chunks):
            return _Call(chunks)
        longer = [Chunk(sequence, start, min(start + steps, sequence.max_len - 1)) for sequence, start, _ in chunks]
        if 2 * max(chunk.size for chunk in longer) <= steps or self._spare_pages(longer) < 0:
            return _Call(chunks)
        return _Call(longer, steps)

    def _speculate(self, policy: SpeculationPolicy, chunks: list[Chunk], decode_steps: int) -> _Call | None:
        """Returns a call that speculates, if some of `chunks` can, there is room, and drafting pays."""
        rounds, limits = policy.limits, self._limits
        rows = [row for row, chunk in enumerate(chunks) if drafting.can_draft(chunk)]
        if not rows:
            return None
        is_mixed = len(rows) < len(chunks)
        longer = drafting.for_mixed_step(chunks, rounds, limits) if is_mixed else drafting.for_rounds(chunks, rounds)
        if not longer or max(chunk.stop for chunk in longer) > limits.max_model_len or self._spare_pages(longer) < 0:
            return None
        if is_mixed:
            return _Call(longer, 1, StepKind.MIXED) if policy.drafts_pay(len(rows)) else None
        wanted = policy.wants_drafts(len(rows), decode_steps)
        return _Call(longer, rounds.per_call, StepKind.VERIFY, rounds.scratch) if wanted else None

    def _keep_last_state(self, sequence: Sequence) -> None:
        """Saves the recurrent states at the end of an answer, from which a beam or a next turn may continue."""
        if sequence.finish_reason == "error":  # It may have saved states that are not finite.
            self.kv_manager.snapshots.clear()
        elif sequence.salt is not None and sequence.targets is None and sequence.is_at_rest:
            self.kv_manager.save_state(sequence, sequence.committed)
            sequence.end = sequence.committed

    def _publish(self, batch: Batch, row: int, start: int) -> None:
        """Offers the pages that a chunk has filled, from `start` on, to the prefix cache."""
        sequence, _, stop = batch.chunks[row]
        size = self._layout.page_size
        for number, key in sequence.keys_between(start, sequence.committed, size):
            for group, table in enumerate(batch.page_tables):
                # A sliding window's row has lost the pages between its sink tokens and the window.
                departed = (stop - int(batch.kv_lens[group, row])) // size
                column = number if number < self._layout.groups[group].sink_pages(size) else number - departed
                self.kv_manager.prefixes.publish(group, key, int(table[row, column]), number)

    def _preempt(self) -> None:
        """Frees pages for the sequences that did not get theirs."""
        if len(self._running) == 1:  # It fits alone, unless the prefix cache makes it copy its last page.
            self.kv_manager.forget_prefixes()
        else:
            self._preempt_last()

    def _preempt_last(self) -> None:
        """Preempts the newest running sequence of the lowest priority."""
        self._restart(max(reversed(self._running), key=lambda sequence: sequence.priority))
        self.preemptions += 1

    def _restart(self, sequence: Sequence) -> None:
        """Sends a running sequence to the front of the queue. It will compute what is no longer cached."""
        self._vacate(sequence)
        self.add(sequence, continuing=sequence)
        if self._unread:
            self._restarted.add(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """Frees a running sequence's slot, and releases its pages."""
        # An unread step may still write to these pages. Steps run in order, so their next owner writes later.
        self.kv_manager.release(sequence.slot)
        if sequence.salt is not None and any(group.window for group in self._layout.groups):
            # Pages that left a window long ago are as useful as the rest of their prefix.
            self.kv_manager.prefixes.refresh(sequence.page_keys(sequence.committed, self._layout.page_size))
        heapq.heappush(self._free_slots, sequence.slot)
        self._running.remove(sequence)
        self._admission.remove(sequence)
        sequence.slot = -1
        if not self._running:
            self.kv_manager.flush()
