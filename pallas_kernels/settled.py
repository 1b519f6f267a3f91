"""Tells kernels which arrays are settled: no kernel of their program writes them, so they may be read at any time."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax

_settled: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("settled", default=frozenset())


@contextlib.contextmanager
def settled(arguments: Sequence[jax.Array]) -> Iterator[None]:
    """Marks arguments of the program that the block traces. They must not be donated."""
    token = _settled.set(frozenset(map(id, arguments)))
    try:
        yield
    finally:
        _settled.reset(token)


def is_settled(array: jax.Array) -> bool:
    """Returns whether this very array is marked. Nothing that is computed from one is, not even a cast."""
    return id(array) in _settled.get()
