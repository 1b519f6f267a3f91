"""Picks tokens from logits, with every setting an array."""

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.sampling_params import MAX_LOGPROBS


def sample(
    logits: jax.Array, temperatures: jax.Array, keys: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A token for each row of `logits`, and its log-probability before temperature.

    A row's draw depends on its key (`[rows, 2]` uint32) and its position, and not on its batch.
    """

    def gumbel(key: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    # Scaling the noise rather than the logits needs no division, and is greedy at temperature 0.
    tokens = lax.argmax(logits + temperatures[:, None] * jax.vmap(gumbel)(keys, positions), 1, jnp.int32)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
    return tokens, chosen - jax.nn.logsumexp(logits, axis=1)


@jax.jit
def top_logprobs(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-probabilities and ids of each row's likeliest tokens.

    It takes milliseconds, so it is a call of its own, made only for batches that want it.
    """
    values, ids = lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    return values - jax.nn.logsumexp(logits, axis=1, keepdims=True), ids
