"""The fused linear layer for a batch of up to 64 tokens, which are the rows of a wgmma.

So many tokens do not fit in shared memory beside the weight's tiles, so they go through the pipeline too. A norm's gain
is applied as they pass through registers, and its factor at the end, once their squares have been summed. Where a
cluster of blocks shares the contracted axis (split-K), each block adds up and finishes one strip of the columns.
Rows past the last token hold garbage, and are never stored.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.linear.problem import Projection
from transom.pallas_kernels.linear.sm90 import common
from transom.pallas_kernels.linear.sm90.common import ProjectionRefs
from transom.pallas_kernels.linear.sm90.low_rank import LowRankMemory, fetch_low_rank, low_rank_memory
from transom.pallas_kernels.linear.sm90.tiles import SQUARES_WIDTH, ProjectionPlan, batch_buffers
from transom.pallas_kernels.mosaic.hardware import WGMMA_ROWS
from transom.pallas_kernels.mosaic.launch import await_inputs
from transom.pallas_kernels.mosaic.layouts import Index, Ref, broadcast, iota, load_untiled, scale_rows, swizzled
from transom.pallas_kernels.norm.sm90 import inverse_rms

_LAYOUT = plgpu.Layout.WGMMA
_Sums = tuple[list[jax.Array], jax.Array | None]  # The product for each part, and with a norm, the sums of squares.


class _Memory(NamedTuple):
    """A thread block's shared memory. `batch_buffers` has the shapes."""

    tokens: Ref  # These three are the pipeline's stages.
    gains: Ref
    weights: Ref
    filled: Ref  # A barrier for each stage.
    partial_sums: list[Ref]  # What a cluster's blocks have sent: for each part, and with a norm, for the squares.
    received: Ref  # Their barrier.
    result: Ref  # It first holds the residual.
    residual_loaded: Ref  # The residual's barrier.
    low_rank: LowRankMemory | None


def batch_memory(operands: Projection, plan: ProjectionPlan) -> _Memory:
    """Requests the shared memory of `batch_kernel`."""
    tiles = plan.tiles
    buffers = batch_buffers(tiles, plan.parts, operands.x.dtype, plan.low_rank)
    summed = [f"partial_sums_{part}" for part in range(plan.parts)]
    copies_per_stage = 1 + plan.parts
    if operands.gain is not None:
        summed.append("partial_squares")
        copies_per_stage += 1
    return _Memory(
        tokens=swizzled(*buffers["tokens"]),
        gains=None if operands.gain is None else plgpu.SMEM(buffers["gains"].shape, operands.gain.dtype),
        weights=swizzled(*buffers["weights"]),
        filled=plgpu.Barrier(num_arrivals=copies_per_stage, num_barriers=tiles.stages),
        partial_sums=[swizzled(*buffers[name]) for name in summed] if tiles.splits > 1 else [],
        received=plgpu.Barrier(num_arrivals=tiles.splits * len(summed)) if tiles.splits > 1 else None,
        result=swizzled(*buffers["result"]),
        residual_loaded=None if operands.residual is None else plgpu.Barrier(),
        low_rank=low_rank_memory(buffers),
    )


def batch_kernel(refs: ProjectionRefs, out: Ref, memory: _Memory, *, plan: ProjectionPlan) -> None:
    """Computes one thread block's strip of the result's columns."""
    tiles = plan.tiles
    num_tokens, in_size = refs.x.shape
    own_inputs = in_size // tiles.splits
    steps = own_inputs // tiles.depth
    strip_width = memory.result.shape[1]
    rank = common.cluster_rank(tiles)
    first_column = lax.axis_index("block") * tiles.columns
    starts = [part * out.shape[1] + first_column for part in range(plan.parts)]
    strip_starts = [start + rank * strip_width for start in starts]
    strips = [pl.ds(start, strip_width) for start in strip_starts]

    def locate(step: jax.Array) -> tuple[jax.Array, pl.Slice]:
        return lax.rem(step, tiles.stages), pl.ds(rank * own_inputs + step * tiles.depth, tiles.depth)

    def fetch_weights(stage: jax.Array, inputs: pl.Slice) -> None:
        for part, start in enumerate(starts):
            source = refs.weight.at[inputs, pl.ds(start, tiles.columns)]
            plgpu.copy_gmem_to_smem(source, memory.weights.at[stage, part], memory.filled.at[stage])

    def fetch_tokens(stage: jax.Array, inputs: pl.Slice) -> None:
        plgpu.copy_gmem_to_smem(refs.x.at[:, inputs], memory.tokens.at[stage, :num_tokens], memory.filled.at[stage])
        if refs.gain is not None:
            plgpu.copy_gmem_to_smem(refs.gain.at[inputs], memory.gains.at[stage], memory.filled.at[stage])

    def fetch(step: jax.Array) -> None:
        place = locate(step)
        fetch_weights(*place)
        fetch_tokens(*place)

    def multiply(accumulators: list[Ref], gram: Ref, step: jax.Array) -> None:
        stage = lax.rem(step, tiles.stages)
        plgpu.barrier_wait(memory.filled.at[stage])
        tokens = memory.tokens.at[stage]
        if gram is not None:
            plgpu.wgmma(gram, tokens, tokens.transpose((1, 0)))
            tokens = _with_gain(plgpu.load(tokens, layout=_LAYOUT), memory.gains.at[stage], plan.offset)
        for part, accumulator in enumerate(accumulators):
            plgpu.wgmma(accumulator, tokens, memory.weights.at[stage, part])
        if gram is not None:
            plgpu.commit_smem()  # Orders the loads before the next copy into the stage.
        plgpu.wgmma_wait(0)
        pl.when(step + tiles.stages < steps)(lambda: fetch(step + tiles.stages))

    def accumulate(accumulators: list[Ref], gram: Ref) -> _Sums:
        pl.loop(0, steps)(functools.partial(multiply, accumulators, gram))
        return [each[...] for each in accumulators], None if gram is None else _diagonal(gram[...])

    if plan.starts_early:
        pl.loop(0, tiles.stages)(lambda step: fetch_weights(*locate(step)))
        await_inputs()
        pl.loop(0, tiles.stages)(lambda step: fetch_tokens(*locate(step)))
    else:
        pl.loop(0, tiles.stages)(fetch)
    if refs.residual is not None:
        plgpu.copy_gmem_to_smem(refs.residual.at[:, strips[0]], memory.result.at[:num_tokens], memory.residual_loaded)
    if memory.low_rank:
        fetch_low_rank(refs.low_rank.values, refs.low_rank.b, memory.low_rank, strip_starts, plan)
        used = load_untiled(refs.low_rank.used, _LAYOUT.reduce(1))
    # The norm's sums of squares are the diagonal of `x @ x.T`: the tensor cores add them faster than the threads do.
    gram = None if refs.gain is None else plgpu.ACC((WGMMA_ROWS, WGMMA_ROWS), jnp.float32)
    sums, squares = pl.run_scoped(accumulate, [plgpu.ACC((WGMMA_ROWS, tiles.columns), jnp.float32)] * plan.parts, gram)
    if tiles.splits > 1:
        sums, squares = _reduce_scatter(sums, squares, memory, rank)

    if memory.low_rank:
        plgpu.barrier_wait(memory.low_rank.filled)
        sums = [total + _expand(memory.low_rank, part, used) for part, total in enumerate(sums)]
    if squares is not None:
        sums = [scale_rows(total, inverse_rms(squares, in_size, plan.eps), _LAYOUT) for total in sums]
    if refs.bias is not None:
        sums = [total + _load_into_every_row(refs.bias.at[strip]) for total, strip in zip(sums, strips, strict=True)]
    y = plan.gate(sums[0]) * sums[1] if plan.gate else sums[0]
    if refs.residual is not None:
        plgpu.barrier_wait(memory.residual_loaded)
        y += plgpu.load(memory.result, layout=_LAYOUT).astype(jnp.float32)
    memory.result[...] = y.astype(out.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(memory.result.at[:num_tokens], out.at[:, strips[0]])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _expand(memory: LowRankMemory, part: int, used: jax.Array) -> jax.Array:
    """Returns what the adapter adds to one part of the block's strip."""

    def product(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, memory.values.at[part], memory.b.at[part])
        return accumulator[...]

    added = pl.run_scoped(product, plgpu.ACC((WGMMA_ROWS, memory.b.shape[2]), jnp.float32))
    return jnp.where(broadcast(used, 0, added.shape, _LAYOUT) > 0, added, 0)


def _load_into_every_row(ref: Ref) -> jax.Array:
    vector = load_untiled(ref, _LAYOUT.reduce(0))
    return broadcast(vector, 1, (WGMMA_ROWS, len(vector)), _LAYOUT)


def _with_gain(tokens: jax.Array, gains_ref: Ref, offset: float) -> jax.Array:
    gains = _load_into_every_row(gains_ref)
    if not offset:
        return tokens * gains
    return (tokens.astype(jnp.float32) * (gains.astype(jnp.float32) + offset)).astype(tokens.dtype)


def _diagonal(square: jax.Array) -> jax.Array:
    return jnp.where(iota(square.shape, 0) == iota(square.shape, 1), square, 0).sum(axis=1)


def _reduce_scatter(sums: list[jax.Array], squares: jax.Array | None, memory: _Memory, rank: Index) -> _Sums:
    """Sums across the cluster. Each block gets its own strip of the products, and all the sums of squares."""
    splits, _, width = memory.partial_sums[0].shape
    for_all = [] if squares is None else [broadcast(squares, 0, (WGMMA_ROWS, SQUARES_WIDTH), _LAYOUT)]
    targets = [ref.at[rank] for ref in memory.partial_sums]
    for receiver in range(splits):
        strips = [total[:, receiver * width : (receiver + 1) * width] for total in sums]
        common.send_partial_sums(strips + for_all, targets, memory.received, receiver)
    terms = [[ref.at[n] for n in range(splits)] for ref in memory.partial_sums]
    totals = common.add_partial_sums(terms, memory.received)
    if squares is None:
        return totals, None
    return totals[:-1], totals[-1].max(axis=1)  # The copies are equal, so the maximum just picks one.
