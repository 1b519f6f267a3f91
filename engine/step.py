"""The one step: n new tokens after c cached ones, for prompts and decoding alike."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.adjustments import Adjustments
from transom.engine.sampling import Samples, Settings, sample
from transom.engine.step_input import FROM_STATE, StepInput
from transom.kvcache import allocate_pages
from transom.kvcache.layout import KVLayout
from transom.kvcache.pages import token_positions, write_pages
from transom.models import CausalLM
from transom.models.layers import AttentionSpec
from transom.pallas_kernels import paged_attention
from transom.pallas_kernels.storage import storage_dtype

Cache = list[tuple[jax.Array, jax.Array]]  # The pool's pairs of K and V arrays.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepConfig:
    """What is the same in every step of an engine."""

    layout: KVLayout
    backend: str  # For sequences that feed one token.
    processed: bool  # Report log-probabilities of the distribution that was sampled.


class DecodeState(NamedTuple):
    """What stays on the device, so that a step can be launched before the last one is read."""

    last_tokens: jax.Array  # [slots]
    adjustments: Adjustments | None


class StepOutput(NamedTuple):
    samples: Samples
    hidden: jax.Array  # [tokens, width], for scoring.


def allocate_cache(layout: KVLayout, num_pages: int, platform: str) -> Cache:
    geometry: dict[str, Any] = {"kv_heads": layout.kv_heads, "page_size": layout.page_size, "head_dim": layout.head_dim}
    dtype = storage_dtype(layout.dtype, platform)
    return [allocate_pages(num_pages, **geometry, dtype=dtype) for _ in range(layout.num_pairs)]


def step(
    model: CausalLM, cache: Cache, state: DecodeState, inputs: StepInput, *, config: StepConfig, decode: bool
) -> tuple[Cache, DecodeState, StepOutput]:
    """Feeds each sequence's new tokens, one each if `decode`, stores their keys and values, and samples."""
    cache = list(cache)
    cu_q_lens = None if decode else inputs.cu_q_lens
    seq, positions = token_positions(len(inputs.tokens), inputs.lengths, cu_q_lens)
    tokens = jnp.where(inputs.tokens == FROM_STATE, state.last_tokens[inputs.slots[seq]], inputs.tokens)
    last = inputs.cu_q_lens[1:] - 1
    single = jnp.diff(inputs.cu_q_lens) == 1

    def attend(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        group, pair = config.layout.places[spec.layer]
        table, lens = inputs.page_tables[group], inputs.kv_lens[group]
        cache[pair] = write_pages(k, v, *cache[pair], table, lens, cu_q_lens)
        attention = functools.partial(paged_attention, scale=spec.scale, window=spec.window)
        if decode:
            return attention(q, *cache[pair], table, lens, backend=config.backend)
        if config.backend == "xla":
            return attention(q, *cache[pair], table, lens, cu_q_lens, backend="xla")
        # The Mosaic kernel takes the sequences that are decoding. A length of 0 hides a sequence from a call.
        prompts = attention(q, *cache[pair], table, jnp.where(single, 0, lens), cu_q_lens, backend="xla")
        decodes = attention(q[last], *cache[pair], table, jnp.where(single, lens, 0), backend=config.backend)
        return jnp.where(single[seq, None, None], decodes[seq], prompts)

    hidden = model.hidden_states(tokens, positions, attend)
    logits = model.logits(hidden if decode else hidden[last])
    settings, adjustments, adjust = Settings._make(inputs.settings), state.adjustments, None
    if adjustments is not None:
        adjust = functools.partial(adjustments.apply, slots=inputs.slots, lengths=inputs.lengths, settings=settings)
    samples = sample(logits, settings, inputs.keys, inputs.lengths, adjust=adjust, processed=config.processed)
    if adjustments is not None:
        adjustments = adjustments.after(inputs.slots, samples.tokens, inputs.counted)
    last_tokens = state.last_tokens.at[inputs.slots].set(samples.tokens, mode="drop")
    return cache, DecodeState(last_tokens, adjustments), StepOutput(samples, hidden)


def decode_steps(
    model: CausalLM, cache: Cache, state: DecodeState, inputs: StepInput, *, config: StepConfig, count: int
) -> tuple[Cache, DecodeState, Samples]:
    """`count` decode steps, of which a sequence joins as many as `cu_q_lens` gives it. Samples gain a first axis.

    The count is static because a GPU would have to ask the host about any other after each step.
    """

    def one(carry: tuple[Cache, DecodeState], index: jax.Array) -> tuple[tuple[Cache, DecodeState], Samples]:
        ahead = jnp.diff(inputs.cu_q_lens) - 1 - index
        now = inputs._replace(
            tokens=jnp.where(index == 0, inputs.tokens, FROM_STATE),
            slots=jnp.where(ahead >= 0, inputs.slots, len(state.last_tokens)),
            lengths=jnp.where(ahead >= 0, inputs.lengths - ahead, 0),
            kv_lens=jnp.where(ahead[None] >= 0, inputs.kv_lens - ahead[None], 0),
        )
        new_cache, new_state, output = step(model, *carry, now, config=config, decode=True)
        return (new_cache, new_state), output.samples

    (cache, state), samples = lax.scan(one, (cache, state), jnp.arange(count, dtype=jnp.int32), unroll=count == 1)
    return cache, state, samples
