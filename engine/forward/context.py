"""The forward context of a step: attention and recurrence over the paged KV cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transom.engine.api.config import StepKind
from transom.engine.forward.inputs import StepInput
from transom.engine.forward.plan import AttentionPlan
from transom.engine.forward.split_heads import HeadSplit, KVPages, on_local_pages
from transom.kvcache import rotate_and_write, write_pages
from transom.kvcache.cache import Cache
from transom.models.attend import AttentionCall, AttentionSpec
from transom.models.context import ForwardContext
from transom.models.sharding import gathered, splitting
from transom.pallas_kernels import QKNorm, Rope, paged_attention
from transom.pallas_kernels.ragged import depth_positions, token_positions, tree_skips
from transom.pallas_kernels.ssm.api import Accept, scan, scan_drafts
from transom.pallas_kernels.ssm.recurrence import Recurrence, Runs, State
from transom.pallas_kernels.target import Target


class _Heads(NamedTuple):
    """The inputs of an attention layer that tensor parallelism splits. The second axis of each is heads."""

    q: jax.Array
    kv: tuple[jax.Array, jax.Array] | None  # None if the layer reads an earlier layer's keys and values.
    per_head: dict[str, jax.Array | None]  # `sinks` and `alibi_slopes`, each `[1, heads]`.


class _Sequences(NamedTuple):
    """The inputs of an attention layer that describe its sequences. Every device has all of them."""

    page_table: jax.Array
    kv_lens: jax.Array
    cu_q_lens: jax.Array | None
    lengths: jax.Array  # More than `kv_lens` once a sliding window has dropped pages.
    tree_mask: jax.Array | None

    @property
    def paging(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The arguments that follow the pages in a call of `paged_attention` or of a KV write."""
        return self.page_table, self.kv_lens, self.cu_q_lens

    def positions(self, num_tokens: int) -> jax.Array:
        return _positions(num_tokens, self.lengths, self.cu_q_lens, self.tree_mask)


def _positions(
    num_tokens: int, lengths: jax.Array, cu_q_lens: jax.Array | None, tree_mask: jax.Array | None
) -> jax.Array:
    """Returns each new token's position. Under a tree mask, it follows the token's depth in the tree."""
    _, positions = token_positions(num_tokens, lengths, cu_q_lens)
    if tree_mask is None or cu_q_lens is None:
        return positions
    return depth_positions(positions, tree_skips(tree_mask, cu_q_lens))


def with_separate_decode(
    attention: Callable[..., jax.Array], q: jax.Array, *args: Any, sink_q: jax.Array | None
) -> jax.Array:
    """Runs a mixed batch as two calls of `attention`: one for the sequences that decode, and one for the rest.

    Only the decode kernel reads 8-bit pages at full speed. `args` are those that `paged_attention` takes after `q`.
    """
    *paged, kv_lens, cu_q_lens = args
    decodes = jnp.diff(cu_q_lens) == 1
    starts = cu_q_lens[:-1]
    decode_q, decode_sink_q = jax.tree.map(lambda rows: rows.at[starts].get(mode="clip"), (q, sink_q))
    decoded = attention(decode_q, *paged, jnp.where(decodes, kv_lens, 0), sink_q=decode_sink_q)
    # In the other call they have no keys, and neighbours count as one sequence, so that they share thread blocks.
    joined = jax.lax.cummax(jnp.where(jnp.pad(decodes[:-1] & decodes[1:], 1), 0, cu_q_lens))
    others = attention(q, *paged, jnp.where(decodes, 0, kv_lens), joined, sink_q=sink_q)
    return others.at[jnp.where(decodes, starts, len(q))].set(decoded, mode="drop")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PagedLayer:
    """One attention layer's work on one device: RoPE, the KV write, and paged attention."""

    spec: AttentionSpec
    rope: Rope | None
    window: int | None
    sink_tokens: int
    separate_decode: bool
    target: Target

    def __call__(
        self, pages: KVPages, heads: _Heads, shared: tuple[_Sequences, QKNorm | None]
    ) -> tuple[KVPages, jax.Array]:
        seqs, qk_norm = shared
        sink_q = self._sink_queries(heads.q, seqs)
        q, pages = self._rotate_and_write(pages, heads, seqs, qk_norm)
        attention = functools.partial(
            paged_attention,
            scale=self.spec.scale,
            soft_cap=self.spec.soft_cap,
            window=self.window,
            sink_tokens=self.sink_tokens,
            tree_mask=seqs.tree_mask,
            position_offsets=seqs.lengths - seqs.kv_lens if self.target.batch_invariant else None,
            backend=self.target,
            **jax.tree.map(lambda row: row[0], heads.per_head),
        )
        if self.separate_decode:
            return pages, with_separate_decode(attention, q, *pages, *seqs.paging, sink_q=sink_q)
        return pages, attention(q, *pages, *seqs.paging, sink_q=sink_q)

    def _sink_queries(self, q: jax.Array, seqs: _Sequences) -> jax.Array | None:
        """Returns the queries for the sink tokens, rotated as if no token had been dropped before the window.

        Cached keys keep their first rotation, so it is the queries that must close the gap.
        """
        if not (self.rope and self.window and self.sink_tokens):
            return None
        return self.rope.queries(q, jnp.minimum(seqs.positions(len(q)), self.sink_tokens + self.window - 1))

    def _rotate_and_write(
        self, pages: KVPages, heads: _Heads, seqs: _Sequences, qk_norm: QKNorm | None
    ) -> tuple[jax.Array, KVPages]:
        """Applies RoPE and stores the new keys and values, where the layer has them. Returns queries and pages."""
        q, kv, _ = heads
        if self.rope is None:
            return q, pages if kv is None else write_pages(*kv, *pages, *seqs.paging)
        if kv is None:
            return self.rope.queries(q, seqs.positions(len(q))), pages
        options: dict[str, Any] = {"rope": self.rope, "tree_mask": seqs.tree_mask, "backend": self.target}
        options["position_offsets"] = seqs.lengths - seqs.kv_lens
        q, k_pages, v_pages = rotate_and_write(q, *kv, *pages, *seqs.paging, qk_norm=qk_norm, **options)
        return q, (k_pages, v_pages)


class PagedContext(ForwardContext):
    """One forward pass over a paged KV cache. Each layer replaces its entry of `cache`: its pages, or its state.

    Under DECODE, sequence `s` owns token `s`, whatever `inputs.cu_q_lens` says. VERIFY and EXTEND need `longest`, the
    most new tokens that a sequence has. VERIFY also needs `tree_mask`, and its recurrent states wait for `keep`.
    Under MIXED, so do those of the sequences that are `drafting`, and `longest` is the length of their chains.
    The states of sequences that are `halted` stay as they are.
    """

    def __init__(
        self,
        cache: Cache,
        plan: AttentionPlan,
        inputs: StepInput,
        kind: StepKind,
        *,
        longest: int | None = None,
        tree_mask: jax.Array | None = None,
        halted: jax.Array | None = None,
        drafting: jax.Array | None = None,
    ) -> None:
        super().__init__(plan.target)
        self._cache = cache
        self._plan = plan
        self._inputs = inputs
        self._kind = kind
        self._halted = halted
        self._drafting = drafting
        self._longest = 1 if kind is StepKind.DECODE else longest
        self._cu_q_lens = None if kind is StepKind.DECODE else inputs.cu_q_lens
        self._tree_mask = tree_mask
        if kind is StepKind.EXTEND:  # A mask that hides nothing gets attention's tiles for short rows.
            self._tree_mask = jnp.asarray(np.full((len(inputs.tokens), 1), 2**32 - 1, np.uint32))
        self._pending: dict[int, Accept] = {}

    def keep(self, counts: jax.Array) -> None:
        """Advances the recurrent states over the first `counts` of each sequence's root and drafts."""
        for index, accept in self._pending.items():
            self._store(index, accept(counts))

    def in_whole_heads(self, product: jax.Array, heads: int) -> jax.Array:
        return gathered(product) if heads % self._plan.tensor_parallel_size else product

    def positions(self, num_tokens: int) -> jax.Array:
        found = _positions(num_tokens, self._inputs.lengths, self._cu_q_lens, self._tree_mask)
        return jnp.clip(found, 0, self._plan.max_len - 1)  # A round's last drafts may lie past the model's limit.

    def run_attention(self, call: AttentionCall) -> jax.Array:
        place = self._plan.places[call.layer]
        layer = self._paged_layer(call)
        if layer.rope is None or call.kv is None or layer.sink_tokens:  # Not all queries pass through the KV write.
            call = call.normalized()
        split = HeadSplit(call.spec, self._plan.tensor_parallel_size)
        per_head = jax.tree.map(lambda values: split.pad(values[None]), call.per_head)
        heads = _Heads(split.pad(call.q), jax.tree.map(split.repeat, call.kv), per_head)
        if split.copies > 1:  # They are replicated already, and XLA would pass parts around to split them by KV head.
            heads = jax.lax.with_sharding_constraint(heads, jax.P())
        page_table = place.page_table(self._inputs.page_tables)
        groups = self._plan.layout.groups
        # Groups with one window have equal lengths. From the same array, XLA computes one schedule for all of them.
        kv_lens = self._inputs.kv_lens[groups.index(groups[place.group])]
        seqs = _Sequences(page_table, kv_lens, self._cu_q_lens, self._inputs.lengths, self._tree_mask)
        return split.unpad(on_local_pages(self._cache, place, layer, heads, (seqs, call.qk_norm)))

    def _paged_layer(self, call: AttentionCall) -> _PagedLayer:
        """Combines what the model asks of a layer with what the plan decided for it."""
        plan = self._plan
        rope = call.spec.rope_for(plan.rope_length)
        if rope and plan.endless:
            rope = dataclasses.replace(rope, exact=True)
        group_window = plan.layout.groups[plan.places[call.layer].group]
        window, sink_tokens = call.spec.window, 0
        # The group overrides a layer whose own window is wider than what it keeps: under `attention_window`, or when a
        # proposer's layer finds no group with enough keys.
        if not group_window.covers(window):
            window, sink_tokens = group_window.window, group_window.sink_tokens
        mosaic_8_bit = plan.choices[call.layer].backend == "mosaic" and plan.layout.dtype.itemsize == 1
        return _PagedLayer(
            spec=call.spec,
            rope=rope,
            window=window,
            sink_tokens=sink_tokens,
            separate_decode=mosaic_8_bit and self._kind.takes_prompts,
            target=self.target,
        )

    def run_scan(self, layer: int, recurrence: Recurrence[Any]) -> jax.Array:
        index = self._plan.first_state + layer
        runs = self._runs()
        if self._kind is StepKind.VERIFY:
            return self._scan_drafts(index, recurrence, runs)
        if self._drafting is None:
            return self._scan(index, recurrence, runs, self._longest)
        assert self._longest is not None
        y = self._scan(index, recurrence, runs._replace(counts=jnp.where(self._drafting, 0, runs.counts)), None)
        # The chains get an axis of their own, so that no layer's prompt tokens have to be held until `keep`.
        chains = runs._replace(counts=jnp.where(self._drafting, runs.counts, 0))
        tokens = chains.tokens(self._longest, len(y)).ravel()
        chains = chains._replace(starts=jnp.arange(0, len(tokens), self._longest, dtype=jnp.int32))
        return y.at[tokens].set(self._scan_drafts(index, recurrence.of_tokens(tokens), chains), mode="drop")

    def _scan_drafts(self, index: int, recurrence: Recurrence[Any], runs: Runs) -> jax.Array:
        assert self._longest is not None
        state = self._cache.states[index]
        self._pending[index], y = scan_drafts(recurrence, state, runs, self.target, longest=self._longest)
        return y

    def _scan(self, index: int, recurrence: Recurrence[Any], runs: Runs, longest: int | None) -> jax.Array:
        state, y = scan(recurrence, self._cache.states[index], runs, self.target, longest=longest)
        self._store(index, state)
        return y

    def _store(self, index: int, state: State) -> None:
        if self._plan.layout.states[index].shards > 1:
            by_group = jax.P(None, splitting()[0])
            state = state._replace(ssm_state=jax.lax.with_sharding_constraint(state.ssm_state, by_group))
        self._cache.states[index] = state

    def _runs(self) -> Runs:
        """Returns where each sequence's new tokens lie on the token axis, and which state they continue."""
        lengths = self._inputs.lengths
        if self._cu_q_lens is None:
            starts = jnp.arange(len(lengths), dtype=jnp.int32)
            counts = jnp.minimum(lengths, 1)
        else:
            starts = self._cu_q_lens[:-1]
            counts = jnp.diff(self._cu_q_lens)
        advancing = counts if self._halted is None else jnp.where(self._halted, 0, counts)
        return Runs(starts, advancing, self._inputs.slots, lengths == counts)
