"""`Redraw`, the name of a program that draws a step's tokens again, and the packing of its input."""

import dataclasses
import itertools
import math

import jax
import numpy as np

from transom.engine.api.constraint import MASK_BITS
from transom.engine.api.sampling_params import MAX_LOGPROB_TOKEN_IDS
from transom.engine.forward.redraw import RedrawInput
from transom.engine.runner.packing.buffers import (
    Packed,
    Shapes,
    fill_sampling,
    new_buffer,
    rare_buffer,
    sampling_shapes,
    typed_views_of,
    views_of,
)
from transom.engine.scheduling.batch import Batch

_FIRST_MASKS = 2  # These go with every redraw, and the others in the rare buffer.


@dataclasses.dataclass(frozen=True)
class Redraw:
    """Names the redraw for the steps whose logits have this shape."""

    seqs: int
    vocab_size: int
    temperature_only: bool = False  # Apart from the masks, its sampler has no filters or penalties.

    def __str__(self) -> str:
        return f"the {'temperature-only ' if self.temperature_only else ''}redraw of {self.seqs} sequences"

    @classmethod
    def following(cls, batch: Batch, seqs: int, vocab_size: int) -> "Redraw":
        """Returns the redraw of a batch that was padded to `seqs`."""
        return cls(seqs, vocab_size, all(batch.chunks[row].sequence.temperature_only for row in batch.redrawn))

    @property
    def _shapes(self) -> Shapes:
        reported_ids = self.seqs, 0 if self.temperature_only else MAX_LOGPROB_TOKEN_IDS
        masks = {"mask_numbers": (self.seqs,), "first_masks": (min(self.seqs, _FIRST_MASKS), self._words)}
        return {**sampling_shapes(self.seqs), "reported_ids": reported_ids, **masks}

    @property
    def _rare_shapes(self) -> Shapes:
        return {"further_masks": (max(self.seqs - _FIRST_MASKS, 0), self._words)}

    @property
    def _words(self) -> int:
        return math.ceil(self.vocab_size / MASK_BITS)

    def unpack(self, buffer: np.ndarray | jax.Array, rare: np.ndarray | jax.Array) -> RedrawInput:
        return RedrawInput(**typed_views_of(buffer, self._shapes), **views_of(rare, self._rare_shapes))

    def pack(self, batch: Batch | None, masks: dict[int, np.ndarray | None], *, num_slots: int) -> Packed:
        """Returns the inputs that redraw the rows in `masks`, where None allows every token."""
        given = {row: mask for row, mask in masks.items() if mask is not None}
        packed = new_buffer(self._shapes), rare_buffer(self._rare_shapes, used=len(given) > _FIRST_MASKS)
        fields = self.unpack(*packed)
        fields.slots[:] = num_slots
        if batch is None or not masks:
            return packed
        rows = list(masks)
        chunks = [batch.chunks[row] for row in rows]
        fill_sampling(fields, rows, [chunk.sequence for chunk in chunks], [chunk.stop for chunk in chunks])
        fields.reported_ids[:] = -1
        fields.mask_numbers[:] = -1
        fields.mask_numbers[list(given)] = range(len(given))
        for place, mask in zip(itertools.chain(fields.first_masks, fields.further_masks), given.values(), strict=False):
            place[:] = mask
        for row, (sequence, _, stop) in zip(rows, chunks, strict=True):
            if sequence.params.logprob_token_ids:
                ids = list(dict.fromkeys(sequence.params.logprob_token_ids))
                fields.reported_ids[row, : len(ids)] = ids
            if row in given and stop < sequence.settings.min_len and _allows_only(given[row], sequence.stop_ids):
                fields.settings.min_len[row] = 0  # The grammar is complete, and `min_tokens` would leave no token.
        return packed


def _allows_only(mask: np.ndarray, tokens: frozenset[int]) -> bool:
    flags = np.unpackbits(mask.view(np.uint8), bitorder="little")
    return bool(np.count_nonzero(flags) <= len(tokens) and tokens.issuperset(np.flatnonzero(flags).tolist()))
