"""The online softmax over a warpgroup's 64 rows, for prefill, draft trees and large GQA groups.

Row `r` is query head `r % group` of token `r // group`. Scores are in base 2. Rows past a block's last query compute
garbage, and are never stored.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.attention import masks
from transom.pallas_kernels.attention.blocks import Blocks, tree_bits
from transom.pallas_kernels.attention.problem import NO_SCORE, Options
from transom.pallas_kernels.attention.sm90.kv_pipeline import KeySpan, Ring
from transom.pallas_kernels.attention.sm90.operands import OperandRefs
from transom.pallas_kernels.mosaic import wgmma
from transom.pallas_kernels.mosaic.hardware import WGMMA_ROWS
from transom.pallas_kernels.mosaic.layouts import Index, Ref, broadcast, iota, load_untiled, store_rows

LOG2_E = math.log2(math.e)
_ROWS = plgpu.Layout.WGMMA.reduce(1)  # The layout of one number for each row.
_TINY = 1e-20


class SoftmaxState(NamedTuple):
    """What the online softmax carries from one tile of keys to the next."""

    acc: jax.Array  # [..., rows, head_dim]: the weighted sum of the values.
    row_max: jax.Array  # [..., rows]: the largest score, to which the weights are relative.
    row_sum: jax.Array  # The sum of the weights.


def _per_row(column: jax.Array, like: jax.Array) -> jax.Array:
    return broadcast(column, 0, like.shape, plgpu.Layout.WGMMA)


def _full(value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full((WGMMA_ROWS,), value, jnp.float32), _ROWS)


def _load_per_row(ref: Ref) -> jax.Array:
    return load_untiled(ref, _ROWS)


def scale_products(products: jax.Array, refs: OperandRefs, options: Options) -> tuple[jax.Array, jax.Array | float]:
    """Turns the products of queries and keys into scores, which it returns as an array and a positive factor.

    Applying the factor later costs nothing, in a fused multiply-add. `products` must already have the scale's sign.
    """
    factor: jax.Array | float = max(abs(options.scale), _TINY) * LOG2_E
    if refs.kv_scales is not None:
        factor *= refs.kv_scales[0]
    if options.soft_cap is not None:
        cap = options.soft_cap * LOG2_E
        products = jnp.tanh(products * (factor / cap))
        factor = cap
    return (products, factor) if refs.alibi_slopes is None else (products * factor, 1.0)


def finalize(row_max: jax.Array, row_sum: jax.Array, refs: OperandRefs) -> tuple[jax.Array, jax.Array]:
    """Returns the factor that normalises each row's accumulator, and its log-sum-exp: NO_SCORE if it saw no key."""
    row_sum = jnp.maximum(row_sum, _TINY)
    v_scale = 1 if refs.kv_scales is None else refs.kv_scales[1]
    return v_scale / row_sum, row_max + jnp.log(row_sum) * LOG2_E


@dataclasses.dataclass(frozen=True)
class WgmmaSoftmax:
    """One consumer warpgroup's loop over the tiles of a work item.

    Two consumers run in ping-pong, as in FlashAttention-3: one multiplies while the other exponentiates.
    """

    refs: OperandRefs
    options: Options
    queries: Blocks  # This warpgroup's.
    head: jax.Array
    span: KeySpan
    ping_pong: Ref  # A barrier, or None if there is only one consumer.

    def run(self, k: Ring, v: Ring, rows: Ref, q: Ref, split: jax.Array, warpgroup: Index) -> jax.Array:
        """Replaces the queries in `rows` by their attention output, and returns its log-sum-exp.

        `q` is a swizzled view of the same bytes as `rows`, from which wgmma reads the queries.
        """
        head_dim = q.shape[1]
        loaded = load_untiled(rows, plgpu.Layout.WGMMA)[:, :head_dim]
        loaded = jnp.where(iota(loaded.shape, 0) < self.queries.size * self.refs.group, loaded, jnp.zeros_like(loaded))
        self._swap_roles()  # Both consumers have now read their plain rows.
        q[...] = -loaded if self.options.scale < 0 else loaded
        plgpu.commit_smem()
        if self.ping_pong is not None:  # The second consumer falls half a step behind.
            pl.when(warpgroup == 1)(self._swap_roles)
        step = functools.partial(self._attend_to_tile, q, k, v)
        state = lax.fori_loop(0, self.span.num_tiles(), step, self._initial_state(split))
        if self.ping_pong is not None:  # It catches up, and neither needs `q` any more.
            pl.when(warpgroup == 0)(self._swap_roles)
        factors, lse = finalize(state.row_max, state.row_sum, self.refs)
        result = state.acc * _per_row(factors, state.acc)
        if spare := rows.shape[1] - head_dim:
            # Whole rows are stored. JAX 0.12 gives `rows` a swizzle, and misplaces a slice of its later columns.
            zeros = plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, spare), jnp.float32), plgpu.Layout.WGMMA)
            result = jnp.concatenate([result, zeros], axis=1)
        store_rows(rows, result)
        return lse

    def _swap_roles(self) -> None:
        """Waits for the other consumer, so that the two trade the tensor cores and the exponentials."""
        if self.ping_pong is not None:
            plgpu.barrier_arrive(self.ping_pong)
            plgpu.barrier_wait(self.ping_pong)

    def _initial_state(self, split: jax.Array) -> SoftmaxState:
        acc = plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, self.refs.v_pages.shape[3]), jnp.float32), plgpu.Layout.WGMMA)
        # A huge maximum keeps the weights of spare rows at zero, which saves power and so keeps the clock up.
        live = iota((WGMMA_ROWS, 8), 0) < self.queries.size * self.refs.group
        row_max = jnp.where(live, NO_SCORE, -NO_SCORE).max(axis=1)
        row_sum = _full(0)
        if self.refs.sinks is None:
            return SoftmaxState(acc, row_max, row_sum)
        # A sink is a key with a value of zero. Only the first split starts with it already counted.
        sinks = jnp.maximum(_load_per_row(self.refs.sinks.at[self.head]) * LOG2_E, row_max)
        return SoftmaxState(acc, *lax.cond(split == 0, lambda: (sinks, _full(1)), lambda: (row_max, row_sum)))

    def _attend_to_tile(self, q: Ref, k: Ring, v: Ring, tile: jax.Array, state: SoftmaxState) -> SoftmaxState:
        next_pages = k.look_up_pages(tile + k.stages) if k.memory.ready is None else None
        products = wgmma.matmul(q, k.acquire(tile).transpose((1, 0)), meanwhile=self._swap_roles)
        k.release(tile, next_pages)
        scores, factor = scale_products(products, self.refs, self.options)
        scores = self._mask(scores, tile)
        row_max = jnp.maximum(state.row_max, scores.max(axis=1) * factor)
        rescale = jnp.exp2(state.row_max - row_max)
        weights = jnp.exp2(scores * factor - _per_row(row_max, scores))
        row_sum = state.row_sum * rescale + weights.sum(axis=1)
        weights = weights.astype(q.dtype)
        acc = state.acc * _per_row(rescale, state.acc)
        values = v.acquire(tile)
        self._swap_roles()
        acc = wgmma.matmul(weights, values, acc)
        v.release(tile, next_pages)
        return SoftmaxState(acc, row_max, row_sum)

    def _keys(self, tile: jax.Array) -> jax.Array:
        """Returns the index of each score's key within its sequence."""
        return iota((WGMMA_ROWS, self.span.tile_size), 1) + self.span.tile_start(tile)

    def _mask(self, scores: jax.Array, tile: jax.Array) -> jax.Array:
        """Sets the scores of hidden keys to minus infinity, and adds any ALiBi bias."""
        refs, options, queries = self.refs, self.options, self.queries

        def mask_by_span() -> jax.Array:
            return jnp.where(self.span.contains(self._keys(tile)), scores, -jnp.inf)

        def mask_by_distance() -> jax.Array:
            key = self._keys(tile)
            query = lax.div(iota(scores.shape, 0), refs.group) + queries.position
            rows = pl.ds(queries.token * refs.group, WGMMA_ROWS)
            words = range(0 if refs.skips is None else refs.skips.shape[0])
            skips = [_per_row(_load_per_row(refs.skips.at[word, rows]), scores) for word in words]
            exact = bool(options.window or options.min_distance) or refs.alibi_slopes is not None
            distance = masks.distances(query, key, queries.first_new, skips, exact=exact)
            biased = scores
            if refs.alibi_slopes is not None:
                slopes = _load_per_row(refs.alibi_slopes.at[self.head]) * LOG2_E
                biased -= _per_row(slopes, scores) * distance.astype(jnp.float32)
            return jnp.where(self.span.contains(key) & masks.is_visible(distance, options), biased, -jnp.inf)

        if refs.alibi_slopes is not None:
            return mask_by_distance()
        # Most tiles are fully visible to all the queries, and skip the mask.
        on_edge = self.span.is_partial(tile)
        first = self.span.tile_start(tile)
        if refs.cu_q_lens is None:  # A decode query sees the whole span.
            return lax.cond(on_edge, mask_by_span, lambda: scores)
        if options.causal:
            earliest = jnp.maximum(queries.first_new, queries.position - tree_bits(refs.skips))
            margin = 0 if refs.skips is None else 1  # A tree may also hide the key at `earliest` itself.
            on_edge |= first + self.span.tile_size - 1 > earliest - options.min_distance - margin
        if options.window is not None:
            on_edge |= first < queries.position + queries.size - options.window
        return lax.cond(on_edge, mask_by_distance if options.causal else mask_by_span, lambda: scores)
