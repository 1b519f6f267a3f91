"""The one step: n new tokens after c cached ones, for prompts and decoding alike."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.adjustments import Adjustments
from transom.engine.attention_plan import AttentionPlan
from transom.engine.sampling import Samples, Settings, sample
from transom.engine.step_input import FROM_STATE, StepInput
from transom.kvcache import allocate_pages, rotate_and_write
from transom.kvcache.layout import KVLayout
from transom.models import CausalLM
from transom.models.layers import AttentionSpec
from transom.pallas_kernels import paged_attention
from transom.pallas_kernels.masks import token_positions
from transom.pallas_kernels.storage import Pages, storage_dtype

Cache = list[tuple[Pages, Pages]]  # The pool's pairs of K and V arrays.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepConfig:
    """What is the same in every step of an engine."""

    attention: AttentionPlan
    processed: bool  # Report log-probabilities of the distribution that was sampled.

    @property
    def layout(self) -> KVLayout:
        return self.attention.layout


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
    cache, plan = list(cache), config.attention
    cu_q_lens = None if decode else inputs.cu_q_lens
    seq, positions = token_positions(len(inputs.tokens), inputs.lengths, cu_q_lens)
    tokens = jnp.where(inputs.tokens == FROM_STATE, state.last_tokens[inputs.slots[seq]], inputs.tokens)

    def attend(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        group, pair = plan.layout.places[spec.layer]
        table, lens = inputs.page_tables[group], inputs.kv_lens[group]
        window, sink_tokens = plan.layout.groups[group]
        rope, sink_q = dataclasses.replace(spec.rope, exact=plan.endless), None
        if window and sink_tokens:
            # Keys keep their first rotation. To the sinks, a query stands where it would if the gap were closed.
            sink_q = rope.queries(q, jnp.minimum(positions, sink_tokens + window - 1))
        rows, offsets, backend = (table, lens, cu_q_lens), inputs.lengths - lens, plan.choice.backend
        q, k_pages, v_pages = rotate_and_write(
            q, k, v, *cache[pair], *rows, rope=rope, position_offsets=offsets, backend=backend
        )
        cache[pair] = k_pages, v_pages
        options: dict[str, Any] = {"scale": spec.scale, "window": window, "sink_tokens": sink_tokens}
        return paged_attention(q, k_pages, v_pages, *rows, sink_q=sink_q, backend=backend, **options)

    hidden = model.hidden_states(tokens, attend)
    logits = model.logits(hidden if decode else hidden[inputs.cu_q_lens[1:] - 1])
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
