"""The step: a forward pass over each sequence's new tokens, and then sampling. Prefill and decode share it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.api.config import StepKind
from transom.engine.api.loras import FIRST_LOADED_ID, OWN_ID
from transom.engine.forward.context import PagedContext
from transom.engine.forward.halts import Halts
from transom.engine.forward.inputs import FROM_STATE, StepInput
from transom.engine.forward.plan import AttentionPlan
from transom.engine.sampling.bans import Bans, BanState
from transom.engine.sampling.logits_processors import LogitsState
from transom.engine.sampling.sampler import Samples, sample
from transom.kvcache.cache import Cache
from transom.kvcache.layout import KVLayout
from transom.models.causal_lm import CausalLM, float_logits
from transom.models.layers.lora.bank import select_adapters
from transom.pallas_kernels.ragged import token_positions
from transom.pallas_kernels.target import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepConfig:
    """The static settings that every step of an engine is compiled with."""

    attention: AttentionPlan
    processed: bool  # Report log-probabilities of the distribution that was sampled.
    taps: tuple[int, ...] = ()  # The hidden states that a step returns as `features`.
    bans: Bans = dataclasses.field(default_factory=Bans)
    lora_rank: int = 0  # The width of each place in the bank of named adapters, if there is one.

    @property
    def layout(self) -> KVLayout:
        return self.attention.layout

    @property
    def target(self) -> Target:
        return self.attention.target


class DecodeState(NamedTuple):
    """The state of each sequence that stays on the device, so that a step can start before the last one is read."""

    last_tokens: jax.Array  # [slots]
    logits_state: LogitsState | None  # For logit biases and penalties.
    drafts: Any = None  # The caller's own state, which a step passes on untouched.
    bans: BanState | None = None  # If the bans depend on a sequence's tokens.
    halts: Halts | None = None  # If recurrent states are snapshotted.

    def after(self, slots: jax.Array, tokens: jax.Array, *, counted: jax.Array) -> "DecodeState":
        """Returns the state once `tokens` have been sampled. Only those that are `counted` become part of an answer."""
        return self._replace(
            logits_state=self.logits_state and self.logits_state.after(slots, tokens, counted),
            bans=self.bans and self.bans.after(slots, tokens[:, None], counted),
            halts=self.halts and self.halts.after(slots, tokens[:, None], counted.astype(jnp.int32))[0],
            last_tokens=self.last_tokens.at[slots].set(tokens, mode="drop"),
        )


class StepOutput(NamedTuple):
    """A step's samples, and the hidden states of all its tokens."""

    samples: Samples
    hidden: jax.Array  # [tokens, width], for scoring.
    features: jax.Array | None  # [tokens, taps * width]
    logits: jax.Array  # [seqs, vocab], for a redraw.


def tapped_features(states: Sequence[jax.Array], config: StepConfig) -> jax.Array | None:
    """Returns the hidden states that `config.taps` names, side by side, or None if it names none."""
    return jnp.concatenate([states[tap] for tap in config.taps], axis=1) if config.taps else None


def with_chosen_adapters(model: CausalLM, inputs: StepInput, seq: jax.Array, config: StepConfig) -> CausalLM:
    """Returns the model for a pass in which each token uses the LoRA adapter of its sequence, which `seq` gives."""
    if inputs.lora_ids is None:
        return model
    ids = inputs.lora_ids[seq]
    return select_adapters(model, ids == OWN_ID, ids - FIRST_LOADED_ID, config.lora_rank)


def step(
    model: CausalLM, cache: Cache, state: DecodeState, inputs: StepInput, *, config: StepConfig, kind: StepKind
) -> tuple[Cache, DecodeState, StepOutput]:
    """Feeds each sequence's new tokens, stores their keys and values, and samples. `kind` is PREFILL or DECODE."""
    is_decode = kind is StepKind.DECODE
    cache = cache.copy()
    seq, _ = token_positions(len(inputs.tokens), inputs.lengths, None if is_decode else inputs.cu_q_lens)
    tokens = jnp.where(inputs.tokens == FROM_STATE, state.last_tokens[inputs.slots[seq]], inputs.tokens)
    halted = state.halts.halted[inputs.slots] if state.halts else None
    context = PagedContext(cache, config.attention, inputs, kind, halted=halted)
    states = with_chosen_adapters(model, inputs, seq, config).hidden_states(tokens, context.attend)
    hidden = states[-1]
    logits = float_logits(model, hidden if is_decode else hidden[inputs.cu_q_lens[1:] - 1])

    adjust = state.logits_state and state.logits_state.processor(inputs.slots, inputs.lengths, inputs.settings)
    ban = config.bans.processor(state.bans, inputs.slots, inputs.lengths)
    with jax.named_scope("sample"):
        samples = sample(
            logits,
            inputs.settings,
            inputs.keys,
            inputs.lengths,
            target=config.target,
            ban=ban,
            adjust=adjust,
            processed=config.processed,
        )

    kept = inputs.following == FROM_STATE  # A sample from the middle of a chunked prefill is thrown away.
    if inputs.redrawn is not None:
        kept &= inputs.redrawn == 0
    state = state.after(inputs.slots, samples.tokens, counted=kept)
    return cache, state, StepOutput(samples, hidden, tapped_features(states, config), logits)


def decode_steps(
    model: CausalLM, cache: Cache, state: DecodeState, inputs: StepInput, *, config: StepConfig, count: int
) -> tuple[Cache, DecodeState, StepOutput]:
    """Runs `count` decode steps. Each sequence takes part in as many as `cu_q_lens` gives it tokens.

    `inputs` holds the lengths after the last step. The output gains a first axis, of steps. The count is
    static, because a GPU would have to consult the host after each step of a dynamic loop.
    """

    def one_step(carry: tuple[Cache, DecodeState], index: jax.Array) -> tuple[tuple[Cache, DecodeState], Any]:
        steps_left = jnp.diff(inputs.cu_q_lens) - 1 - index  # After this one. Below 0, the row is padding.
        now = inputs._replace(
            tokens=jnp.where(index == 0, inputs.tokens, FROM_STATE),
            slots=jnp.where(steps_left >= 0, inputs.slots, len(state.last_tokens)),
            lengths=jnp.where(steps_left >= 0, inputs.lengths - steps_left, 0),
            kv_lens=jnp.where(steps_left[None] >= 0, inputs.kv_lens - steps_left[None], 0),
        )
        new_cache, new_state, output = step(model, *carry, now, config=config, kind=StepKind.DECODE)
        return (new_cache, new_state), output

    indices = jnp.arange(count, dtype=jnp.int32)
    (cache, state), outputs = lax.scan(one_step, (cache, state), indices, unroll=count == 1)
    return cache, state, outputs
