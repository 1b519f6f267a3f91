"""The rows of the decode state that the host writes when sequences start in their slots.

Many sequences often start in one step, while the device waits. So one launch writes the rows of many.
"""

from collections import abc
from typing import Any, NamedTuple

import jax
import numpy as np

from transom.engine.forward.halts import Halts
from transom.engine.forward.step import DecodeState
from transom.engine.sampling.bans import Bans
from transom.engine.scheduling.sequence import Sequence

_BYTES_PER_CALL = 2**18  # A call has a fixed number of rows, and a lone sequence pays for the transfer of all.


class StartRows(NamedTuple):
    """The parts of the decode state that depend on a sequence's request. Each is None in an engine that lacks it.

    The state of the penalties is not among them, since its rows are large and few sequences need one.
    """

    bans: Any
    halts: Any
    recent: Any  # The latest tokens, for a proposer. The device cannot collect them: a cached prefix skips the steps.
    partitions: Any

    @classmethod
    def of(cls, state: DecodeState) -> "StartRows":
        """Returns the rows of every slot."""
        if state.drafts is None:
            return cls(state.bans, state.halts, None, None)
        return cls(state.bans, state.halts, state.drafts.recent, state.drafts.partitions)

    def put_in(self, state: DecodeState) -> DecodeState:
        """Returns `state` with these as the rows of every slot."""
        drafts = state.drafts and state.drafts._replace(recent=self.recent, partitions=self.partitions)
        return state._replace(bans=self.bans, halts=self.halts, drafts=drafts)

    def with_rows(self, slots: jax.Array, rows: "StartRows") -> "StartRows":
        """Returns these rows with those of `slots` replaced. A slot that is out of range is padding."""
        return jax.tree.map(lambda whole, new: whole.at[slots].set(new, mode="drop"), self, rows)

    def padding(self) -> tuple[np.ndarray, "StartRows"]:
        """Returns arguments for `with_rows` that change nothing, on the host."""
        arrays = jax.tree.leaves(self)
        num_slots = arrays[0].shape[0]
        row_bytes = sum(x.size * x.dtype.itemsize for x in arrays) // num_slots
        count = min(max(_BYTES_PER_CALL // row_bytes, 1), num_slots)
        rows = jax.tree.map(lambda x: np.zeros((count, *x.shape[1:]), x.dtype), self)
        return np.full(count, num_slots, np.int32), rows

    def calls(self, sequences: abc.Sequence[Sequence], bans: Bans) -> abc.Iterator[tuple[np.ndarray, "StartRows"]]:
        """Yields the arguments of the calls of `with_rows` that start `sequences`."""
        remaining = sequences if jax.tree.leaves(self) else ()
        while remaining:
            slots, rows = self.padding()
            arrays = jax.tree.leaves(rows)
            for index, sequence in enumerate(remaining[: len(slots)]):
                slots[index] = sequence.slot
                for array, row in zip(arrays, jax.tree.leaves(self._row_of(sequence, bans)), strict=True):
                    array[index] = row
            yield slots, rows
            remaining = remaining[len(slots) :]

    def _row_of(self, sequence: Sequence, bans: Bans) -> "StartRows":
        """Returns the row of one sequence, on the host."""
        recent = None
        if self.recent is not None:
            recent = np.full(self.recent.shape[1], -1, np.int32)
            latest = sequence.tokens[-len(recent) :]
            recent[-len(latest) :] = latest
        return StartRows(
            bans=self.bans and bans.row_of(sequence.tokens, sequence.prompt_len),
            halts=self.halts and Halts.row_of(sequence.halting_ids),
            recent=recent,
            partitions=None if self.partitions is None else sequence.partition,
        )
