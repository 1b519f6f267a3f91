"""Cuts a prefill step down to the next smaller bucket, where its padding would cost more than a further step."""

import bisect

from transom.engine.api.config import Limits
from transom.engine.scheduling.batch import Chunk

# A step's cost is counted in tokens. Any step reads the weights, which takes a GPU as long as multiplying this many.
_LEAST_COST = 256
_COST_OF_CUTTING = 64  # So that a near tie does not delay a first token.
_FULL_ENOUGH = 7 / 8  # Otherwise, beside decoding sequences, a prompt's last piece would be halved again and again.


def trimmed(chunks: list[Chunk], limits: Limits) -> list[Chunk]:
    """Returns `chunks`, or the same without their last prompt tokens, which then share the next step."""
    tokens = sum(stop - start for _, start, stop in chunks)
    if tokens == len(chunks):
        return chunks
    sizes = limits.prefill_sizes
    decodes = sum(chunk.decodes for chunk in chunks)
    smaller = max((size for size in sizes if decodes < size < tokens), default=None)
    if smaller is None or tokens >= _FULL_ENOUGH * _cost(tokens, sizes):
        return chunks
    excess = tokens - smaller
    whole = _cost(tokens, sizes) + _cost(decodes, limits.batch_sizes)
    if _cost(smaller, sizes) + _cost(excess + decodes, sizes) + _COST_OF_CUTTING >= whole:
        return chunks
    kept = []
    for chunk in reversed(chunks):
        cut = 0 if chunk.decodes else min(excess, chunk.size)
        excess -= cut
        if cut < chunk.size:
            kept.append(chunk._replace(stop=chunk.stop - cut))
    return kept[::-1]


def _cost(tokens: int, sizes: list[int]) -> int:
    """Returns the cost of a step that is padded to one of `sizes`."""
    return max(sizes[bisect.bisect_left(sizes, tokens)], _LEAST_COST) if tokens else 0
