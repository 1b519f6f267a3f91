"""The log-probabilities of given tokens under the distribution that the sampler draws from, with a gradient."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.api.sampling_settings import MAX_TOP, SamplingSettings
from transom.engine.sampling.sampler import MIN_TEMPERATURE, inverse_temperature, top_k_top_p_cutoff
from transom.models.sharding import Axes, on_each_device
from transom.pallas_kernels.invariant.arithmetic import divide, pinned, total
from transom.pallas_kernels.target import Target, invariant_target
from transom.pallas_kernels.topk import largest


def token_logprobs(
    logits: jax.Array, tokens: jax.Array, settings: SamplingSettings, target: Target, row_axes: Axes
) -> tuple[jax.Array, jax.Array]:
    """Returns the log-probability of each row's token, and each row's entropy, after the temperature and the filters.

    A token that the filters drop gets -inf and no gradient. Which tokens they keep counts as a constant.

    Args:
        logits: `[rows, vocab]` float32.
        tokens: `[rows]`.
        settings: `[rows]` arrays of `temperature`, and of `top_k` and `top_p` unless those are None.
        target: Where the pass runs.
        row_axes: The mesh axes over which the rows are split.
    """
    constant = lax.stop_gradient(logits)
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    greedy = settings.temperature < MIN_TEMPERATURE
    scale = pinned(1 / jnp.where(greedy, 1, settings.temperature))
    peak = constant.max(axis=1, keepdims=True)
    dropped = constant == -jnp.inf
    if settings.top_k is not None:
        # On a mesh, XLA would gather all the rows to sort any.
        find = on_each_device(functools.partial(_cutoff, target=target), jax.P(row_axes), jax.P(row_axes))
        dropped |= constant < find(constant, lax.stop_gradient(settings))[:, None]
    dropped |= greedy[:, None] & (ids != lax.argmax(constant, 1, jnp.int32)[:, None])
    scores = pinned(jnp.where(dropped, 0, logits - peak) * scale[:, None])
    weights = jnp.where(dropped, 0, pinned(jnp.exp(scores)))
    mass = total(weights)
    # A masked sum, unlike a gather, has a gradient that fuses with the softmax's, and suits a sharded vocabulary.
    chosen = jnp.where(ids == tokens[:, None], jnp.where(dropped, -jnp.inf, scores), 0).sum(axis=1)
    logprobs = jnp.where(chosen == -jnp.inf, -jnp.inf, chosen - pinned(jnp.log(mass)))
    return logprobs, pinned(jnp.log(mass)) - divide(total(pinned(weights * scores)), mass)


def tempered_logprobs(logits: jax.Array, temperatures: jax.Array) -> jax.Array:
    """Returns the log-probabilities of all tokens, for `[rows, vocab]` logits and `[rows, 1]` positive temperatures."""
    if not invariant_target():
        return jax.nn.log_softmax(logits / temperatures)
    # These are the sampler's steps, in its order.
    scores = pinned((logits - logits.max(axis=1, keepdims=True)) * inverse_temperature(temperatures))
    return scores - pinned(jnp.log(total(pinned(jnp.exp(scores)), keepdims=True)))


def _cutoff(logits: jax.Array, settings: SamplingSettings, *, target: Target) -> jax.Array:
    best, _ = largest(logits, min(MAX_TOP, logits.shape[1]))
    return top_k_top_p_cutoff(logits, best, logits, settings, target)
