"""`Sequence`: one answer in the scheduler, with its tokens, its progress and its prefix-cache keys."""

import dataclasses
import functools
import math
from collections import abc

import numpy as np

from transom.engine.api.config import MAX_HALTING_IDS
from transom.engine.api.constraint import Constraint
from transom.engine.api.outputs import FinishReason
from transom.engine.api.sampling_params import SamplingParams
from transom.engine.api.sampling_settings import SamplingSettings
from transom.kvcache.prefix_cache import page_key

# A token, its log-probability, those of the likeliest tokens if they are wanted, and the version of the weights that
# gave them. Python's collector stops tracking plain tuples of numbers. Named ones would set off a full collection, of
# 0.1 s or more, every 50,000 tokens or so.
Sample = tuple[int, float, dict[int, float] | None, int]


@dataclasses.dataclass(eq=False, kw_only=True)
class Sequence:
    """The tokens of one answer, and how far the engine has got with them. Only the engine's thread uses it."""

    tokens: list[int]  # The prompt, then every sample read so far.
    params: SamplingParams
    max_len: int  # Of prompt and answer together.
    stop_ids: frozenset[int] = frozenset()
    key: abc.Sequence[int] = (0, 0)  # Two uint32. With a token's position, they decide that token's random draw.
    num_top: int | None = None  # How many of the likeliest tokens to report.
    constraint: Constraint | None = None
    priority: int = 0
    streams: bool = False  # Its caller takes its tokens as they come.
    targets: list[int] | None = None  # For scoring: the token after each of `tokens`. They stand in for samples.
    salt: bytes | None = None  # Sequences with equal salts share pages. None shares none.
    partition: int = 0  # Those with equal partitions may draft from each other's answers.
    branch: int = 0  # A length from which others will continue: its page is shared even if part-filled.
    search_len: int = 0  # For a beam, which gains one token: the `max_len` of its whole search.
    full_keys: list[bytes] = dataclasses.field(default_factory=list)  # The keys of its full pages, hashed so far.

    samples: list[Sample] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None  # Why its constraint could not go on.
    num_cached: int | None = None  # Prompt tokens that came from the prefix cache when it first started.
    rank: tuple[int, int] = (0, 0)  # Its priority, and its place in the order in which requests came.
    joined_as_stream: bool = False  # It streams, and came while other sequences were running.
    slot: int = -1  # Its row in the block table and the decode state, or -1 while it has none.
    started: bool = False  # It has been in a step since it got its slot.
    snapshot_at: abc.Sequence[int] = ()  # The lengths of its prefill, rising, at which to save its recurrent states.
    end: int = 0  # The length at which they were saved when it finished. Its page is shared as a branch's is.
    stale: bool = False  # The weights have changed since it got its slot, so it shares no more pages.
    launched: int = 0  # Tokens fed to a step, read or not. After an unread round it is an upper bound.
    committed: int = 0  # Tokens fed to a step that has been read.
    computed: int = 0  # Tokens that were in the KV cache before a preemption, or in a beam's last round.

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.final_len = self.search_len or self.max_len
        # Whether it can be expected to end before `final_len`. One with no limit of its own is usually aborted.
        self.may_stop = bool(self.stop_ids or self.params.stop or self.params.max_tokens is None)
        self.settings = SamplingSettings.of(self.params, self.prompt_len, reports_top=self.num_top is not None)
        self.temperature_only = self.settings.is_temperature_only()

    @functools.cached_property
    def sampling_words(self) -> bytes:
        """Its key as two uint32, and then its settings in float32. Every step that it takes part in needs them."""
        return np.array(self.key, np.uint32).tobytes() + np.array(self.settings, np.float32).tobytes()

    @property
    def is_repeatable(self) -> bool:
        """Whether its caller may expect the same result again: it is scored, seeded, or greedy as beams are."""
        is_greedy = self.params.temperature == 0 or self.params.top_k == 1
        return is_greedy or self.params.seed is not None or self.targets is not None

    @property
    def needs_redraw(self) -> bool:
        """Whether its next sample needs the host's help, so that a call can give it only one."""
        return bool(self.params.logprob_token_ids) or (self.constraint is not None and self.constraint.needs_mask)

    @property
    def halting_ids(self) -> list[int]:
        """Those of its stop tokens after which the device leaves its recurrent states alone."""
        return sorted(self.stop_ids)[-MAX_HALTING_IDS:]  # End-of-sequence tokens tend to come last in a vocabulary.

    @property
    def is_at_rest(self) -> bool:
        """Whether, having finished, its recurrent states are those after its `committed` tokens, and stay so."""
        has_halted = self.finish_reason == "stop" and self.tokens[-1] in self.halting_ids
        return has_halted or (self.finish_reason == "length" and self.launched == self.committed)

    def start(self, slot: int, num_cached: int) -> None:
        """Takes a slot whose first `num_cached` tokens are in the KV cache already."""
        self.slot = slot
        self.started = False
        self.stale = False
        self.computed = max(self.computed, self.committed)
        self.launched = self.committed = num_cached
        if self.num_cached is None:
            self.num_cached = num_cached

    def record(self, stop: int, samples: abc.Sequence[Sample], *, redrawn: bool) -> bool:
        """Records the samples that followed the last tokens before `stop`, up to one that ends the sequence.

        It returns False at a sample that its constraint rejects, or that lacked a mask which had become necessary.
        """
        constraint = self.constraint
        for fed, sample in enumerate(samples, stop - len(samples) + 1):
            if not math.isfinite(sample[1]):  # Sampling NaN logits gives token 0 without complaint.
                self.finish_reason = "error"
                break
            self.committed = fed
            if self.targets is not None:
                self.samples[fed - 1 :] = [sample]
                self.finish_reason = "length" if fed == len(self.tokens) else None
            elif fed == len(self.tokens):  # An earlier chunk of a prefill has no use for its sample.
                if constraint and ((constraint.needs_mask and not redrawn) or not constraint.accept(sample[0])):
                    return False
                self._append(sample)
            if self.finish_reason is not None:
                break
        return True

    def _append(self, sample: Sample) -> None:
        token = sample[0]
        self.tokens.append(token)
        self.samples.append(sample)
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_len:
            self.finish_reason = "length"

    @property
    def max_cached(self) -> int:
        """Returns how many tokens may come from the prefix cache, which cannot supply a token's logits."""
        if self.salt is None:
            return 0
        return len(self.tokens) - 1 if self.targets is None else len(self.samples)

    def prefix(self, length: int, page_size: int) -> tuple[int, bytes]:
        """Returns the name of its first `length` tokens, as `Snapshots` takes it."""
        return length, self._key(length, page_size)

    def page_keys(self, length: int, page_size: int) -> list[bytes]:
        """Returns the keys of the pages that hold the first `length` tokens."""
        last = [self._key(length, page_size)] if length else []
        return self.full_keys[: max(length - 1, 0) // page_size] + last

    def keys_between(self, start: int, stop: int, page_size: int) -> list[tuple[int, bytes]]:
        """Returns the number and key of each page that can be shared once the tokens `[start, stop)` are stored."""
        if self.salt is None or self.stale:
            return []
        ends = list(range((start // page_size + 1) * page_size, stop + 1, page_size))
        ends += [length for length in (self.branch, self.end) if start < length <= stop]
        return [((end - 1) // page_size, self._key(end, page_size)) for end in ends]

    def promised_keys(self, page_size: int) -> list[bytes]:
        """Returns the keys that it will publish during the rest of its prefill."""
        if self.committed >= self.prompt_len:
            return []
        return [key for _, key in self.keys_between(self.committed, self.prompt_len, page_size)]

    def _key(self, length: int, page_size: int) -> bytes:
        """Returns the key of the page that holds token `length - 1`, filled up to that token."""

        def make(number: int) -> bytes:
            tokens = self.tokens[number * page_size : min((number + 1) * page_size, length)]
            previous = self.full_keys[number - 1] if number else self.salt
            return page_key(previous or b"", tokens)

        full, rest = divmod(length, page_size)
        while len(self.full_keys) < full:
            self.full_keys.append(make(len(self.full_keys)))
        return make(full) if rest else self.full_keys[full - 1]
