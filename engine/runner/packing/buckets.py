"""Buckets, the few padded shapes for which steps are compiled, and the packing of a batch into one."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from transom.engine.api.config import Limits, StepKind
from transom.engine.api.loras import LoRATable
from transom.engine.forward.inputs import FROM_STATE, StepInput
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
from transom.kvcache.layout import KVLayout

_FEW_SEQS = 64
# Page tables are as wide as the longest sequence could need. This many of their entries go with every call, and at
# least this many columns. The others are in the rare buffer.
_NEAR_ENTRIES = 2**15
_NEAR_COLUMNS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bucket:
    """The key of one compiled program of an engine: the kind of step, its padded size and its features."""

    kind: StepKind
    tokens: int
    seqs: int
    steps: int = 1  # Decode steps or rounds of speculation, in one call.
    widths: tuple[int, ...]  # Of each KV cache group's page table.
    temperature_only: bool = False  # Its sampler has no filters or penalties.

    def __str__(self) -> str:
        sampler = "temperature-only " if self.temperature_only else ""
        return f"{self.steps} {sampler}{self.kind.value} step(s) of {self.tokens} tokens in {self.seqs} sequences"

    @classmethod
    def all(cls, layout: KVLayout, limits: Limits) -> list["Bucket"]:
        """Returns an engine's buckets in order of preference: temperature-only ones first, and then smallest first."""
        lengths = limits.max_model_len, limits.max_uncommitted
        widths = tuple(group.row_pages(layout.page_size, *lengths) for group in layout.groups)

        def bucket(kind: StepKind, tokens: int, seqs: int, steps: int = 1) -> "Bucket":
            is_plain = steps == 1 and limits.redraws_filters
            return cls(kind=kind, tokens=tokens, seqs=seqs, steps=steps, widths=widths, temperature_only=is_plain)

        batches = limits.batch_sizes
        buckets = [bucket(StepKind.PREFILL, size, min(size, batches[-1])) for size in limits.prefill_sizes]
        if buckets[-1].seqs > _FEW_SEQS:  # Long prompts would pay for the logits and thread blocks of every other row.
            buckets.insert(-1, bucket(StepKind.PREFILL, buckets[-1].tokens, _FEW_SEQS))
        for steps in sorted({1, limits.decode_steps}):
            buckets += [bucket(StepKind.DECODE, size, size, steps) for size in batches]
        if (rounds := limits.speculation) is not None:
            buckets += [bucket(StepKind.MIXED, n, rounds.mixed_seqs) for n in limits.prefill_sizes if rounds.mixed_seqs]
            sizes = sorted({min(size, rounds.max_seqs) for size in batches})
            buckets += [bucket(StepKind.VERIFY, size, size, rounds.per_call) for size in sizes]
        # No redraw can come between the steps of one call, so such a call has both samplers.
        return [dataclasses.replace(each, temperature_only=True) for each in buckets if each.steps > 1] + buckets

    @staticmethod
    def holding(batch: Batch, buckets: list["Bucket"]) -> "Bucket":
        """Returns the first of `buckets` that can run `batch`."""
        return next(Bucket.all_holding(batch, buckets))

    @staticmethod
    def all_holding(batch: Batch, buckets: list["Bucket"]) -> Iterator["Bucket"]:
        """Yields those of `buckets` that can run `batch`."""
        seqs = len(batch.chunks)
        tokens = sum(chunk.size for chunk in batch.chunks) if batch.kind.takes_prompts else seqs
        # What the other settings ask of a single step is done by its redraw.
        temperature_only = batch.steps == 1 or all(chunk.sequence.temperature_only for chunk in batch.chunks)
        alike = (each for each in buckets if each.kind is batch.kind and each.steps == batch.steps)
        large_enough = (each for each in alike if each.tokens >= tokens and each.seqs >= seqs)
        return (each for each in large_enough if temperature_only or not each.temperature_only)

    @functools.cached_property
    def _near_widths(self) -> list[int]:
        """How many columns of each group's page table go with every call."""
        most = max(_NEAR_ENTRIES // (self.seqs * len(self.widths)), _NEAR_COLUMNS)
        return [min(width, most) for width in self.widths]

    @functools.cached_property
    def _shapes(self) -> Shapes:
        """The arrays of `StepInput`. Each group's page table is under the group's number."""
        seqs = self.seqs
        return {
            "tokens": (self.tokens,),
            "cu_q_lens": (seqs + 1,),
            **sampling_shapes(seqs),
            **dict.fromkeys(["following", "redrawn", "lora_ids"], (seqs,)),
            "kv_lens": (len(self.widths), seqs),
            **{str(group): (seqs, width) for group, width in enumerate(self._near_widths)},
        }

    @functools.cached_property
    def _rare_shapes(self) -> Shapes:
        """The further columns of the page tables."""
        return {str(group): (self.seqs, self.widths[group] - near) for group, near in enumerate(self._near_widths)}

    def unpack(self, buffer: Any, rare: Any) -> StepInput:
        """Returns the inputs that `pack` has laid out."""
        fields = self._views(buffer)
        parts = zip(fields.page_tables, views_of(rare, self._rare_shapes).values(), strict=True)
        return fields._replace(page_tables=[buffer.__array_namespace__().concat(pair, axis=1) for pair in parts])

    def _views(self, buffer: np.ndarray | jax.Array) -> StepInput:
        views = typed_views_of(buffer, self._shapes)
        page_tables = [views.pop(str(group)) for group in range(len(self.widths))]
        return StepInput(**views, page_tables=page_tables)

    def pack(self, batch: Batch | None, *, num_slots: int, loras: LoRATable | None = None) -> Packed:
        """Returns the inputs of a batch, or those of padding alone for None."""
        buffer = new_buffer(self._shapes)
        fields = self._views(buffer)
        fields.slots[:] = num_slots  # Out of range, so that writes for padding are dropped.
        if batch is None:
            return buffer, rare_buffer(self._rare_shapes, used=False)
        seqs = len(batch.chunks)
        sequences, starts, stops = zip(*batch.chunks, strict=True)
        tokens: list[int] = []
        takes_prompts = self.kind.takes_prompts
        for sequence, start, stop in batch.chunks:
            known = sequence.tokens[start:stop]  # A token that the host has not read yet is not there, nor is a draft.
            tokens += known + [FROM_STATE] * ((stop - start if takes_prompts else 1) - len(known))
        fields.tokens[: len(tokens)] = tokens
        fields.cu_q_lens[1 : seqs + 1] = np.cumsum(np.subtract(stops, starts))
        fields.cu_q_lens[seqs + 1 :] = fields.cu_q_lens[seqs]
        fill_sampling(fields, slice(seqs), sequences, stops)
        fields.following[:seqs] = [
            seq.tokens[stop] if stop < len(seq.tokens) else FROM_STATE for seq, _, stop in batch.chunks
        ]
        fields.redrawn[batch.redrawn] = 1
        if loras is not None:
            fields.lora_ids[:seqs] = [loras.ids[sequence.params.lora] for sequence in sequences]
        fields.kv_lens[:, :seqs] = batch.kv_lens
        is_wide = any(table.shape[1] > near for table, near in zip(batch.page_tables, self._near_widths, strict=True))
        rare = rare_buffer(self._rare_shapes, used=is_wide)
        further = views_of(rare, self._rare_shapes).values()
        for table, near, far in zip(batch.page_tables, fields.page_tables, further, strict=True):
            near[:seqs, : table.shape[1]] = table[:, : near.shape[1]]
            if table.shape[1] > near.shape[1]:
                far[:seqs, : table.shape[1] - near.shape[1]] = table[:, near.shape[1] :]
        return buffer, rare
