"""The proposer that drafts tokens from earlier answers, such as those of a rollout's siblings or of the last epoch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transom.engine.api.checks import check_int
from transom.engine.speculative.proposer import ANSWER_CONTEXT, ANSWER_PIECE, DraftContext
from transom.engine.speculative.proposers.ngram import NGram
from transom.pallas_kernels.topk import take

_ORDERS = (2, 4, 8, 16)  # The lengths of the n-grams by which the store is indexed.
_MULTIPLIERS = np.random.RandomState(0).randint(2**31, size=_ORDERS[-1] + 1).astype(np.uint32) * 2 + 1


class Suffix(NGram):
    """Finds the sequence's last tokens in a finished answer, and proposes the tokens that followed them there.

    The store is a ring on the device. For each of a few lengths of n-gram, a hash table holds the latest place of each.
    The candidate that matches the most of the last 32 tokens wins, unless the sequence itself has a better match.

    Args:
        num_tokens: The number of draft tokens in each round.
        capacity: How many of the latest tokens the store keeps. Each takes 24 bytes.
        back_off: As for `Proposer`.
    """

    def __init__(self, num_tokens: int = 4, *, capacity: int = 2**20, back_off: bool = True) -> None:
        super().__init__(num_tokens, max_ngram=8, lookback=1024, back_off=back_off)
        check_int("capacity", capacity, 2 * ANSWER_PIECE, 2**28)
        # These are NumPy arrays, so that making a proposer does not start JAX.
        self.tokens: Any = np.full(capacity, -1, np.int32)
        self.partitions: Any = np.full(capacity, -1, np.int32)
        self.index: Any = np.zeros((len(_ORDERS), capacity), np.int32)  # The place of an n-gram's last token.
        self.next_place: Any = np.zeros((), np.int32)

    def remember_answers(self, tokens: jax.Array, count: jax.Array, partition: jax.Array) -> None:
        """Appends to the ring, over its oldest tokens, and indexes the new ones."""
        capacity = len(self.tokens)
        nth = jnp.arange(len(tokens), dtype=jnp.int32)
        places = (self.next_place + nth) % capacity
        written = jnp.where(nth < count, places, capacity)
        self.tokens = self.tokens.at[written].set(tokens, mode="drop")
        self.partitions = self.partitions.at[written].set(partition, mode="drop")
        self.next_place = (self.next_place + count) % capacity

        buckets = self._buckets(self._read(places[:, None] - np.arange(_ORDERS[-1])[None]), partition[None])
        entries = np.arange(len(_ORDERS))[None], jnp.where((nth < count)[:, None], buckets, capacity)
        # With `set` alone, which of several equal n-grams stays would differ between the devices of a mesh.
        self.index = self.index.at[entries].set(0, mode="drop").at[entries].max(places[:, None], mode="drop")

    def propose(self, context: DraftContext) -> jax.Array:
        """Returns the continuation of each sequence's best match, or -1 where nothing matches."""
        own_drafts, own_length = self.best_match(context.tokens)
        latest = context.tokens[:, ::-1][:, :ANSWER_CONTEXT]
        latest = jnp.pad(latest, ((0, 0), (0, ANSWER_CONTEXT - latest.shape[1])), constant_values=-1)
        buckets = self._buckets(latest[:, : _ORDERS[-1]], context.partitions)
        places = jnp.asarray(self.index)[np.arange(len(_ORDERS))[None], buckets]  # [seqs, orders]

        def stored(offsets: np.ndarray) -> jax.Array:
            """Returns the tokens at these distances from each candidate, with -1 for those of another partition."""
            where = places[..., None] + offsets[None, None]
            is_own = jnp.asarray(self.partitions)[where % len(self.tokens)] == context.partitions[:, None, None]
            return jnp.where(is_own, self._read(where), -1)

        before, after = stored(-np.arange(ANSWER_CONTEXT)), stored(np.arange(1, len(self.parents) + 1))
        lengths = jnp.cumprod((before == latest[:, None]) & (before >= 0), axis=2).sum(axis=2)
        lengths = jnp.where(after[..., 0] >= 0, lengths, 0)
        drafts = jnp.where(jnp.cumprod(after >= 0, axis=2), after, -1)
        is_better = lengths.max(axis=1) >= jnp.maximum(own_length, _ORDERS[0])
        return jnp.where(is_better[:, None], take(drafts, lengths.argmax(axis=1)), own_drafts)

    def _read(self, places: jax.Array) -> jax.Array:
        return jnp.asarray(self.tokens)[places % len(self.tokens)]

    def _buckets(self, latest: jax.Array, partitions: jax.Array) -> jax.Array:
        """Returns `[rows, orders]` hashes of the n-grams with which each row of `latest` begins, newest token first."""
        sums = jnp.cumsum(latest.astype(jnp.uint32) * _MULTIPLIERS[None, 1:], axis=1)[:, np.array(_ORDERS) - 1]
        hashes = sums + partitions.astype(jnp.uint32)[:, None] * _MULTIPLIERS[0]
        return ((hashes ^ (hashes >> 15)) % len(self.tokens)).astype(jnp.int32)
