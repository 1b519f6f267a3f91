"""Paged attention for Hopper GPUs, in Mosaic GPU.

One thread block serves one KV head of one part of the schedule: a block of queries and some of its
keys. The query heads that share the KV head, of one token or of several, are the rows of both matmuls,
so each key and value is read once. A lone warpgroup fetches its own 16-bit tiles. Otherwise further
warpgroups fetch and widen them.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.call import NO_SCORE, Operands, Options
from transom.pallas_kernels.jax_versions import store_untiled
from transom.pallas_kernels.mosaic_merge import Exchange
from transom.pallas_kernels.mosaic_ring import Ring, RingMemory, Span, iota, swizzled
from transom.pallas_kernels.mosaic_rows import block_and_head
from transom.pallas_kernels.mosaic_softmax import LOG2_E, Softmax, Sums
from transom.pallas_kernels.schedule import Part, Schedule, plan
from transom.pallas_kernels.storage import LARGEST
from transom.pallas_kernels.tiles import WGMMA_ROWS, MosaicTiles, row_width


class _Memory(NamedTuple):
    # Two views of the same bytes, each `[warpgroups, WGMMA_ROWS, ...]`: plain rows, for the queries on their way in
    # and the result on its way out, and the queries as wgmma reads them. They cannot stay in registers, where
    # ptxas 13.0 lets the softmax weights overwrite them.
    rows: Any
    q_barriers: Any
    k: RingMemory
    v: RingMemory
    turns: Any  # A barrier, if two warpgroups compute.


def _fetchers(operands: Operands, tiles: MosaicTiles) -> int:
    """Warpgroups that only fetch. Widening takes two to keep up with one that computes."""
    return 1 if tiles.warpgroups > 1 else 2 * (operands.k_pages.dtype in LARGEST)


def _registers(operands: Operands, tiles: MosaicTiles) -> tuple[int, int]:
    """For each warpgroup that computes, and for each that fetches. Three have 504 between them."""
    if tiles.warpgroups == 1:
        return 232, 136
    return (216, 72) if operands.k_pages.dtype in LARGEST else (232, 40)


def _kernel(
    refs: Operands,  # q is [tokens, kv_heads, group, width]. For the rest, see `_lay_out`.
    parts_ref: Any,  # [parts, fields of Part]
    out_ref: Any,  # Like q.
    exchange: Exchange,
    memory: _Memory,
    *,
    fields: Any,
    options: Options,
    tiles: MosaicTiles,
) -> None:
    index, head = block_and_head(refs.q.shape[1])
    part: Part = jax.tree.unflatten(fields, [parts_ref[index, field] for field in range(fields.num_leaves)])
    span = Span(part.block.start, part.block.stop, refs.k_pages.shape[2], tiles.size)
    table_row, fetchers = refs.page_table.at[part.block.seq], _fetchers(refs, tiles)
    rings = [
        Ring(refs.k_pages, table_row, head, memory.k, span, clears=False),
        Ring(refs.v_pages, table_row, head, memory.v, span, clears=True),
    ]
    attend = functools.partial(_attend, refs, out_ref, exchange, memory, part, rings, options, tiles)

    def fetch_first_tiles(own: list[Ring]) -> None:
        for step, pieces in enumerate([own[0].locate(step) for step in range(tiles.stages)]):
            for ring in own:
                ring.fetch(step, pieces)

    def serve(own: list[Ring]) -> None:
        plgpu.set_max_registers(_registers(refs, tiles)[1], action="decrease")
        fetch_first_tiles(own)

        @pl.loop(0, span.num_tiles())
        def _(step: jax.Array) -> None:
            for ring in own:
                ring.serve(step)

    @pl.when(part.block.size > 0)
    def _() -> None:
        if not fetchers:
            fetch_first_tiles(rings)
            return attend(0)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup < tiles.warpgroups)
        def _() -> None:
            plgpu.set_max_registers(_registers(refs, tiles)[0], action="increase")
            attend(warpgroup if tiles.warpgroups > 1 else 0)

        for number in range(fetchers):
            pl.when(warpgroup == tiles.warpgroups + number)(functools.partial(serve, rings[number::fetchers]))


def _attend(
    refs: Operands,
    out_ref: Any,
    exchange: Exchange,
    memory: _Memory,
    part: Part,
    rings: list[Ring],
    options: Options,
    tiles: MosaicTiles,
    warpgroup: Any,
) -> None:
    """What one warpgroup computes, from its queries to its result."""
    (k, v), block, total, (group, width) = rings, part.block, refs.q.shape[0], refs.q.shape[2:]
    head, head_dim, tokens = k.head, k.pool.shape[3], _tokens_per_warpgroup(refs)
    rows, q = (view.at[warpgroup] for view in memory.rows)
    skipped, arrived = warpgroup * tokens, memory.q_barriers.at[warpgroup]
    queries = block._replace(
        token=jnp.minimum(block.token + skipped, total - 1),
        position=block.position + skipped,
        size=jnp.clip(block.size - skipped, 0, tokens),
    )

    @pl.loop(0, tokens)
    def _(offset: jax.Array) -> None:
        source = refs.q.at[jnp.minimum(queries.token + offset, total - 1), head]
        plgpu.copy_gmem_to_smem(source, rows.at[pl.ds(offset * group, group)], arrived)

    plgpu.barrier_wait(arrived)
    loaded = plgpu.load(rows, layout=plgpu.Layout.WGMMA, optimized=False)[:, :head_dim]
    loaded = jnp.where(iota(loaded.shape, 0) < tokens * group, loaded, jnp.zeros_like(loaded))
    softmax = Softmax(refs, options, queries, head, k.span, memory.turns)
    softmax.turn()  # Both have read their plain rows.
    q[...] = -loaded if options.scale < 0 else loaded
    plgpu.commit_smem()

    def fold_tile(step: jax.Array, sums: Sums) -> Sums:
        return softmax.fold(sums, q, k, v, step, None if _fetchers(refs, tiles) else k.locate(step + tiles.stages))

    if memory.turns is not None:  # The second falls half a step behind.
        pl.when(warpgroup == 1)(softmax.turn)
    sums = lax.fori_loop(0, k.span.num_tiles(), fold_tile, softmax.begin(part.split))
    if memory.turns is not None:  # It catches up, and neither needs `q` any more.
        pl.when(warpgroup == 0)(softmax.turn)
    out, lse = softmax.finish(sums)
    strip = math.gcd(head_dim, width)
    for column in range(0, head_dim, strip):
        store_untiled(rows.at[:, column : column + strip], out[:, column : column + strip].astype(q.dtype))
    plgpu.commit_smem()
    store_untiled(exchange.lses.at[head, warpgroup, part.slot], lse)
    if tiles.splits > 1:
        likely = -(-tiles.splits * tokens * tiles.warpgroups // total)
        pl.when(part.splits > 1)(lambda: exchange.merge(rows, part, (head, warpgroup), queries.size * group, likely))

    @pl.loop(0, jnp.where(part.split == part.splits - 1, queries.size, 0))
    def _(offset: jax.Array) -> None:
        plgpu.copy_smem_to_gmem(rows.at[pl.ds(offset * group, group)], out_ref.at[queries.token + offset, head])

    plgpu.wait_smem_to_gmem(0)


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
    _, kv_heads, group, width = laid_out.q.shape
    per_warpgroup = _tokens_per_warpgroup(laid_out)
    size = tiles.warpgroups * per_warpgroup
    schedule = plan(operands, options, size, tiles)
    columns, fields = jax.tree.flatten(schedule.parts)
    slots, fetchers = len(schedule.parts.slot), _fetchers(operands, tiles)
    rows = (tiles.warpgroups, WGMMA_ROWS)
    views = plgpu.SMEM((*rows, width), dtype), swizzled((*rows, head_dim), dtype)
    memory = _Memory(
        rows=plgpu.RefUnion(*views),
        q_barriers=plgpu.Barrier(num_arrivals=per_warpgroup, num_barriers=tiles.warpgroups),
        k=RingMemory.plan(operands.k_pages, dtype, tiles, alone=not fetchers),
        v=RingMemory.plan(operands.v_pages, dtype, tiles, alone=not fetchers),
        turns=plgpu.Barrier(num_arrivals=2) if tiles.warpgroups == 2 else None,
    )
    out, exchange = plgpu.kernel(
        functools.partial(_kernel, fields=fields, options=options, tiles=tiles),
        out_type=(
            jax.ShapeDtypeStruct(laid_out.q.shape, dtype),
            Exchange.plan((kv_heads, tiles.warpgroups, slots), per_warpgroup * group, width, dtype, tiles.splits > 1),
        ),
        scratch_types=[memory],
        grid=(slots * kv_heads,),
        grid_names=("block",),
        **({"num_threads": tiles.warpgroups + fetchers, "thread_name": "warpgroup"} if fetchers else {}),
        kernel_name="transom_paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(laid_out, jnp.stack(columns, axis=1))
    lses = exchange.lses[..., : per_warpgroup * group].reshape(kv_heads, tiles.warpgroups, slots, -1, group)
    lses = lses.transpose(2, 1, 3, 0, 4).reshape(slots * size, -1)
    return out[..., :head_dim].reshape(operands.q.shape), _merge_lses(lses, schedule, size, tiles.splits)


def _merge_lses(lses: jax.Array, schedule: Schedule, size: int, splits: int) -> jax.Array:
    """In XLA, which leaves it out unless the caller uses it."""
    part = jnp.arange(splits, dtype=jnp.int32)[:, None]
    lses = lses.at[schedule.rows[None] + part * size].get(mode="clip")
    seen = (part < schedule.counts[None])[..., None] & ~(lses <= NO_SCORE)
    return jax.nn.logsumexp(jnp.where(seen, lses / LOG2_E, -jnp.inf), axis=0)
