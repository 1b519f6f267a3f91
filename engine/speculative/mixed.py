"""A mixed step: a prefill step in which the decoding sequences also run a round of speculation, on a chain of drafts.

Every row is sampled as a chain. A prompt's row has its last token as the root, and no drafts.
"""

import jax
import jax.numpy as jnp

from transom.engine.api.config import StepKind
from transom.engine.forward.context import PagedContext
from transom.engine.forward.inputs import FROM_STATE, StepInput, cumulative_lengths
from transom.engine.forward.step import DecodeState, StepConfig, tapped_features, with_chosen_adapters
from transom.engine.speculative.proposer import Proposer
from transom.engine.speculative.state import observe_prefill, resolve_unread
from transom.engine.speculative.tree import Tree
from transom.engine.speculative.verifier import VerifyOutput, propose, sample_nodes, with_answers
from transom.kvcache.cache import Cache
from transom.models.causal_lm import CausalLM, float_logits
from transom.pallas_kernels.ragged import token_positions


def mixed_step(
    model: CausalLM, proposer: Proposer, cache: Cache, state: DecodeState, inputs: StepInput, *, config: StepConfig
) -> tuple[Cache, DecodeState, VerifyOutput]:
    """Runs one step. A sequence drafts if `inputs.tokens` has FROM_STATE in the places that follow its first token."""
    cache = cache.copy()
    chain = Tree(tuple(proposer.parents))
    num_tokens = len(inputs.tokens)
    starts, sizes = inputs.cu_q_lens[:-1], jnp.diff(inputs.cu_q_lens)
    drafting = (sizes > 1) & (inputs.tokens[starts + 1] == FROM_STATE)
    inputs, cached = resolve_unread(state, inputs, StepKind.MIXED)
    to_root = jnp.where(drafting, 1, sizes)  # Each row's tokens, up to and including its root.
    nodes = (starts + to_root - 1)[:, None] + jnp.arange(chain.nodes, dtype=jnp.int32)[None]
    roots = inputs.tokens[nodes[:, 0]]

    rooted = inputs.ending_at(jnp.where(drafting, cached + 1, 0))
    rooted = rooted._replace(tokens=roots, cu_q_lens=cumulative_lengths(drafting.astype(jnp.int32)))
    drafts = jnp.where(drafting[:, None], propose(model, proposer, cache, state, rooted, config), -1)
    places = jnp.where(drafting[:, None], nodes[:, 1:], num_tokens)
    fed = inputs.tokens.at[places].set(jnp.where(drafts < 0, roots[:, None], drafts), mode="drop")

    halted = state.halts.halted[inputs.slots] if state.halts else None
    context = PagedContext(
        cache, config.attention, inputs, StepKind.MIXED, longest=chain.nodes, halted=halted, drafting=drafting
    )
    seq, _ = token_positions(num_tokens, inputs.lengths, inputs.cu_q_lens)
    states = with_chosen_adapters(model, inputs, seq, config).hidden_states(fed, context.attend)
    tokens = jnp.concatenate([roots[:, None], drafts], axis=1)
    logits = float_logits(model, states[-1][nodes.ravel()])
    samples = sample_nodes(logits, tokens, state, inputs.ending_at(cached + to_root), chain, config)
    _, counts = chain.accept(tokens, samples.tokens)

    # A sample from the middle of a chunked prefill is thrown away.
    gained = jnp.where((sizes > 0) & (inputs.following == FROM_STATE), counts, 0)
    state, before_halt = with_answers(state, inputs.slots, samples.tokens, gained)
    context.keep(jnp.where(drafting, before_halt, 0))

    kept = jnp.where(drafting, counts, sizes)  # The proposer must not see the rejected drafts.
    accepted = inputs.ending_at(cached + kept)._replace(cu_q_lens=cumulative_lengths(kept))
    seq, index = token_positions(num_tokens, kept, accepted.cu_q_lens)
    sources = starts[seq] + jnp.maximum(index, 0)
    fed, features = jax.tree.map(lambda rows: rows[sources], (fed, tapped_features(states, config)))
    accepted = accepted._replace(tokens=fed)
    cache, state = observe_prefill(model, proposer, cache, state, accepted, samples.tokens, gained, features, config)
    return cache, state, VerifyOutput(samples, counts, (drafts >= 0).sum(axis=1, dtype=jnp.int32))
