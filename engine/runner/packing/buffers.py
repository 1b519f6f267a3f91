"""Lays out a program's inputs in one flat int32 buffer, so that they cost one transfer.

Large fields that few batches use are in a second, *rare* buffer, which is sent only with those batches.
"""

import math
from collections import abc
from typing import Any

import jax
import numpy as np

from transom.engine.api.sampling_settings import SamplingSettings
from transom.engine.scheduling.sequence import Sequence

Shapes = abc.Mapping[str, tuple[int, ...]]  # Of each field, in the order in which a buffer holds them.
Packed = tuple[np.ndarray, np.ndarray]  # A program's buffer, and its rare one.


def sampling_shapes(seqs: int) -> Shapes:
    """Returns the fields that every program with a sampler has."""
    return {"slots": (seqs,), "lengths": (seqs,), "settings": (len(SamplingSettings._fields), seqs), "keys": (seqs, 2)}


def new_buffer(shapes: Shapes) -> np.ndarray:
    """Returns a buffer of zeros. Each call needs its own, since JAX may read it, without copying, after the call."""
    return np.zeros(_size(shapes), np.int32)


def rare_buffer(shapes: Shapes, *, used: bool) -> np.ndarray:
    """Returns a buffer of zeros. Unless it is `used`, it takes no memory and cannot be written."""
    return new_buffer(shapes) if used else np.broadcast_to(np.int32(0), _size(shapes))


def is_unused(rare: np.ndarray) -> bool:
    """Returns whether any zeros that are on the device already can stand in for a result of `rare_buffer`."""
    return not rare.flags.writeable


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def views_of(buffer: np.ndarray | jax.Array, shapes: Shapes) -> dict[str, Any]:
    """Returns the fields of a buffer as views. The host uses them to fill it, and a program to read it."""
    views: dict[str, Any] = {}
    offset = 0
    for name, shape in shapes.items():
        views[name] = buffer[offset : offset + math.prod(shape)].reshape(shape)
        offset += math.prod(shape)
    return views


def typed_views_of(buffer: np.ndarray | jax.Array, shapes: Shapes) -> dict[str, Any]:
    """Returns `views_of` a buffer that has the fields of `sampling_shapes`, with those in their own types."""
    views = views_of(buffer, shapes)
    settings = SamplingSettings._make(views["settings"].view(np.float32))
    return views | {"settings": settings, "keys": views["keys"].view(np.uint32)}


def fill_sampling(
    fields: Any, rows: slice | list[int], sequences: abc.Sequence[Sequence], lengths: abc.Sequence[int]
) -> None:
    """Writes the fields of `sampling_shapes` for the sequences in `rows`."""
    fields.slots[rows] = [sequence.slot for sequence in sequences]
    fields.lengths[rows] = lengths
    joined = b"".join(sequence.sampling_words for sequence in sequences)
    words = np.frombuffer(joined, np.uint32).reshape(len(sequences), -1)
    fields.keys[rows] = words[:, :2]
    for field, values in zip(fields.settings, words[:, 2:].view(np.float32).T, strict=True):
        field[rows] = values
