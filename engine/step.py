"""The one jitted step: n new tokens after c cached ones, for prompts and decoding alike."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.sampling import sample
from transom.engine.step_input import FROM_STATE, Bucket, StepInput
from transom.kvcache.layout import KVLayout
from transom.kvcache.pages import token_positions, write_pages
from transom.models import CausalLM
from transom.models.layers import AttentionSpec
from transom.pallas_kernels import paged_attention

Cache = list[tuple[jax.Array, jax.Array]]  # The pool's pairs of K and V arrays.


class DecodeState(NamedTuple):
    """What stays on the device, so that a step can be launched before the last one is read."""

    last_tokens: jax.Array  # [slots]


class StepOutput(NamedTuple):
    samples: jax.Array  # [2, seqs] int32, for one transfer: token ids, and the bits of their log-probabilities.
    logits: jax.Array  # [seqs, vocab]. They do not leave the device.


Step = Callable[[list[jax.Array], Cache, DecodeState, Any], tuple[Cache, DecodeState, StepOutput]]


def step(
    model: CausalLM,
    cache: Cache,
    state: DecodeState,
    inputs: StepInput,
    *,
    layout: KVLayout,
    decode: bool,
    backend: str,
) -> tuple[Cache, DecodeState, StepOutput]:
    """Feeds each sequence's new tokens, stores their keys and values, and samples after its last one."""
    cache = list(cache)
    cu_q_lens = None if decode else inputs.cu_q_lens
    seq, positions = token_positions(len(inputs.tokens), inputs.lengths, cu_q_lens)
    tokens = jnp.where(inputs.tokens == FROM_STATE, state.last_tokens[inputs.slots[seq]], inputs.tokens)

    def attend(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        group, pair = layout.places[spec.layer]
        where = inputs.page_tables[group], inputs.kv_lens[group], cu_q_lens
        k_pages, v_pages = cache[pair]
        cache[pair] = k_pages, v_pages = write_pages(k, v, k_pages, v_pages, *where)
        return paged_attention(q, k_pages, v_pages, *where, scale=spec.scale, window=spec.window, backend=backend)

    hidden = model.hidden_states(tokens, positions, attend)
    logits = model.logits(hidden if decode else hidden[inputs.cu_q_lens[1:] - 1])
    temperatures = lax.bitcast_convert_type(inputs.temperatures, jnp.float32)
    sampled, logprobs = sample(logits, temperatures, lax.bitcast_convert_type(inputs.keys, jnp.uint32), inputs.lengths)
    state = DecodeState(state.last_tokens.at[inputs.slots].set(sampled, mode="drop"))
    return cache, state, StepOutput(jnp.stack([sampled, lax.bitcast_convert_type(logprobs, jnp.int32)]), logits)


@functools.lru_cache(maxsize=64)
def jitted_step(structure: Any, layout: KVLayout, bucket: Bucket, backend: str) -> Step:
    """`step` for one bucket, over the model's leaves: passing the module would cost milliseconds a call."""

    def transom_step(
        weights: list[jax.Array], cache: Cache, state: DecodeState, buffer: jax.Array
    ) -> tuple[Cache, DecodeState, StepOutput]:
        model = jax.tree.unflatten(structure, weights)
        return step(model, cache, state, bucket.unpack(buffer), layout=layout, decode=bucket.decode, backend=backend)

    return jax.jit(transom_step, donate_argnames=("cache", "state"))
