"""A round of speculation: draft, verify every draft in one pass of the model, and accept the path that it draws."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.engine.api.config import StepKind
from transom.engine.forward.context import PagedContext
from transom.engine.forward.inputs import StepInput, cumulative_lengths
from transom.engine.forward.split_heads import KVPages, on_local_pages
from transom.engine.forward.step import DecodeState, StepConfig, tapped_features, with_chosen_adapters
from transom.engine.sampling.sampler import Samples, sample
from transom.engine.speculative.proposer import DraftContext, Proposer
from transom.engine.speculative.state import flatten_rows, observe_answers, resolve_unread
from transom.engine.speculative.tree import Tree
from transom.kvcache.cache import Cache
from transom.kvcache.layout import Place
from transom.kvcache.pages import move_tokens
from transom.models.causal_lm import CausalLM, float_logits
from transom.models.context import scoped
from transom.pallas_kernels.ragged import token_positions
from transom.pallas_kernels.topk import take


class VerifyOutput(NamedTuple):
    """What a round yields for each sequence."""

    samples: Samples  # [seqs, longest, ...]: the accepted drafts, and one more token.
    counts: jax.Array  # [seqs]: how many of those there are.
    drafted: jax.Array  # [seqs]: how many drafts the proposer made.


def run_round(
    model: CausalLM, proposer: Proposer, cache: Cache, state: DecodeState, inputs: StepInput, *, config: StepConfig
) -> tuple[Cache, DecodeState, VerifyOutput]:
    """Runs one round for each sequence, from its last token in the decode state. Rows of length 0 are padding.

    A sequence's pages must have room for the whole tree.
    """
    cache = cache.copy()
    tree = Tree(tuple(proposer.parents))
    live = inputs.lengths > 0
    cached = state.drafts.lengths[inputs.slots]
    roots = state.last_tokens[inputs.slots]

    def feeding(counts: jax.Array | int) -> StepInput:
        """Returns the inputs of a pass in which each sequence has `counts` new tokens, from its root on."""
        counts = jnp.where(live, counts, 0)
        extended = inputs.ending_at(jnp.where(live, cached + counts, 0))
        return extended._replace(tokens=roots, cu_q_lens=cumulative_lengths(counts))

    drafts = propose(model, proposer, cache, state, feeding(1), config)
    sink_tokens = max(group.sink_tokens for group in config.layout.groups)
    if tree.branches and sink_tokens:  # Attention knows sink tokens by their index, which in a tree is not the depth.
        drafts = jnp.where(cached[:, None] < sink_tokens, -1, drafts)
    tokens = jnp.concatenate([roots[:, None], drafts], axis=1)
    # A missing draft is fed as the root, which the model takes anyway, since a value that is not finite would spread.
    fed = jnp.where(tokens < 0, roots[:, None], tokens)
    states, context = _run_model(model, cache, fed, feeding(tree.nodes), tree, config)
    drawn = sample_nodes(float_logits(model, states[-1]), tokens, state, feeding(1), tree, config)

    with jax.named_scope("accept"):
        path, counts = tree.accept(tokens, drawn.tokens)
        accepted = feeding(counts)
        samples = Samples._make(take(field, path) for field in drawn)
        counts = jnp.diff(accepted.cu_q_lens)  # Now 0 for padding.
        state, before_halt = with_answers(state, inputs.slots, samples.tokens, counts)
        context.keep(before_halt)
        if tree.branches:
            _compact(cache, config.attention.places, feeding(1), path, counts)
    features = tapped_features(states, config)
    features = None if features is None else take(features.reshape(*tokens.shape, -1), path)
    cache, state = observe_answers(model, proposer, cache, state, accepted, samples.tokens, features, config)
    return cache, state, VerifyOutput(samples, counts, (drafts >= 0).sum(axis=1, dtype=jnp.int32))


def run_rounds(
    model: CausalLM,
    proposer: Proposer,
    cache: Cache,
    state: DecodeState,
    inputs: StepInput,
    *,
    config: StepConfig,
    count: int,
) -> tuple[Cache, DecodeState, VerifyOutput]:
    """Runs `count` rounds, starting from the tokens in `inputs`. The output gains a first axis, of rounds."""
    inputs, cached = resolve_unread(state, inputs, StepKind.VERIFY)
    drafts = state.drafts._replace(lengths=state.drafts.lengths.at[inputs.slots].set(cached, mode="drop"))
    last_tokens = state.last_tokens.at[inputs.slots].set(inputs.tokens, mode="drop")
    state = state._replace(last_tokens=last_tokens, drafts=drafts)

    def one_round(carry: tuple[Cache, DecodeState], _: None) -> tuple[tuple[Cache, DecodeState], VerifyOutput]:
        cache, state, output = run_round(model, proposer, *carry, inputs, config=config)
        return (cache, state), output

    (cache, state), outputs = lax.scan(one_round, (cache, state), length=count, unroll=count == 1)
    return cache, state, outputs


@scoped("draft")
def propose(
    model: CausalLM, proposer: Proposer, cache: Cache, state: DecodeState, root: StepInput, config: StepConfig
) -> jax.Array:
    """Returns the proposer's drafts, checked, with -1 in place of any id outside the vocabulary."""
    _, recent, features, partitions = state.drafts
    context = DraftContext(
        target=model,
        tokens=root.tokens[:, None] if recent is None else recent[root.slots],
        lengths=root.lengths,
        features=None if features is None else features[root.slots],
        partitions=jnp.zeros_like(root.slots) if partitions is None else partitions[root.slots],
        _inputs=root,
        _logits_state=state.logits_state,
        _cache=cache,
        _plan=config.attention.for_draft,
        _kernel_target=config.target,
    )
    drafts = jnp.asarray(proposer.propose(context))
    shape = len(root.slots), len(proposer.parents)
    if drafts.shape != shape or not jnp.issubdtype(drafts.dtype, jnp.integer):
        raise ValueError(
            f"{type(proposer).__name__}.propose must return integers of shape {list(shape)}, "
            f"got {drafts.dtype}{list(drafts.shape)}"
        )
    drafts = drafts.astype(jnp.int32)
    return jnp.where((drafts >= 0) & (drafts < model.vocab_size), drafts, -1)


@scoped("verify")
def _run_model(
    model: CausalLM, cache: Cache, tokens: jax.Array, inputs: StepInput, tree: Tree, config: StepConfig
) -> tuple[list[jax.Array], PagedContext]:
    """Runs the model over every node, and returns its hidden states, with `tree.nodes` rows for each sequence.

    Keys and values are stored in the order of the nodes.
    """
    flat = flatten_rows(tokens, jnp.diff(inputs.cu_q_lens), config.target)
    mask = jnp.asarray(tree.mask[np.arange(len(flat)) % tree.nodes])  # A sequence has all of its nodes or none.
    context = PagedContext(cache, config.attention, inputs, StepKind.VERIFY, longest=tree.nodes, tree_mask=mask)
    seq, _ = token_positions(len(flat), inputs.lengths, inputs.cu_q_lens)
    adapted = with_chosen_adapters(model, inputs, seq, config)
    states = adapted.hidden_states(flat, context.attend)
    rows = (inputs.cu_q_lens[:-1, None] + jnp.arange(tree.nodes, dtype=jnp.int32)[None]).reshape(-1)
    return [each[rows] for each in states], context


@scoped("sample")
def sample_nodes(
    logits: jax.Array, tokens: jax.Array, state: DecodeState, root: StepInput, tree: Tree, config: StepConfig
) -> Samples:
    """Returns what plain decoding would draw after each node, with the same random numbers, as `[seqs, nodes, ...]`."""
    per_sequence = root.slots, root.keys, root.settings
    slots, keys, settings = jax.tree.map(lambda each: jnp.repeat(each, tree.nodes, axis=0), per_sequence)
    lengths = (root.lengths[:, None] + tree.depths[None]).reshape(-1)
    on_path = np.arange(1, tree.longest)[None] <= tree.depths[:, None]
    drafts = jnp.where(on_path[None], tokens[:, tree.paths[:, 1:]], -1).reshape(tokens.size, -1)
    adjust = state.logits_state and state.logits_state.processor(slots, lengths, settings, drafts)
    ban = config.bans.processor(state.bans, slots, lengths, drafts)
    samples = sample(
        logits, settings, keys, lengths, target=config.target, ban=ban, adjust=adjust, processed=config.processed
    )
    return Samples._make(field.reshape(*tokens.shape, *field.shape[1:]) for field in samples)


def with_answers(
    state: DecodeState, slots: jax.Array, tokens: jax.Array, counts: jax.Array
) -> tuple[DecodeState, jax.Array]:
    """Returns the decode state once each sequence has gained the first `counts` of its row of `tokens`.

    The second result is how many of those were drawn before the sequence halted.
    """
    halts, before_halt = state.halts.after(slots, tokens, counts) if state.halts else (None, counts)
    gained = jnp.arange(tokens.shape[1])[None] < counts[:, None]
    state = state._replace(
        last_tokens=state.last_tokens.at[slots].set(take(tokens, counts - 1), mode="drop"),
        logits_state=state.logits_state and state.logits_state.after(slots[:, None], tokens, gained),
        bans=state.bans and state.bans.after(slots, tokens, counts),
        halts=halts,
    )
    return state, before_halt


def _compact(cache: Cache, places: tuple[Place, ...], root: StepInput, path: jax.Array, counts: jax.Array) -> None:
    """Moves the accepted nodes' keys and values up behind the root. They were rotated by depth, so they fit there."""
    depth = jnp.arange(1, path.shape[1], dtype=jnp.int32)[None]
    for place in dict.fromkeys(places):  # Layers that share keys and values have one place.
        root_index = root.kv_lens[place.group][:, None] - 1
        sources = root_index + path[:, 1:]
        targets = jnp.where(depth < counts[:, None], root_index + depth, -1)
        on_local_pages(cache, place, _move, heads=None, shared=(place.page_table(root.page_tables), sources, targets))


def _move(pages: KVPages, heads: None, moves: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[KVPages, None]:
    k_pages, v_pages = pages
    return (move_tokens(k_pages, *moves), move_tokens(v_pages, *moves)), None
