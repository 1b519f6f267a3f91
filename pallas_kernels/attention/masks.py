"""The causal, sliding-window and tree masks, as functions that run both in XLA and in a Mosaic kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from transom.pallas_kernels.attention.problem import Options
from transom.pallas_kernels.ragged import WORD_BITS


def distances(
    query: jax.Array, key: jax.Array, first_new: jax.Array, skips: Sequence[jax.Array], *, exact: bool
) -> jax.Array:
    """Returns how many positions each key is behind its query: negative for a later key, or one that a tree hides.

    `query`, `key` and `first_new` are indices into a sequence's KV cache. `query`, `key` and each word of `skips` have
    the result's shape. Unless `exact`, only the sign is right within a tree, which costs much less.
    """
    distance = query - key
    for number, word in enumerate(skips):
        bit = key - (first_new + number * WORD_BITS)
        from_key = jnp.where(bit < WORD_BITS, lax.shift_right_logical(word, jnp.clip(bit, 0, WORD_BITS - 1)), 0)
        if exact:
            distance -= _count_bits(from_key)
        # With the constant first, Mosaic would give the result the condition's type, which is unsigned.
        distance = jnp.where((bit < 0) | ((from_key & 1) == 0), distance, -1)
    return distance


def is_visible(distance: jax.Array, options: Options) -> jax.Array:
    """Returns whether a causal query sees a key at this distance."""
    visible = distance >= options.min_distance
    return visible if options.window is None else visible & (distance < options.window)


def _count_bits(x: jax.Array) -> jax.Array:
    """Counts the set bits of each int32, because Mosaic has no `population_count`."""
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
