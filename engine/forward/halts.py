"""Stops a sequence's recurrent state at the end of its answer.

The device runs some steps past a stop token before the host reads it. Pages do not mind, but a state cannot be rolled
back, and the one at the answer's end is what a conversation's next turn continues from.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transom.engine.api.config import MAX_HALTING_IDS


class Halts(NamedTuple):
    """The part of the decode state that says which sequences have sampled a stop token."""

    stop_ids: Any  # [slots, MAX_HALTING_IDS], padded with -1.
    halted: Any  # [slots] bool

    @classmethod
    def allocate(cls, slots: int) -> "Halts":
        return cls(jnp.zeros((slots, MAX_HALTING_IDS), jnp.int32), jnp.zeros(slots, bool))

    @classmethod
    def row_of(cls, stop_ids: Collection[int]) -> "Halts":
        """Returns the row of a sequence that starts, on the host."""
        return cls(np.array([*stop_ids, *[-1] * (MAX_HALTING_IDS - len(stop_ids))], np.int32), np.bool_(False))

    def after(self, slots: jax.Array, tokens: jax.Array, counts: jax.Array) -> tuple["Halts", jax.Array]:
        """Takes the first `counts` of each row of sampled `tokens`. Also returns how many were drawn before a halt."""
        nth = jnp.arange(1, tokens.shape[1] + 1, dtype=jnp.int32)[None]
        stops = (tokens[:, :, None] == self.stop_ids[slots][:, None]).any(axis=2) & (nth <= counts[:, None])
        was_halted = self.halted[slots]
        live = jnp.where(was_halted, 0, jnp.where(stops, nth, counts[:, None]).min(axis=1))
        return self._replace(halted=self.halted.at[slots].set(was_halted | stops.any(axis=1), mode="drop")), live
