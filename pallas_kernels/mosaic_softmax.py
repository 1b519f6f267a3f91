"""The online softmax of one warpgroup's 64 rows. Row `r` is query head `r % group` of token `r // group`.

Scores are in base 2. Rows past a block's last query compute whatever they do, and are never stored.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels import masks
from transom.pallas_kernels.blocks import Blocks, tree_bits
from transom.pallas_kernels.call import MASKED, NO_SCORE, Operands, Options
from transom.pallas_kernels.mosaic_ring import Ring, Span, iota
from transom.pallas_kernels.storage import LARGEST
from transom.pallas_kernels.tiles import WGMMA_ROWS

LOG2_E = math.log2(math.e)
_ROWS = plgpu.Layout.WGMMA.reduce(1)


class Sums(NamedTuple):
    acc: jax.Array  # [WGMMA_ROWS, head_dim]
    row_max: jax.Array  # [WGMMA_ROWS]
    row_sum: jax.Array


def _per_row(column: jax.Array, like: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(column, like.shape, [0]), plgpu.Layout.WGMMA)


def _load_rows(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=_ROWS, optimized=False)


def _matmul(a: Any, b: Any, initial: jax.Array | None = None) -> jax.Array:
    """`initial + a @ b` in float32. The wgmma has finished reading `b` on return."""
    if initial is not None:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, a, b))(plgpu.ACC.init(initial))

    def product(acc: Any) -> jax.Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(product, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


@dataclasses.dataclass(frozen=True)
class Softmax:
    refs: Operands  # As `mosaic_attention` lays them out.
    options: Options
    queries: Blocks  # This warpgroup's.
    head: jax.Array
    span: Span

    def begin(self, head_dim: int, split: jax.Array) -> Sums:
        acc = plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, head_dim), jnp.float32), plgpu.Layout.WGMMA)
        row_max = plgpu.layout_cast(jnp.full((WGMMA_ROWS,), NO_SCORE, jnp.float32), _ROWS)
        row_sum = plgpu.layout_cast(jnp.zeros((WGMMA_ROWS,), jnp.float32), _ROWS)
        if self.refs.sinks is None:
            return Sums(acc, row_max, row_sum)
        # A sink is a key with a value of zero, which the first split alone has folded in already.
        sinks = jnp.maximum(_load_rows(self.refs.sinks.at[self.head]) * LOG2_E, row_max)
        return Sums(acc, *lax.cond(split == 0, lambda: (sinks, row_sum + 1), lambda: (row_max, row_sum)))

    def fold(
        self, sums: Sums, q: Any, k: Ring, v: Ring, step: jax.Array, tile: jax.Array, release: Callable[[Ring], None]
    ) -> Sums:
        scores = _matmul(q, k.take(step).transpose((1, 0)))
        if k.memory.scales is not None:
            scores *= k.scales(step)
        release(k)
        scores = self._mask(self._scale(scores), tile)
        row_max = jnp.maximum(sums.row_max, scores.max(axis=1))
        decay = jnp.exp2(sums.row_max - row_max)
        weights = jnp.exp2(scores - _per_row(row_max, scores))
        row_sum = sums.row_sum * decay + weights.sum(axis=1)
        acc = sums.acc * _per_row(decay, sums.acc)

        values = v.take(step)
        v.clear_outside_span(values, tile)
        if v.memory.scales is not None:
            live = self.span.holds(self._keys(tile))
            weights *= jnp.where(live, v.scales(step) * self._headroom, 0)
        acc = _matmul(weights.astype(q.dtype), values, acc)
        release(v)
        return Sums(acc, row_max, row_sum)

    def finish(self, sums: Sums) -> tuple[jax.Array, jax.Array]:
        """The result and its log-sum-exp, which is NO_SCORE for a row that saw nothing."""
        row_sum = jnp.maximum(sums.row_sum, 1.0)  # It is at least 1 unless the row saw nothing, which gives zeros.
        gain = 1 / self._headroom
        if self.refs.kv_scales is not None:
            gain *= self.refs.kv_scales[1]
        return sums.acc * _per_row(gain / row_sum, sums.acc), sums.row_max + jnp.log(row_sum) * LOG2_E

    @property
    def _headroom(self) -> Any:
        """Weights that carry the values' scales are this much too large, or float16 would lose the small ones."""
        pool = self.refs.v_pages
        return LARGEST[pool.dtype] if hasattr(pool, "scales") else 1

    def _keys(self, tile: jax.Array) -> jax.Array:
        return iota((WGMMA_ROWS, self.span.tile_size), 1) + self.span.tile_start(tile)

    def _scale(self, scores: jax.Array) -> jax.Array:
        scale: Any = self.options.scale
        if self.refs.kv_scales is not None:
            scale *= self.refs.kv_scales[0]
        if self.options.soft_cap is None:
            return scores * (scale * LOG2_E)
        return jnp.tanh(scores * (scale / self.options.soft_cap)) * (self.options.soft_cap * LOG2_E)

    def _mask(self, scores: jax.Array, tile: jax.Array) -> jax.Array:
        refs, options, queries = self.refs, self.options, self.queries

        def mask_by_span() -> jax.Array:
            return jnp.where(self.span.holds(self._keys(tile)), scores, MASKED)

        def mask_by_distance() -> jax.Array:
            group, key = refs.q.shape[2], self._keys(tile)
            query = lax.div(iota(scores.shape, 0), group) + queries.position
            rows = pl.ds(queries.token * group, WGMMA_ROWS)
            words = range(0 if refs.skips is None else refs.skips.shape[0])
            skips = [_per_row(_load_rows(refs.skips.at[word, rows]), scores) for word in words]
            exact = bool(options.window or options.nearest) or refs.alibi_slopes is not None
            distance = masks.distances(query, key, queries.first_new, skips, exact=exact)
            biased = scores
            if refs.alibi_slopes is not None:
                slopes = _load_rows(refs.alibi_slopes.at[self.head]) * LOG2_E
                biased -= _per_row(slopes, scores) * distance.astype(jnp.float32)
            return jnp.where(self.span.holds(key) & masks.in_reach(distance, options), biased, MASKED)

        if refs.alibi_slopes is not None:
            return mask_by_distance()
        if refs.cu_q_lens is None:  # A lone query sees the whole span.
            return mask_by_span()
        # Most tiles of a prompt are in full view of all its queries.
        on_edge, first = self.span.is_partial(tile), self.span.tile_start(tile)
        if options.causal:
            earliest = jnp.maximum(queries.first_new, queries.position - tree_bits(refs))
            on_edge |= first + self.span.tile_size - 1 > earliest - options.nearest - (refs.skips is not None)
        if options.window is not None:
            on_edge |= first < queries.position + queries.size - options.window
        return lax.cond(on_edge, mask_by_distance if options.causal else mask_by_span, lambda: scores)
