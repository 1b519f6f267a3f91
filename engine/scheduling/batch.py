"""What the scheduler hands the model runner: the work of one call."""

from typing import NamedTuple

import numpy as np

from transom.engine.api.config import StepKind
from transom.engine.scheduling.sequence import Sequence


class Chunk(NamedTuple):
    """The tokens `[start, stop)` of a sequence, which one call feeds to the model.

    A token that the host has not read yet is taken from the decode state on the device. After an
    unread round of speculation, so is `start`, which is then an upper bound.
    """

    sequence: Sequence
    start: int
    stop: int

    @classmethod
    def next_of(cls, sequence: Sequence, budget: int) -> "Chunk":
        """Returns the sequence's next tokens, at least one and at most `budget`. It ends where a snapshot is due."""
        end = next((length for length in sequence.snapshot_at if length > sequence.launched), len(sequence.tokens))
        waiting = end - sequence.launched
        return cls(sequence, sequence.launched, sequence.launched + max(1, min(waiting, budget)))

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def decodes(self) -> bool:
        """Returns whether it is a decode: it feeds only the sequence's last token, read or not, to sample the next."""
        return self.start + 1 >= len(self.sequence.tokens) and self.sequence.targets is None


class Batch(NamedTuple):
    """The work of one call. Its arrays have one row per chunk."""

    kind: StepKind
    chunks: list[Chunk]
    steps: int  # Decode steps or rounds of speculation. A prefill is one step.
    page_tables: list[np.ndarray]  # [chunks, columns in use] for each KV cache group.
    kv_lens: np.ndarray  # [groups, chunks], at each chunk's end.
    copies: np.ndarray  # [2, copies]: the sources and targets of copy-on-write, which comes first.
    state_copies: list[tuple[int, int]]  # The same for rows of recurrent states, one after another.
    starting: list[Sequence]  # The sequences that are new in their slots.
    redrawn: list[int]  # The rows whose samples are drawn again, once the host has read the tokens before them.
    drafting: list[int]  # The rows that speculate. Such a chunk is the most that its sequence can gain.

    @property
    def is_one_decode_step(self) -> bool:
        return self.kind is StepKind.DECODE and self.steps == 1
