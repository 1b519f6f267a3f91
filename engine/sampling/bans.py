"""Keeps the tokens and phrases that a checkpoint bans out of every answer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels.topk import take

NO_TOKEN = -1


class BanState(NamedTuple):
    """The part of each sequence that bans depend on. It stays on the device, since the host reads tokens late."""

    prompt_lens: Any  # [slots]
    recent: Any  # [slots, width]: the latest tokens, with NO_TOKEN before the first.

    def after(self, slots: jax.Array, tokens: jax.Array, counts: jax.Array) -> "BanState":
        """Returns the state once each sequence has gained the first `counts` of its row of `tokens`."""
        recent = _shifted(self.recent[slots], tokens, counts)
        return self._replace(recent=self.recent.at[slots].set(recent, mode="drop"))


@dataclasses.dataclass(frozen=True)
class Bans:
    """An engine's bans, which are part of its compiled steps. Without any, they cost nothing."""

    always: tuple[int, ...] = ()
    first: tuple[int, ...] = ()  # Banned as an answer's first token.
    phrases: tuple[tuple[int, ...], ...] = ()  # The last token is banned after the others, in the prompt or not.

    def allocate(self, slots: int) -> BanState | None:
        """Returns an empty state, or None if no ban depends on a sequence's tokens."""
        if not (self.first or self.phrases):
            return None
        return BanState(jnp.zeros(slots, jnp.int32), jnp.full((slots, self._width), NO_TOKEN, jnp.int32))

    def row_of(self, tokens: Sequence[int], prompt_len: int) -> BanState:
        """Returns, on the host, the state of a sequence that holds `tokens`."""
        return BanState(np.int32(prompt_len), self._right_aligned(tokens))

    def state_of_prompts(self, tokens: jax.Array, lengths: jax.Array) -> BanState | None:
        """Returns a state with a slot for each row of `tokens`, which is padded on the right."""
        state = self.allocate(len(tokens))
        return None if state is None else BanState(lengths, _shifted(state.recent, tokens, lengths))

    def processor(
        self, state: BanState | None, slots: jax.Array, lengths: jax.Array, drafts: jax.Array | None = None
    ) -> Callable[[jax.Array], jax.Array] | None:
        """Returns a function that sets these rows' banned logits to minus infinity, or None if nothing is banned.

        `drafts`, `[rows, n]` and padded on the right with -1, are tokens that follow those in the state.
        """
        if state is None and not self.always:
            return None

        def apply(logits: jax.Array) -> jax.Array:
            vocab = logits.shape[1]
            banned: Any = np.isin(np.arange(vocab), self.always)[None]
            if state is not None and self.first:
                is_first = lengths == state.prompt_lens[slots]
                banned = banned | (is_first[:, None] & np.isin(np.arange(vocab), self.first)[None])
            logits = jnp.where(banned, -jnp.inf, logits)
            if state is None or not self.phrases:
                return logits
            recent = state.recent[slots]
            if drafts is not None:
                recent = _shifted(recent, drafts, (drafts >= 0).sum(axis=1))
            beginnings = np.stack([self._right_aligned(phrase[:-1]) for phrase in self.phrases])[None]
            begun = ((recent[:, None] == beginnings) | (beginnings == NO_TOKEN)).all(axis=2)
            endings = jnp.where(begun, np.array([[phrase[-1] for phrase in self.phrases]], np.int32), vocab)
            return logits.at[jnp.arange(len(logits))[:, None], endings].set(-jnp.inf, mode="drop")

        return apply

    @property
    def _width(self) -> int:
        """How many of a sequence's latest tokens the phrases are matched against."""
        return max((len(phrase) - 1 for phrase in self.phrases), default=1)

    def _right_aligned(self, tokens: Sequence[int]) -> np.ndarray:
        """Returns the last `_width` of `tokens`, padded on the left with NO_TOKEN."""
        latest = list(tokens[-self._width :])
        return np.array([NO_TOKEN] * (self._width - len(latest)) + latest, np.int32)


def _shifted(recent: jax.Array, tokens: jax.Array, counts: jax.Array) -> jax.Array:
    """Returns the latest tokens of each row after the first `counts` of `tokens` are appended."""
    columns = counts[:, None].astype(jnp.int32) + jnp.arange(recent.shape[1], dtype=jnp.int32)[None]
    return take(jnp.concatenate([recent, tokens], axis=1), columns)
