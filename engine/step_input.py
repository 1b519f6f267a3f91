"""What the host sends to a step, and the few padded shapes that it comes in."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from transom.engine.limits import Limits
from transom.engine.request import Batch

FROM_STATE = -1  # In place of a token id: use the last token sampled in this row's slot.


class StepInput(NamedTuple):
    """Int32 views of one flat buffer, so that a step costs one transfer. Padding rows have length 0."""

    tokens: Any  # [tokens]
    cu_q_lens: Any  # [seqs + 1]
    slots: Any  # [seqs]
    lengths: Any  # [seqs], the new tokens included.
    temperatures: Any  # [seqs], the bits of float32.
    keys: Any  # [seqs, 2], the bits of uint32.
    kv_lens: Any  # [groups, seqs]
    page_tables: list[Any]  # [seqs, width] for each group.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bucket:
    """The padded shape of a step. Each one is compiled once."""

    tokens: int
    seqs: int
    decode: bool  # One token per sequence.
    widths: tuple[int, ...]  # Of each group's page table.

    @classmethod
    def holding(cls, batch: Batch, limits: Limits) -> "Bucket":
        seqs, tokens = len(batch.chunks), sum(chunk.stop - chunk.start for chunk in batch.chunks)
        widths = tuple(table.shape[1] for table in batch.page_tables)
        most_seqs = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        if tokens == seqs:
            size = min(1 << (seqs - 1).bit_length(), most_seqs)
            return cls(tokens=size, seqs=size, decode=True, widths=widths)
        # Prompt buckets have a row for every 8 tokens, so one number picks both. Padding a small
        # step costs less than compiling another, so small sizes are further apart.
        size = 32
        while size < max(tokens, 8 * seqs):
            size *= 4 if size < 512 else 2
        if size >= limits.max_num_batched_tokens:
            return cls(tokens=limits.max_num_batched_tokens, seqs=most_seqs, decode=False, widths=widths)
        return cls(tokens=size, seqs=min(size // 8, most_seqs), decode=False, widths=widths)

    def _field_shapes(self) -> list[tuple[int, ...]]:
        seqs = self.seqs
        fixed = [(self.tokens,), (seqs + 1,), (seqs,), (seqs,), (seqs,), (seqs, 2), (len(self.widths), seqs)]
        return [*fixed, *((seqs, width) for width in self.widths)]

    def unpack(self, buffer: Any) -> StepInput:
        """Works on the host, to fill the buffer, and inside the step, to read it."""
        views, offset = [], 0
        for shape in self._field_shapes():
            views.append(buffer[offset : offset + math.prod(shape)].reshape(shape))
            offset += math.prod(shape)
        groups = len(self.widths)
        return StepInput._make([*views[:-groups], views[-groups:]])

    def pack(self, batch: Batch, *, num_slots: int) -> np.ndarray:
        """A new buffer every time: JAX may read it, without copying, after the call has returned."""
        buffer = np.zeros(sum(map(math.prod, self._field_shapes())), np.int32)
        fields, seqs = self.unpack(buffer), len(batch.chunks)
        requests, starts, stops = zip(*batch.chunks, strict=True)
        tokens = [t for request, start, stop in batch.chunks for t in request.tokens[start:stop] or [FROM_STATE]]
        fields.tokens[: len(tokens)] = tokens
        fields.cu_q_lens[1 : seqs + 1] = np.cumsum(np.subtract(stops, starts))
        fields.cu_q_lens[seqs + 1 :] = len(tokens)
        fields.slots[:seqs] = [request.slot for request in requests]
        fields.slots[seqs:] = num_slots  # Out of range, so that writes to it are dropped.
        fields.lengths[:seqs] = stops
        fields.temperatures.view(np.float32)[:seqs] = [request.params.temperature for request in requests]
        fields.keys.view(np.uint32)[:seqs] = [request.key for request in requests]
        fields.kv_lens[:, :seqs] = batch.kv_lens
        for padded, table in zip(fields.page_tables, batch.page_tables, strict=True):
            padded[:seqs] = table
        return buffer
