"""The kernel that merges the portable kernel's splits. XLA would need five, and a small batch pays for each launch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.attention.problem import NO_SCORE, Operands, Result
from transom.pallas_kernels.attention.schedule import Schedule
from transom.pallas_kernels.mosaic import layouts
from transom.pallas_kernels.mosaic.layouts import Ref, load_untiled, store_untiled

_SPLITS_AT_ONCE = 12  # Their loads are in flight together.
_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # The weighted values, their peak, and the sum of the weights.


class _Inputs(NamedTuple):
    outs: Ref  # [slots, kv_heads, rows, head_dim]
    lses: Ref  # [slots, kv_heads, rows]
    places: Ref  # [tokens, 3]: each token's first slot, its offset in its block, and its number of splits.
    sinks: Ref  # [kv_heads, group], or None.
    kv_scales: Ref


def merge_splits(
    operands: Operands, outs: jax.Array, lses: jax.Array, schedule: Schedule, block_size: int, most_splits: int
) -> Result:
    """Gathers each token's partial results from their slots, and merges them with any attention sinks."""
    tokens, heads, head_dim = operands.q.shape
    kv_heads = outs.shape[1]
    shape = tokens, kv_heads, heads // kv_heads
    # A padding row of a decode step has no block, so nothing was stored for it.
    has_block = jnp.arange(tokens) < (len(operands.kv_lens) if operands.cu_q_lens is None else tokens)
    places = jnp.stack([*jnp.divmod(schedule.rows, block_size), schedule.num_splits * has_block], axis=1)
    sinks = None if operands.sinks is None else operands.sinks.reshape(shape[1:])
    out, lse = plgpu.kernel(
        functools.partial(_kernel, at_once=min(most_splits, _SPLITS_AT_ONCE)),
        out_type=(jax.ShapeDtypeStruct((*shape, head_dim), outs.dtype), jax.ShapeDtypeStruct(shape, jnp.float32)),
        grid=(tokens * kv_heads,),
        grid_names=("block",),
        kernel_name="transom_portable_merge",
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(_Inputs(outs, lses, places, sinks, operands.kv_scales))
    return out.reshape(operands.q.shape), lse.reshape(tokens, heads)


def _kernel(refs: _Inputs, out: Ref, lse: Ref, *, at_once: int) -> None:
    """Merges the query heads of one token that share a KV head."""
    _, kv_heads, group, head_dim = out.shape
    token, head = layouts.block_and_head(kv_heads)
    first_slot, offset, num_splits = (refs.places[token, column] for column in range(3))
    rows = pl.ds(offset * group, group)
    layout = layouts.result_layout(group, head_dim)

    def by_row(values: jax.Array) -> jax.Array:
        return layouts.broadcast(values, 0, (group, head_dim), layout)

    def add_splits(step: jax.Array, state: _Softmax) -> _Softmax:
        acc, old_peak, total = state
        splits = [step * at_once + number for number in range(at_once)]
        places = [(first_slot + jnp.minimum(split, num_splits - 1), head, rows) for split in splits]
        values = [load_untiled(refs.outs.at[place], layout) for place in places]
        scores = [load_untiled(refs.lses.at[place], layout.reduce(1)) for place in places]
        peak = functools.reduce(jnp.maximum, scores, old_peak)
        rescale = jnp.exp(old_peak - peak)
        acc, total = acc * by_row(rescale), total * rescale
        for split, value, score in zip(splits, values, scores, strict=True):
            weight = jnp.where(score <= NO_SCORE, 0, jnp.exp(score - peak)) * (split < num_splits).astype(jnp.float32)
            acc += jnp.where(by_row(weight) == 0, 0, by_row(weight) * value.astype(jnp.float32))
            total += weight
        return acc, peak, total

    zeros = plgpu.layout_cast(jnp.zeros(group, jnp.float32), layout.reduce(1))
    peak, total = zeros + NO_SCORE, zeros
    if refs.sinks is not None:
        sinks = load_untiled(refs.sinks.at[head], layout.reduce(1))
        peak = jnp.maximum(peak, sinks)
        total = jnp.exp(sinks - peak)
    steps = lax.div(num_splits + at_once - 1, at_once)
    acc, peak, total = lax.fori_loop(0, steps, add_splits, (by_row(zeros), peak, total))
    factors = (1 if refs.kv_scales is None else refs.kv_scales[1]) / jnp.where(total == 0, 1, total)
    store_untiled(out.at[token, head], (acc * by_row(factors)).astype(out.dtype))
    if group == 1:  # Mosaic stores a single number only as a scalar.
        lse[token, head, 0] = (peak + jnp.log(total)).max()
    else:
        store_untiled(lse.at[token, head], peak + jnp.log(total))
