"""The fused linear layer for up to 8 tokens, as in decoding a few sequences.

Reading the weight takes nearly all the time, so a thread block requests its first tiles and then normalises and
quantises the tokens while those arrive. It computes the transposed product, with the tokens as the columns of a wgmma.
Where the weight has too few columns to occupy the GPU, a cluster of blocks shares the contracted axis (split-K), and
the first of them adds up the partial sums.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import FP8, scales_for, to_stored
from transom.pallas_kernels.linear.problem import Projection
from transom.pallas_kernels.linear.sm90 import common
from transom.pallas_kernels.linear.sm90.common import ProjectionRefs
from transom.pallas_kernels.linear.sm90.low_rank import LowRankMemory, fetch_low_rank, low_rank_memory
from transom.pallas_kernels.linear.sm90.tiles import GEMV_TOKENS, ProjectionPlan, gemv_buffers
from transom.pallas_kernels.mosaic import layouts
from transom.pallas_kernels.mosaic.launch import await_inputs
from transom.pallas_kernels.mosaic.layouts import Index, Layout, Ref, Slice, broadcast, load_columns, load_untiled
from transom.pallas_kernels.norm.sm90 import apply_gain, norm_factors, round_to


class _Memory(NamedTuple):
    """A thread block's shared memory. `gemv_buffers` has the shapes."""

    tokens: Ref  # This block's share of the inputs.
    weights: Ref  # The pipeline's stages.
    filled: Ref  # A barrier for each stage.
    partial_sums: Ref  # What each block of a cluster has sent, or None.
    received: Ref  # Their barrier.
    sums: Ref  # The totals pass through here to be transposed.
    token_scales: Ref  # [GEMV_TOKENS] with FP8 weights, or None.
    norm_factors: Ref  # [GEMV_TOKENS] with a norm and an adapter, or None.
    low_rank: LowRankMemory | None


def gemv_memory(operands: Projection, plan: ProjectionPlan) -> _Memory:
    """Requests the shared memory of `gemv_kernel`."""
    tiles = plan.tiles
    buffers = gemv_buffers(tiles, operands.x.shape[1], plan.parts, operands.weight.dtype, plan.low_rank)
    return _Memory(
        tokens=layouts.swizzled(*buffers["tokens"]),
        weights=layouts.swizzled(*buffers["weights"]),
        filled=plgpu.Barrier(num_arrivals=plan.parts, num_barriers=tiles.stages),
        partial_sums=layouts.swizzled(*buffers["partial_sums"]) if tiles.splits > 1 else None,
        received=plgpu.Barrier(num_arrivals=tiles.splits * plan.parts) if tiles.splits > 1 else None,
        sums=plgpu.SMEM(*buffers["sums"]),
        token_scales=plgpu.SMEM((GEMV_TOKENS,), jnp.float32) if operands.weight.dtype == FP8 else None,
        norm_factors=plgpu.SMEM((GEMV_TOKENS,), jnp.float32) if plan.low_rank and operands.gain is not None else None,
        low_rank=low_rank_memory(buffers),
    )


def gemv_kernel(refs: ProjectionRefs, out: Ref, memory: _Memory, *, plan: ProjectionPlan) -> None:
    """Computes one thread block's columns of the result."""
    tiles = plan.tiles
    fp8 = refs.weight.dtype == FP8
    num_tokens, out_size = out.shape
    own_inputs = memory.tokens.shape[1]
    steps = own_inputs // tiles.depth
    rank = common.cluster_rank(tiles)
    block = lax.axis_index("block")
    starts = [block * tiles.columns + part * out_size for part in range(plan.parts)]
    columns = [pl.ds(start, tiles.columns) for start in starts]
    shape = num_tokens, tiles.columns
    layout = layouts.column_layout(tiles.columns, widest=1)

    def fetch(step: jax.Array) -> None:
        stage = lax.rem(step, tiles.stages)
        inputs = pl.ds(rank * own_inputs + step * tiles.depth, tiles.depth)
        for part, outputs in enumerate(columns):
            source = refs.weight.at[outputs, inputs] if fp8 else refs.weight.at[inputs, outputs]
            plgpu.copy_gmem_to_smem(source, memory.weights.at[stage, part], memory.filled.at[stage])

    def multiply(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        stage = lax.rem(step, tiles.stages)
        tokens = memory.tokens.at[:, pl.ds(pl.multiple_of(step * tiles.depth, tiles.depth), tiles.depth)]

        def product(*accumulators: Ref) -> list[jax.Array]:
            for part, accumulator in enumerate(accumulators):
                tile = memory.weights.at[stage, part]
                plgpu.wgmma(accumulator, tile if fp8 else tile.transpose((1, 0)), tokens.transpose((1, 0)))
            return [accumulator[...] for accumulator in accumulators]

        plgpu.barrier_wait(memory.filled.at[stage])
        # Each step starts from zero, since wgmma accumulates FP8 products with reduced precision.
        products = pl.run_scoped(product, *[plgpu.ACC((tiles.columns, GEMV_TOKENS), jnp.float32)] * plan.parts)
        pl.when(step + tiles.stages < steps)(lambda: fetch(step + tiles.stages))
        return [total + each for total, each in zip(sums, products, strict=True)]

    def transposed(part: int, total: jax.Array) -> jax.Array:
        """Turns wgmma's `[columns, GEMV_TOKENS]` into `[tokens, columns]`."""
        layouts.store_untiled(memory.sums.at[part], total)
        loaded = 1 if num_tokens == 1 else GEMV_TOKENS  # Mosaic slices one row from a ref, and more from registers.
        return load_untiled(memory.sums.at[part, :, :loaded].transpose((1, 0)), layout)[:num_tokens]

    def by_token(ref: Ref) -> jax.Array:
        return broadcast(load_untiled(ref.at[:num_tokens], layout.reduce(1)), 0, shape, layout)

    def expand(low_rank: LowRankMemory, part: int) -> jax.Array:
        """Returns what the adapter adds to one part."""

        def product(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, *(each.at[part].transpose((1, 0)) for each in (low_rank.b, low_rank.values)))
            return accumulator[...]

        added = transposed(part, pl.run_scoped(product, plgpu.ACC((tiles.columns, GEMV_TOKENS), jnp.float32)))
        added = added if memory.norm_factors is None else added * by_token(memory.norm_factors)
        return jnp.where(by_token(refs.low_rank.used) > 0, added, 0)

    pl.loop(0, tiles.stages)(fetch)
    if plan.starts_early:
        await_inputs()
    if memory.low_rank:
        fetch_low_rank(refs.low_rank.values, refs.low_rank.b, memory.low_rank, starts, plan)
    _prepare_tokens(refs, memory, rank * own_inputs, plan)
    # The epilogue's operands are loaded early too, while the first tiles arrive.
    scales = [] if refs.scales is None else [load_columns(refs.scales, each, layout) for each in columns]
    biases = [] if refs.bias is None else [load_columns(refs.bias, each, layout) for each in columns]
    residual = None if refs.residual is None else load_columns(refs.residual, columns[0], layout)
    updates = []
    if memory.low_rank:
        plgpu.barrier_wait(memory.low_rank.filled)
        updates = [expand(memory.low_rank, part) for part in range(plan.parts)]
    zeros = plgpu.layout_cast(jnp.zeros((tiles.columns, GEMV_TOKENS), jnp.float32), plgpu.Layout.WGMMA)
    sums = lax.fori_loop(0, steps, multiply, [zeros] * plan.parts)
    if tiles.splits > 1:
        targets = [memory.partial_sums.at[rank, part] for part in range(plan.parts)]
        common.send_partial_sums(sums, targets, memory.received, receiver=0)

    def finish(part: int, total: jax.Array) -> jax.Array:
        """Dequantises one part's total, and adds its adapter's update and its bias."""
        y = transposed(part, total)
        if fp8:
            y *= by_token(memory.token_scales) * broadcast(scales[part], 1, shape, layout)
        y = y + updates[part] if updates else y
        return y + broadcast(biases[part], 1, shape, layout) if biases else y

    @pl.when(rank == 0)
    def _epilogue() -> None:
        totals = sums
        if tiles.splits > 1:
            terms = [[memory.partial_sums.at[n, part] for n in range(tiles.splits)] for part in range(plan.parts)]
            totals = common.add_partial_sums(terms, memory.received)
        results = [finish(part, total) for part, total in enumerate(totals)]
        y = plan.gate(results[0]) * results[1] if plan.gate else results[0]
        layouts.store_rows(out.at[:, columns[0]], y if residual is None else y + residual)


def _prepare_tokens(refs: ProjectionRefs, memory: _Memory, first_input: Index, plan: ProjectionPlan) -> None:
    """Normalises and quantises this block's share of the inputs, and stores it in shared memory for wgmma.

    The norm's factor and the FP8 scale depend on a whole token, so every block of a cluster reduces all the inputs.
    The gain is applied before the factor, so that neither reduction has to wait for the other.
    """
    layout = layouts.column_layout(memory.tokens.shape[1], widest=8)
    all_inputs = pl.ds(0, refs.x.shape[1])

    def load_with_gain(inputs: Slice) -> jax.Array:
        x = load_columns(refs.x, inputs, layout)
        return x if refs.gain is None else apply_gain(x, refs.gain, inputs, plan.offset, layout)

    x = load_with_gain(pl.ds(first_input, memory.tokens.shape[1]))
    largest = None if refs.scales is None else abs(load_with_gain(all_inputs)).max(axis=1)
    if refs.gain is not None:
        factors = norm_factors(load_columns(refs.x, all_inputs, layout), plan.eps)
        if memory.norm_factors is not None:
            _store_padded(memory.norm_factors, factors, layout.reduce(1))
        x = round_to(layouts.scale_rows(x, factors, layout), refs.x.dtype)
        largest = None if largest is None else round_to(largest * factors, refs.x.dtype)
    if largest is not None:
        scales = scales_for(largest, FP8)
        _store_padded(memory.token_scales, scales, layout.reduce(1))
        x = layouts.scale_rows(x, 1 / scales, layout)
    _store_padded(memory.tokens, to_stored(x, memory.tokens.dtype), layout)
    plgpu.commit_smem()


def _store_padded(ref: Ref, rows: jax.Array, layout: Layout) -> None:
    """Stores a row for each token, and zeros up to `GEMV_TOKENS` rows."""
    if missing := GEMV_TOKENS - len(rows):
        rows = jnp.concatenate([rows, plgpu.layout_cast(jnp.zeros((missing, *rows.shape[1:]), rows.dtype), layout)])
    layouts.store_untiled(ref, rows)
