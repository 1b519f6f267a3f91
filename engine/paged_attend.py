"""What a model's layers call during a step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from transom.engine.attention_plan import AttentionPlan
from transom.engine.step_input import StepInput
from transom.kvcache import rotate_and_write, write_pages
from transom.kvcache.cache import Cache
from transom.models.attend import Attend, AttentionCall
from transom.pallas_kernels import paged_attention
from transom.pallas_kernels.mamba import Mamba, Runs
from transom.pallas_kernels.masks import depth_positions, token_positions, tree_skips


class PagedAttend(Attend):
    """For one pass. Each call stores its keys and values, or its recurrent state, by replacing an entry of `cache`.

    `longest` is the most new tokens that a sequence can have. With None there is no bound, and with 1
    sequence `s` owns token `s`, whatever `inputs.cu_q_lens` says. If `tentative`, recurrent states wait for `keep`.
    """

    def __init__(
        self,
        cache: Cache,
        plan: AttentionPlan,
        inputs: StepInput,
        *,
        longest: int | None,
        tree_mask: jax.Array | None = None,
        tentative: bool = False,
    ) -> None:
        super().__init__()
        self._cache, self._plan, self._inputs = cache, plan, inputs
        self._longest, self._tree_mask = longest, tree_mask
        self._cu_q_lens = None if longest == 1 and tree_mask is None else inputs.cu_q_lens
        self._pending: dict[int, Mamba] | None = {} if tentative else None

    def keep(self, counts: jax.Array) -> None:
        """Advances recurrent states over the first `counts` of each sequence's new tokens."""
        # Slots that depend on the counts stop XLA from keeping every layer's old rows until now.
        runs = self._runs()._replace(counts=counts, slots=jnp.where(counts > 0, self._inputs.slots, 0))
        for index, mamba in (self._pending or {}).items():
            self._cache.states[index], _ = mamba.over_runs(self._cache.states[index], runs, self._longest)

    def _attend(self, call: AttentionCall) -> jax.Array:
        plan, inputs, spec, q = self._plan, self._inputs, call.spec, call.q
        place, rope = plan.places[call.layer], spec.rope_for(plan.rope_length)
        rope = rope and dataclasses.replace(rope, exact=rope.exact or plan.endless)
        reach, lens = plan.layout.groups[place.group], inputs.kv_lens[place.group]
        window, sink_tokens = (spec.window, 0) if reach.covers(spec.window) else reach
        rows, sink_q = (place.page_table(inputs.page_tables), lens, self._cu_q_lens), None
        k_pages, v_pages = self._cache.view(place)
        options: dict[str, Any] = {"tree_mask": self._tree_mask, "backend": plan.choices[call.layer].backend}
        if rope and window and sink_tokens:
            # Keys keep their first rotation. To the sinks, a query stands where it would if the gap were closed.
            sink_q = rope.queries(q, jnp.minimum(self._positions(len(q)), sink_tokens + window - 1))
        if call.kv is None:
            q = rope.queries(q, self._positions(len(q))) if rope else q
        elif rope:
            offsets = inputs.lengths - lens
            q, k_pages, v_pages = rotate_and_write(
                q, *call.kv, k_pages, v_pages, *rows, rope=rope, position_offsets=offsets, **options
            )
        else:
            k_pages, v_pages = write_pages(*call.kv, k_pages, v_pages, *rows)
        self._cache.store(place, k_pages, v_pages)
        options |= {"scale": spec.scale, "soft_cap": spec.soft_cap, "window": window, **call.per_head}
        return paged_attention(q, k_pages, v_pages, *rows, sink_tokens=sink_tokens, sink_q=sink_q, **options)

    def _scan(self, layer: int, mamba: Mamba) -> jax.Array:
        index = self._plan.first_state + layer
        state, y = mamba.over_runs(self._cache.states[index], self._runs(), self._longest)
        if self._pending is None:
            self._cache.states[index] = state
        else:
            self._pending[index] = mamba
        return y

    def _positions(self, num_tokens: int) -> jax.Array:
        _, places = token_positions(num_tokens, self._inputs.lengths, self._cu_q_lens)
        if self._tree_mask is None:
            return places
        return depth_positions(places, tree_skips(self._tree_mask, self._inputs.cu_q_lens))

    def _runs(self) -> Runs:
        lengths, bounds = self._inputs.lengths, self._cu_q_lens
        if bounds is None:
            starts, counts = jnp.arange(len(lengths), dtype=jnp.int32), jnp.minimum(lengths, 1)
        else:
            starts, counts = bounds[:-1], jnp.diff(bounds)
        return Runs(starts, counts, self._inputs.slots, lengths == counts)
