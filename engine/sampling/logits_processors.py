"""Logit biases, penalties and `min_tokens`: the settings that need a number for every token of the vocabulary."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transom.engine.api.sampling_settings import SamplingSettings
from transom.pallas_kernels.invariant.arithmetic import divide, pinned

# A token's entry in `LogitsState.history` is two flags, and a count in the bits above them.
_IN_PROMPT = 1
_IS_STOP = 2
_SAMPLED = 4


class LogitsState(NamedTuple):
    """Each sequence's token counts and logit bias, as `[slots, vocab]` arrays on the device.

    A row is written when a sequence that needs it starts. The other rows hold stale values, which are never applied.
    """

    history: Any  # int32: two flags, plus _SAMPLED for each time that the token is in the answer.
    bias: Any  # float32

    @classmethod
    def row_of(
        cls, tokens: list[int], prompt_len: int, stop_ids: Collection[int], biases: Mapping[int, float], vocab_size: int
    ) -> "LogitsState":
        """Returns, on the host, the row of a sequence that holds `tokens` and has these logit `biases`."""
        answer = np.array(tokens[prompt_len:], np.int64)
        history = (np.bincount(answer, minlength=vocab_size) * _SAMPLED).astype(np.int32)
        history[tokens[:prompt_len]] |= _IN_PROMPT
        history[[token for token in stop_ids if 0 <= token < vocab_size]] |= _IS_STOP
        bias = np.zeros(vocab_size, np.float32)
        bias[list(biases)] = np.maximum(list(biases.values()), -1e30)
        bias[bias == np.float32(-1e30)] = -np.inf
        return cls(history, bias)

    def with_row(self, slot: jax.Array, row: "LogitsState") -> "LogitsState":
        """Returns the state with one slot set to a result of `row_of`."""
        return jax.tree.map(lambda rows, new: rows.at[slot].set(new, mode="drop"), self, row)

    def after(self, slots: jax.Array, tokens: jax.Array, counted: jax.Array) -> "LogitsState":
        """Returns the state once `tokens` have been sampled. Only those for which `counted` is true are added."""
        return self._replace(history=self.history.at[slots, tokens].add(_SAMPLED * counted, mode="drop"))

    def processor(
        self, slots: jax.Array, lengths: jax.Array, settings: SamplingSettings, drafts: jax.Array | None = None
    ) -> Callable[[jax.Array], jax.Array]:
        """Returns a function that applies these rows' biases, penalties and `min_tokens` to their logits.

        `drafts`, `[rows, n]` with -1 for none, count as part of the answer.
        """

        def apply(logits: jax.Array) -> jax.Array:
            read = jnp.where(settings.adjusted > 0, slots, 0)  # Rows without a use for theirs share one, in the cache.
            history, bias = (rows.at[read].get(mode="clip") for rows in self)
            if drafts is not None:  # Comparisons fuse into the pass below, where a scatter would copy the rows.
                ids = jnp.arange(history.shape[1], dtype=jnp.int32)[None]
                history += _SAMPLED * sum((ids == draft[:, None]).astype(jnp.int32) for draft in drafts.T)
            row = SamplingSettings._make(column[:, None] for column in settings)
            x = logits + bias
            penalized = jnp.where(x > 0, divide(x, row.repetition_penalty), pinned(x * row.repetition_penalty))
            x = jnp.where((history & ~_IS_STOP) != 0, penalized, x)
            counts = (history // _SAMPLED).astype(jnp.float32)
            x -= pinned(counts * row.frequency_penalty) + jnp.minimum(counts, 1) * row.presence_penalty
            is_stop = (history & _IS_STOP) != 0
            x = jnp.where(is_stop & (lengths[:, None].astype(jnp.float32) < row.min_len), -jnp.inf, x)
            return jnp.where(row.adjusted > 0, x, logits)

        return apply
