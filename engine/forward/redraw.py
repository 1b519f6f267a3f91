"""Draws a step's tokens again for the rows that need more than the step's own sampler, such as a grammar's mask.

A mask follows from the token before, which the host has not read when it launches a step. So the step runs as any
other does, while the host computes the masks, and this small program then replaces those rows' samples. It also serves
the filters and penalties that a temperature-only step has left out.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from transom.engine.api.constraint import MASK_BITS
from transom.engine.api.sampling_settings import SamplingSettings
from transom.engine.forward.step import DecodeState, StepConfig
from transom.engine.sampling.sampler import Samples, sample
from transom.pallas_kernels.topk import take


class RedrawInput(NamedTuple):
    """What the host sends for a redraw. A row that keeps the step's sample has length 0, and a slot out of range."""

    slots: Any  # [seqs], as are the next three, which `StepInput` describes.
    lengths: Any
    settings: SamplingSettings
    keys: Any
    reported_ids: Any  # [seqs, n]: the tokens to report in place of the likeliest, padded with -1.
    mask_numbers: Any  # [seqs]: each row's mask, counted through the next two fields, or -1 for none.
    first_masks: Any  # [n, words] int32: a bit for each token that may be drawn.
    further_masks: Any  # [seqs - n, words]


def redraw(
    state: DecodeState, logits: jax.Array, inputs: RedrawInput, config: StepConfig
) -> tuple[DecodeState, Samples]:
    """Samples under the masks, with the step's own random numbers, and records the tokens in the decode state."""
    slots = inputs.slots
    checkpoint_ban = config.bans.processor(state.bans, slots, inputs.lengths)

    def ban(logits: jax.Array) -> jax.Array:
        masks = jnp.concatenate([inputs.first_masks, inputs.further_masks])[inputs.mask_numbers]
        bits = masks[:, :, None] >> jnp.arange(MASK_BITS, dtype=jnp.int32)[None, None]
        allowed = (bits & 1).reshape(len(logits), -1)[:, : logits.shape[1]]
        is_banned = (allowed == 0) & (inputs.mask_numbers[:, None] >= 0)
        return jnp.where(is_banned, -jnp.inf, checkpoint_ban(logits) if checkpoint_ban else logits)

    samples = sample(
        logits,
        inputs.settings,
        inputs.keys,
        inputs.lengths,
        target=config.target,
        ban=ban,
        adjust=state.logits_state and state.logits_state.processor(slots, inputs.lengths, inputs.settings),
        processed=config.processed,
    )
    state = state.after(slots, samples.tokens, counted=inputs.lengths > 0)
    if state.drafts is not None and state.drafts.recent is not None:  # The proposer has seen the step's own sample.
        recent = state.drafts.recent.at[slots, -1].set(samples.tokens, mode="drop")
        state = state._replace(drafts=state.drafts._replace(recent=recent))
    return state, _reporting(samples, logits, inputs.reported_ids) if inputs.reported_ids.size else samples


def _reporting(samples: Samples, logits: jax.Array, ids: jax.Array) -> Samples:
    """Returns `samples` with the model's log-probabilities of `ids` in place of the likeliest, where given."""
    ids = ids[:, : samples.top_ids.shape[1]]
    normalizer = take(logits, samples.tokens) - samples.logprobs
    logprobs = jnp.where(ids >= 0, take(logits, jnp.maximum(ids, 0)) - normalizer[:, None], -jnp.inf)
    has_ids = ids[:, :1] >= 0
    return samples._replace(
        top_ids=jnp.where(has_ids, ids, samples.top_ids),
        top_logprobs=jnp.where(has_ids, logprobs, samples.top_logprobs),
    )
