"""Paged attention for Hopper GPUs, in Mosaic GPU.

One thread block serves one block of queries, one KV head and one split of the keys. The query heads
that share the KV head, of one token or of several, are the rows of both matmuls, so each key and
value is read once. A lone warpgroup fetches its own tiles. Several share those that one more fetches.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.blocks import Blocks, block_tokens, cut_blocks, key_span, longest_first, most_blocks
from transom.pallas_kernels.call import NO_SCORE, Operands, Options
from transom.pallas_kernels.jax_versions import store_untiled
from transom.pallas_kernels.mosaic_ring import Ring, RingMemory, Span, iota
from transom.pallas_kernels.mosaic_softmax import LOG2_E, Softmax, Sums
from transom.pallas_kernels.tiles import WGMMA_ROWS, MosaicTiles, row_width

_REGISTERS = {2: (232, 40), 3: (160, 32)}  # For each warpgroup that computes, and for the one that fetches.


def _kernel(
    refs: Operands,  # q is [tokens, kv_heads, group, width]. For the rest, see `_lay_out`.
    blocks_ref: Any,  # [fields of Blocks, blocks], unless there is one query for each sequence.
    out_ref: Any,  # [tokens, kv_heads, splits, group, width]
    lse_ref: Any,  # [blocks, kv_heads, splits, warpgroups, WGMMA_ROWS]
    *,
    rows_smem: Any,  # [warpgroups, WGMMA_ROWS, width]: the queries on their way in, the result on its way out.
    q_barriers: Any,
    k_memory: RingMemory,
    v_memory: RingMemory,
    all_wrote: Any,
    options: Options,
    tiles: MosaicTiles,
) -> None:
    index, split, head = (lax.axis_index(name) for name in ("block", "split", "head"))
    _, _, group, width = refs.q.shape
    _, _, page_size, head_dim = refs.k_pages.shape
    alone = tiles.warpgroups == 1
    warpgroup: Any = 0 if alone else lax.axis_index("warpgroup")
    tokens = _tokens_per_warpgroup(refs)

    def token_rows(offset: Any) -> Any:
        return rows_smem.at[warpgroup, pl.ds(offset * group, group)]

    def load_query(token: jax.Array, offset: Any) -> None:
        plgpu.copy_gmem_to_smem(refs.q.at[token, head], token_rows(offset), q_barriers.at[warpgroup])

    if blocks_ref is None:
        load_query(index, 0)
        length = refs.kv_lens[index]
        block = Blocks(index, index, 1, length - 1, length - 1, *key_span(length - 1, length, options))
    else:
        block = Blocks._make(blocks_ref[field, index] for field in range(len(Blocks._fields)))
    span = Span(block.start, block.stop, page_size, tiles.size)
    first_tile = lax.div(span.num_tiles() * split, tiles.splits)
    num_steps = lax.div(span.num_tiles() * (split + 1), tiles.splits) - first_tile

    def locate(step: Any) -> Any:
        return span.locate(refs.page_table.at[block.seq], first_tile + step)

    def share(jobs: list[Callable[[], None]]) -> None:
        for number, job in enumerate(jobs):
            pl.when(alone or warpgroup == number % tiles.warpgroups)(job)
        plgpu.commit_smem()
        if not alone:
            plgpu.barrier_arrive(all_wrote)
            plgpu.barrier_wait(all_wrote)

    rings = Ring(refs.k_pages, head, k_memory, span, share), Ring(refs.v_pages, head, v_memory, span, share)

    def fetch_first_tiles() -> None:
        for step, pieces in enumerate([locate(step) for step in range(tiles.stages)]):
            for ring in rings:
                pl.when(step < num_steps)(functools.partial(ring.fetch, step, pieces))

    def attend(releaser: Callable[[jax.Array], Callable[[Ring], None]]) -> None:
        skipped = warpgroup * tokens
        size = block.size if alone else jnp.clip(block.size - skipped, 0, tokens)
        queries = block._replace(token=block.token + skipped, position=block.position + skipped, size=size)
        if blocks_ref is not None:
            last = refs.q.shape[0] - 1
            queries = queries._replace(token=jnp.minimum(queries.token, last))
            pl.loop(0, tokens)(lambda offset: load_query(jnp.minimum(queries.token + offset, last), offset))
        softmax = Softmax(refs, options, queries, head, span)
        rows = rows_smem.at[warpgroup]
        plgpu.barrier_wait(q_barriers.at[warpgroup])
        q = plgpu.load(rows, layout=plgpu.Layout.WGMMA, optimized=False)[:, :head_dim]
        q = jnp.where(iota(q.shape, 0) < tokens * group, q, jnp.zeros_like(q))

        def fold_tile(step: jax.Array, sums: Sums) -> Sums:
            return softmax.fold(sums, q, *rings, step, first_tile + step, releaser(step))

        out, lse = softmax.finish(lax.fori_loop(0, num_steps, fold_tile, softmax.begin(head_dim, split)))
        strip = math.gcd(head_dim, width)
        for column in range(0, head_dim, strip):
            store_untiled(rows.at[:, column : column + strip], out[:, column : column + strip].astype(q.dtype))
        plgpu.commit_smem()

        @pl.loop(0, queries.size)
        def _(offset: jax.Array) -> None:
            plgpu.copy_smem_to_gmem(token_rows(offset), out_ref.at[queries.token + offset, head, split])

        store_untiled(lse_ref.at[index, head, split, warpgroup], lse)
        plgpu.wait_smem_to_gmem(0)

    def refill(step: jax.Array) -> Callable[[Ring], None]:
        later = step + tiles.stages
        pieces = locate(later)  # Before the wait for this tile, which then hides the latency of reading the table.
        return lambda ring: pl.when(later < num_steps)(lambda: ring.fetch(later, pieces))

    def hand_back(step: jax.Array) -> Callable[[Ring], None]:
        return lambda ring: pl.when(step + tiles.stages < num_steps)(
            lambda: plgpu.barrier_arrive(ring.memory.emptied.at[ring.stage(step)])
        )

    def work() -> None:
        if alone:
            fetch_first_tiles()
            return attend(refill)

        @pl.when(warpgroup < tiles.warpgroups)
        def _() -> None:
            plgpu.set_max_registers(_REGISTERS[tiles.warpgroups][0], action="increase")
            attend(hand_back)

        @pl.when(warpgroup == tiles.warpgroups)
        def _() -> None:
            plgpu.set_max_registers(_REGISTERS[tiles.warpgroups][1], action="decrease")
            fetch_first_tiles()

            @pl.loop(tiles.stages, num_steps)
            def _(step: jax.Array) -> None:
                pieces = locate(step)
                for ring in rings:
                    plgpu.barrier_wait(ring.memory.emptied.at[ring.stage(step)])
                    ring.fetch(step, pieces)

    pl.when(block.size > 0)(work)


def _tokens_per_warpgroup(laid_out: Operands) -> int:
    return 1 if laid_out.cu_q_lens is None else min(WGMMA_ROWS // laid_out.q.shape[2], laid_out.q.shape[0])


def _lay_out(operands: Operands) -> Operands:
    """Puts what varies by query head or by token in the order of a warpgroup's rows."""
    tokens, heads, head_dim = operands.q.shape
    kv_heads = operands.k_pages.shape[1]
    group = heads // kv_heads

    def by_row(per_head: jax.Array) -> jax.Array:  # [kv_heads, WGMMA_ROWS]
        return jnp.tile(per_head.reshape(kv_heads, group), (1, WGMMA_ROWS))[:, :WGMMA_ROWS]

    q = jnp.pad(operands.q, ((0, 0), (0, 0), (0, row_width(head_dim) - head_dim)))
    return operands._replace(
        q=q.reshape(tokens, kv_heads, group, -1),
        # XLA may pass a slice of a larger array by its address, which Mosaic refuses unless it is 256-byte
        # aligned. Clamping gives the table a buffer of its own, which the layers of a step then share.
        page_table=jnp.maximum(operands.page_table, -1),
        cu_q_lens=jax.tree.map(lambda bounds: jnp.maximum(bounds, 0), operands.cu_q_lens),
        skips=jax.tree.map(lambda x: jnp.pad(jnp.repeat(x, group, axis=1), ((0, 0), (0, WGMMA_ROWS))), operands.skips),
        sinks=jax.tree.map(by_row, operands.sinks),
        alibi_slopes=jax.tree.map(by_row, operands.alibi_slopes),
    )


@functools.partial(jax.jit, static_argnames=("options", "tiles"))
def mosaic_attention(operands: Operands, *, options: Options, tiles: MosaicTiles) -> tuple[jax.Array, jax.Array]:
    laid_out, dtype, head_dim = _lay_out(operands), operands.q.dtype, operands.q.shape[2]
    tokens, kv_heads, group, width = laid_out.q.shape
    per_warpgroup = _tokens_per_warpgroup(laid_out)
    size = tiles.warpgroups * per_warpgroup
    count = most_blocks(operands, size)
    # The GPU starts blocks in order, so the short ones fill the gaps at the end.
    blocks = None if operands.cu_q_lens is None else longest_first(cut_blocks(operands, options, size, count))
    shared = tiles.warpgroups > 1
    out, lse = plgpu.kernel(
        functools.partial(_kernel, options=options, tiles=tiles),
        out_type=(
            jax.ShapeDtypeStruct((tokens, kv_heads, tiles.splits, group, width), dtype),
            jax.ShapeDtypeStruct((count, kv_heads, tiles.splits, tiles.warpgroups, WGMMA_ROWS), jnp.float32),
        ),
        scratch_types={
            "rows_smem": plgpu.SMEM((tiles.warpgroups, WGMMA_ROWS, width), dtype),
            "q_barriers": plgpu.Barrier(num_arrivals=per_warpgroup, num_barriers=tiles.warpgroups),
            "k_memory": RingMemory.plan(operands.k_pages, dtype, tiles),
            "v_memory": RingMemory.plan(operands.v_pages, dtype, tiles),
            "all_wrote": plgpu.Barrier(num_arrivals=tiles.warpgroups) if shared else None,
        },
        grid=(count, tiles.splits, kv_heads),
        grid_names=("block", "split", "head"),
        **({"num_threads": tiles.warpgroups + 1, "thread_name": "warpgroup"} if shared else {}),
        kernel_name="transom_paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(laid_out, None if blocks is None else jnp.stack(blocks))

    lse = lse[..., : per_warpgroup * group].reshape(count, kv_heads, tiles.splits, size, group)
    if blocks is None:
        lse = lse[:, :, :, 0]
    else:
        owners = block_tokens(blocks, size, tokens).reshape(-1)
        place = jnp.zeros(tokens, jnp.int32).at[owners].set(jnp.arange(len(owners), dtype=jnp.int32), mode="drop")
        lse = lse[place // size, :, :, place % size]
    out, lse = _merge_splits(out[..., :head_dim], lse[..., None])
    return out.reshape(operands.q.shape), jnp.where(lse <= NO_SCORE, -jnp.inf, lse / LOG2_E).reshape(tokens, -1)


def _merge_splits(out: jax.Array, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Averages the splits, axis 2, by their softmax denominators."""
    if out.shape[2] == 1:
        return out, lse
    # Unrolled, because XLA launches more kernels for reductions.
    outs, lses = jnp.unstack(out, axis=2), jnp.unstack(lse, axis=2)
    top = functools.reduce(jnp.maximum, lses)
    shares = [jnp.exp2(each - top) for each in lses]
    total, denominator = functools.reduce(jnp.add, map(jnp.multiply, shares, outs)), sum(shares)
    return (total / denominator).astype(out.dtype), top + jnp.log2(denominator)
