"""An engine's options, the limits that follow from them, and the kinds of step that it runs."""

import dataclasses
import enum
from typing import NamedTuple

MAX_HALTING_IDS = 8  # Stop tokens of a sequence at which the device itself halts its recurrent states.
# Padding a small prompt costs less than compiling another step, so small sizes are further apart.
_PREFILL_TOKENS = (32, 128, *(2**power for power in range(9, 21)))
# Up to about 256 sequences, a decode step takes as long as reading the weights, so its padding is nearly free.
_BATCH_SIZES = (*(2**power for power in range(15)), *(3 * 2**power for power in range(7, 13)))


class StepKind(enum.Enum):
    """What a forward pass does with its sequences."""

    PREFILL = "prefill"  # Each has any number of new tokens, so chunked prefill and decoding can share the step.
    DECODE = "decode"  # Each has one new token.
    VERIFY = "verify"  # Each has a tree of drafts, which the model scores and may reject.
    MIXED = "mixed"  # A prefill step in which the decoding sequences have a chain of drafts.
    EXTEND = "extend"  # Each has a few new tokens, as when a proposer's layers catch up with the model's.

    @property
    def takes_prompts(self) -> bool:
        """Whether a call's input has every new token, and not only each sequence's first."""
        return self in (StepKind.PREFILL, StepKind.MIXED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """The options that `LLM`, `transom.generate` and the command line share. `LLM` describes each."""

    page_size: int = 64
    kv_cache_dtype: str | None = None
    attention_backend: str = "auto"
    attention_window: int | None = None
    sink_tokens: int = 0
    batch_invariant: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class SizeOptions:
    """The options of `LLM` that size its batches and its KV cache. None asks for the default."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9


class SpeculationLimits(NamedTuple):
    """The sizes of a call that speculates."""

    per_call: int  # Rounds of drafting and verification.
    gain: int  # The most tokens that the call adds to a sequence.
    scratch: int  # Places after those, which a tree's other branches need during a round.
    max_seqs: int  # A larger batch does not speculate.
    back_off: bool  # Whether speculation is adaptive, and stops where it does not pay.
    mixed_seqs: int = 0  # A step that also prefills speculates if it has at most this many sequences.

    @property
    def longest(self) -> int:
        """Returns the most tokens that one round adds to a sequence."""
        return self.gain // self.per_call


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """An engine's static sizes, once defaults and the memory budget have settled them."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    decode_steps: int  # In one call, where the scheduler finds several worth it.
    speculation: SpeculationLimits | None = None
    num_snapshots: int = 0  # Of recurrent states.

    @property
    def batch_sizes(self) -> list[int]:
        """Returns the numbers of sequences to which a decode step is padded, rising."""
        return sorted({min(size, self.max_num_seqs, self.max_num_batched_tokens) for size in _BATCH_SIZES})

    @property
    def prefill_sizes(self) -> list[int]:
        """Returns the numbers of tokens to which a prefill step is padded, rising."""
        most = min(self.max_num_batched_tokens, self.batch_sizes[-1] * self.max_model_len)
        return sorted({min(size, most) for size in _PREFILL_TOKENS})

    @property
    def redraws_filters(self) -> bool:
        """Returns whether a single step samples by temperature alone, and leaves every other setting to a redraw.

        That spares most programs the larger half of their compile time. But a proposer must see the true sample.
        """
        return self.speculation is None

    @property
    def num_states(self) -> int:
        """Returns the rows of each recurrent layer's state: first the slots', and then the snapshots'."""
        return self.max_num_seqs + self.num_snapshots

    @property
    def max_uncommitted(self) -> int:
        """Returns the most tokens of a sequence that can be launched and unread: a chunk in each of two steps."""
        return 2 * self.max_num_batched_tokens
