"""Keeps a proposer's state up to date with its sequences, through prefill, plain decoding and verification."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.api.config import StepKind
from transom.engine.forward.context import PagedContext
from transom.engine.forward.inputs import FROM_STATE, StepInput, cumulative_lengths
from transom.engine.forward.step import DecodeState, StepConfig, StepOutput, decode_steps, step
from transom.engine.speculative.proposer import Proposer, proposer_spec
from transom.kvcache.cache import Cache
from transom.models import CausalLM
from transom.pallas_kernels.linear.api import padded_tokens
from transom.pallas_kernels.ragged import token_positions
from transom.pallas_kernels.target import Target
from transom.pallas_kernels.topk import take

Arrays = TypeVar("Arrays")


class DraftState(NamedTuple):
    """The part of the decode state from which the next drafts are made."""

    lengths: jax.Array  # [slots]: tokens in the cache. While a round is unread, the host has only a bound on it.
    recent: jax.Array | None  # [slots, lookback], unless the last token is enough. It is set when a request starts.
    features: jax.Array | None  # [slots, size]
    partitions: jax.Array | None  # [slots], for a proposer that remembers. It too is set when a request starts.

    @classmethod
    def allocate(cls, model: CausalLM, proposer: Proposer, slots: int, max_len: int) -> "DraftState":
        """Returns an empty state. Both modules may hold shapes in place of arrays."""
        features = proposer_spec(model, proposer).result
        lookback = min(proposer.lookback, max_len)
        return cls(
            lengths=jnp.zeros(slots, jnp.int32),
            recent=jnp.full((slots, lookback), -1, jnp.int32) if lookback > 1 else None,
            features=None if features is None else jnp.zeros((slots, features.shape[1]), features.dtype),
            partitions=jnp.zeros(slots, jnp.int32) if proposer.remembers else None,
        )

    @classmethod
    def of_prompts(
        cls, model: CausalLM, proposer: Proposer, tokens: jax.Array, lengths: jax.Array, max_len: int
    ) -> "DraftState":
        """Returns a state with a slot for each row of `tokens`, which is padded on the right."""
        state = cls.allocate(model, proposer, len(tokens), max_len)
        return state._appended(jnp.arange(len(tokens)), tokens, lengths)

    def _appended(self, slots: jax.Array, tokens: jax.Array, counts: jax.Array) -> "DraftState":
        """Returns the state once each sequence has gained the first `counts` of its row of `tokens`."""
        recent = self.recent
        if recent is None:
            return self
        joined = jnp.concatenate([recent[slots], tokens], axis=1)
        rows = jax.vmap(lambda row, count: lax.dynamic_slice_in_dim(row, count, recent.shape[1]))(joined, counts)
        return self._replace(recent=recent.at[slots].set(rows, mode="drop"))


def resolve_unread(state: DecodeState, inputs: StepInput, kind: StepKind) -> tuple[StepInput, jax.Array]:
    """Fills in the tokens that the host has not read yet, and the true lengths of their sequences.

    Until it reads a round, the host does not know how many drafts were accepted. Returns the corrected inputs, and how
    many tokens of each sequence are in the KV cache.
    """
    counts = jnp.diff(inputs.cu_q_lens)
    nowhere = len(inputs.tokens)  # Writes to this index are dropped.
    starts = inputs.cu_q_lens[:-1] if kind.takes_prompts else jnp.arange(len(counts))
    first = jnp.where(counts > 0, starts, nowhere)
    unread = inputs.tokens.at[first].get(mode="fill", fill_value=0) == FROM_STATE
    cached = jnp.where(unread, state.drafts.lengths[inputs.slots], inputs.lengths - counts)
    tokens = inputs.tokens.at[jnp.where(unread, first, nowhere)].set(state.last_tokens[inputs.slots], mode="drop")
    return inputs.ending_at(cached + counts)._replace(tokens=tokens), cached


def tracked_prefill(
    model: CausalLM, proposer: Proposer, cache: Cache, state: DecodeState, inputs: StepInput, *, config: StepConfig
) -> tuple[Cache, DecodeState, StepOutput]:
    """Runs a prefill step without drafts, and then the proposer over its tokens."""
    inputs, _ = resolve_unread(state, inputs, StepKind.PREFILL)
    cache, state, output = step(model, cache, state, inputs, config=config, kind=StepKind.PREFILL)
    sampled, gained = output.samples.tokens[:, None], (inputs.following == FROM_STATE).astype(jnp.int32)
    return *observe_prefill(model, proposer, cache, state, inputs, sampled, gained, output.features, config), output


def observe_prefill(
    model: CausalLM,
    proposer: Proposer,
    cache: Cache,
    state: DecodeState,
    inputs: StepInput,
    sampled: jax.Array,
    gained: jax.Array,
    features: jax.Array | None,
    config: StepConfig,
) -> tuple[Cache, DecodeState]:
    """Runs the proposer over the tokens of `inputs`. Each sequence has `gained` the first of its row of `sampled`."""
    last = jnp.where(inputs.lengths > 0, inputs.cu_q_lens[1:] - 1, len(inputs.tokens))
    after_last = jnp.where(gained > 0, take(sampled, gained - 1), inputs.following)
    following = jnp.roll(inputs.tokens, -1).at[last].set(after_last, mode="drop")
    cache, state = _observe(model, proposer, cache, state, inputs, following, features, config, None)
    return cache, state._replace(drafts=state.drafts._appended(inputs.slots, sampled, gained))


def tracked_decode_steps(
    model: CausalLM,
    proposer: Proposer,
    cache: Cache,
    state: DecodeState,
    inputs: StepInput,
    *,
    config: StepConfig,
    count: int,
) -> tuple[Cache, DecodeState, StepOutput]:
    """Runs `count` steps of plain decoding. The proposer then sees all in one pass, which makes backing off cheap."""
    inputs, _ = resolve_unread(state, inputs, StepKind.DECODE)
    cache, state, outputs = decode_steps(model, cache, state, inputs, config=config, count=count)
    features = None if outputs.features is None else outputs.features.swapaxes(0, 1)
    cache, state = observe_answers(model, proposer, cache, state, inputs, outputs.samples.tokens.T, features, config)
    return cache, state, outputs


def observe_answers(
    model: CausalLM,
    proposer: Proposer,
    cache: Cache,
    state: DecodeState,
    inputs: StepInput,
    sampled: jax.Array,
    features: jax.Array | None,
    config: StepConfig,
) -> tuple[Cache, DecodeState]:
    """Runs the proposer over the tokens that decoding or verification has just added.

    Each sequence has fed its entry of `inputs.tokens` and then its own samples, as many tokens as `cu_q_lens` says.
    `sampled` is `[seqs, width]`.
    """
    counts = jnp.diff(inputs.cu_q_lens)
    fed = jnp.concatenate([inputs.tokens[:, None], sampled[:, :-1]], axis=1)
    tokens, following, features = flatten_rows((fed, sampled, features), counts, config.target)
    flat = inputs._replace(tokens=tokens)
    cache, state = _observe(model, proposer, cache, state, flat, following, features, config, sampled.shape[1])
    return cache, state._replace(drafts=state.drafts._appended(inputs.slots, sampled, counts))


def flatten_rows(arrays: Arrays, counts: jax.Array, target: Target) -> Arrays:
    """Packs the first `counts` entries of each row of `[seqs, width, ...]` arrays onto a padded, flat token axis."""
    seqs, width = jax.tree.leaves(arrays)[0].shape[:2]
    seq, index = token_positions(padded_tokens(seqs * width, target), counts, cumulative_lengths(counts))
    return jax.tree.map(lambda rows: rows[seq, jnp.maximum(index, 0)], arrays)


def _observe(
    model: CausalLM,
    proposer: Proposer,
    cache: Cache,
    state: DecodeState,
    inputs: StepInput,
    following: jax.Array,
    features: jax.Array | None,
    config: StepConfig,
    longest: int | None,
) -> tuple[Cache, DecodeState]:
    """Runs the proposer's layers over `inputs`, and stores each sequence's length and last features.

    `longest` is the most new tokens that a sequence has, or None in a prefill.
    """
    cache = cache.copy()
    kind = StepKind.PREFILL if longest is None else StepKind.EXTEND
    context = PagedContext(cache, config.attention.for_draft or config.attention, inputs, kind, longest=longest)
    with jax.named_scope("draft_extend"):
        seen = proposer.observe_tokens(model, inputs.tokens, following, features, context.attend)
    drafts = state.drafts._replace(lengths=state.drafts.lengths.at[inputs.slots].set(inputs.lengths, mode="drop"))
    if seen is not None:
        last = seen[inputs.cu_q_lens[1:] - 1]
        drafts = drafts._replace(features=drafts.features.at[inputs.slots].set(last, mode="drop"))
    return cache, state._replace(drafts=drafts)
