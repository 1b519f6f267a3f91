"""Adaptive speculation: decides whether drafting pays, from how long calls take and how many drafts are accepted."""

import bisect
import collections
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from transom.engine.api.config import SpeculationLimits, StepKind
from transom.engine.scheduling.batch import Batch
from transom.engine.scheduling.sequence import Sample

_FIRST_ROUNDS = 16  # Before these, a short answer would compile decode steps only to time them.
_TIMINGS = 3  # A call's cost is the median of up to this many timings.
_DECAY = 7 / 8  # The weight that the mean gain keeps for each round of one sequence.
_TRIAL_SHARE = 0.02  # The share of all time that may go to trying the kind of call that seems slower.
_DECODE_TRIAL_PRICE = 8  # A decode step's cost changes slowly, so it is tried this many times less often.


class SpeculationPolicy:
    """Chooses between rounds of speculation and decode steps, from the costs and gains of each padded batch size.

    Both draw a token with the same random numbers, so the choice biases nothing. But their shapes differ, and so
    does their rounding, which can tip a near tie. The choice goes by the clock, so with it a seeded or greedy answer
    can differ between runs, above all in 16 bits.
    """

    def __init__(
        self, limits: SpeculationLimits, batch_sizes: Sequence[int], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.limits = limits
        self._batch_sizes = batch_sizes
        self.rounds = self.drafted = self.accepted = 0  # A round counts once for each of its sequences.
        self._clock = clock
        self._began = 0.0  # When the device could begin the oldest unread call.
        self._gains: dict[int, float] = {}  # Tokens that a sequence has lately gained in a round, by padded batch size.
        self._speedups: dict[int, float] = {}  # Of drafting over decoding, when that was last judged for each size.
        self._credit = 0.0  # Seconds that a trial of the slower kind may lose.
        self._first_rounds_left = _FIRST_ROUNDS
        self._seconds: dict[tuple[int, int, bool], collections.deque[float]] = {}

    def wants_drafts(self, num_seqs: int, decode_steps: int) -> bool:
        """Returns whether the next call should speculate, rather than run `decode_steps` decode steps."""
        if not self.limits.back_off:
            return True
        if self._first_rounds_left > 0:
            self._first_rounds_left -= num_seqs * self.limits.per_call
            return True
        drafting = self._timings(num_seqs, self.limits.per_call, drafts=True)
        decoding = self._timings(num_seqs, decode_steps, drafts=False)
        if not decoding:
            return False
        size = self._size_class(num_seqs)
        step = statistics.median_low(decoding) / decode_steps  # Of two timings, the higher may include a stall.
        tokens = self._gains.get(size, 1) * self.limits.per_call
        if drafting:
            self._speedups[size] = tokens * step / statistics.median_low(drafting)
        if size not in self._speedups:
            return self._try_first_at(size, step * tokens)
        saving = step - step / self._speedups[size]  # For each token.
        trial_price = saving * decode_steps * _DECODE_TRIAL_PRICE if saving > 0 else -saving * tokens
        if self._credit < trial_price:
            return saving > 0
        self._credit = 0
        return saving <= 0

    def _try_first_at(self, size: int, plain_seconds: float) -> bool:
        """Returns whether to draft at a size whose rounds have not been timed, by how the nearest size has fared.

        A batch of rollouts passes through every size, so a trial that is expected to lose is charged to the credit.
        It may overdraw that, so that a short tail still gets its trial.

        `plain_seconds` is what the call's tokens would take without drafts.
        """
        nearest = min(self._speedups, key=lambda other: abs(other - size), default=size)
        speedup = self._speedups.get(nearest, 1)
        if speedup < 1:
            if self._credit < 0:
                return False
            self._credit -= plain_seconds / speedup - plain_seconds
        self._speedups[size] = speedup
        return True

    def drafts_pay(self, num_seqs: int) -> bool:
        """Returns whether rounds have been paying for so many sequences. Unlike `wants_drafts`, it starts no trial."""
        return not self.limits.back_off or self._speedups.get(self._size_class(num_seqs), 0) > 1

    def start_clock(self) -> None:
        """Notes that an idle device is about to get a call. Any other call begins when the one before it is read."""
        self._began = self._clock()

    def record_call(
        self, batch: Batch, samples: list[list[Sample]], drafted: Callable[[], np.ndarray], *, atypical: bool
    ) -> None:
        """Learns from a call that has just been read, before the scheduler records it.

        `drafted` reads each row's number of drafts, and `atypical` says that the call was held up by the compiler.
        """
        now = self._clock()
        if not (atypical or batch.starting or batch.redrawn) and not batch.kind.takes_prompts:
            self.record_time(batch, now - self._began)
        self._began = now
        if rows := [row for row in batch.drafting if batch.chunks[row].sequence.finish_reason is None]:
            gained = [len(samples[row]) for row in rows]
            self.record_rounds(len(batch.drafting), batch.steps, gained, drafted()[rows].tolist())

    def record_time(self, batch: Batch, seconds: float) -> None:
        """Records the time of a call in which every sequence decoded, and nothing was compiled."""
        self._timings(len(batch.chunks), batch.steps, drafts=batch.kind is StepKind.VERIFY).append(seconds)
        self._credit += _TRIAL_SHARE * seconds

    def record_rounds(self, num_seqs: int, per_call: int, gained: Sequence[int], drafted: Sequence[int]) -> None:
        """Records some sequences' new tokens and drafts, over the rounds of one call for `num_seqs` sequences."""
        rounds = len(gained) * per_call
        self.rounds += rounds
        self.drafted += sum(drafted)
        self.accepted += sum(gained) - rounds
        size = self._size_class(num_seqs)
        # A batch waits for its slow sequences, so this averages the time for a token, rather than the tokens in a time.
        gain = len(gained) / sum(per_call / tokens for tokens in gained)
        self._gains[size] = gain + (self._gains.get(size, gain) - gain) * _DECAY**rounds

    def _timings(self, num_seqs: int, steps: int, *, drafts: bool) -> collections.deque[float]:
        key = self._size_class(num_seqs), steps, drafts
        return self._seconds.setdefault(key, collections.deque(maxlen=_TIMINGS))

    def _size_class(self, num_seqs: int) -> int:
        """Returns the same number for batches that are padded to the same size."""
        return bisect.bisect_left(self._batch_sizes, num_seqs)
