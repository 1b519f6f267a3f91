"""Lengthens the chunks of decoding sequences for a call that speculates, where there is room for that."""

import bisect

from transom.engine.api.config import Limits, SpeculationLimits
from transom.engine.scheduling.batch import Chunk


def can_draft(chunk: Chunk) -> bool:
    """Returns whether a chunk decodes, and the proposer has seen its sequence."""
    return chunk.decodes and chunk.sequence.started


def for_rounds(chunks: list[Chunk], rounds: SpeculationLimits) -> list[Chunk] | None:
    """Returns the chunks of a VERIFY call, or None. All of `chunks` can draft."""
    if len(chunks) > rounds.max_seqs:
        return None
    if rounds.back_off and all(sequence.max_len - 1 - start < rounds.per_call for sequence, start, _ in chunks):
        return None  # Decode steps end them sooner than one call's rounds take.
    return [Chunk(sequence, start, start + rounds.gain + rounds.scratch) for sequence, start, _ in chunks]


def for_mixed_step(chunks: list[Chunk], rounds: SpeculationLimits, limits: Limits) -> list[Chunk] | None:
    """Returns the chunks of a MIXED step, or None. It is never padded to more tokens than the plain step would be.

    The drafts take the place of padding, or of the tokens of a prompt that goes on in the next step anyway.
    """
    if len(chunks) > rounds.mixed_seqs or any(chunk.sequence.targets is not None for chunk in chunks):
        return None
    if all(chunk.decodes for chunk in chunks):
        return None
    sizes = limits.prefill_sizes
    room = sizes[bisect.bisect_left(sizes, sum(chunk.size for chunk in chunks))]
    longer = [chunk._replace(stop=chunk.start + rounds.longest) if can_draft(chunk) else chunk for chunk in chunks]
    excess = sum(chunk.size for chunk in longer) - room
    if excess <= 0:
        return longer
    last = longer[-1]
    is_unfinished = last.stop < len(last.sequence.tokens)
    return [*longer[:-1], last._replace(stop=last.stop - excess)] if is_unfinished and 2 * excess <= last.size else None
