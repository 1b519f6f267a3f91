"""The paged attention kernel for Hopper GPUs, in Mosaic GPU.

One thread block serves one KV head of one work item: a block of queries and a range of its keys (`schedule.py`). Under
GQA, the query heads that share the KV head are the rows of both matmuls, for one token or for several, so each key and
value is read once. Tiles of them arrive through `kv_pipeline.py`. Decoding with few rows runs the online softmax in
`softmax_mma.py`, and all else runs the one in `softmax_wgmma.py`. `split_kv.py` merges the results of a split block.

A single consumer warpgroup fetches its own tiles. The kernel is warp-specialised, with producer warpgroups that only
fetch, when two consumers share the tiles or when 8-bit tiles must be dequantised for wgmma.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.attention.blocks import Blocks
from transom.pallas_kernels.attention.problem import NO_SCORE, Operands, Options, Result
from transom.pallas_kernels.attention.schedule import Schedule, WorkItem, plan_schedule
from transom.pallas_kernels.attention.sm90.kv_pipeline import KeySpan, PageIds, Ring, RingMemory
from transom.pallas_kernels.attention.sm90.operands import OperandRefs, lay_out
from transom.pallas_kernels.attention.sm90.softmax_mma import WarpResults, mma_softmax
from transom.pallas_kernels.attention.sm90.softmax_wgmma import LOG2_E, WgmmaSoftmax
from transom.pallas_kernels.attention.sm90.split_kv import Workspace
from transom.pallas_kernels.attention.tiles import MosaicTiles
from transom.pallas_kernels.formats import LARGEST
from transom.pallas_kernels.mosaic.hardware import MMA_ROWS, WGMMA_ROWS
from transom.pallas_kernels.mosaic.launch import await_inputs
from transom.pallas_kernels.mosaic.layouts import Index, Ref, block_and_head, store_untiled, swizzled


class _Memory(NamedTuple):
    """A thread block's shared memory."""

    # Views of the same bytes, each `[warpgroups, height, ...]`. The first has plain rows, for the queries on their way
    # in and the result on its way out. The second, only for wgmma, has the queries swizzled. They cannot stay in
    # registers, where ptxas 13.0 lets the softmax weights overwrite them.
    rows: Ref
    q_barriers: Ref
    k: RingMemory
    v: RingMemory
    ping_pong: Ref  # The barrier at which two consumers alternate, or None.
    warp_results: WarpResults | None  # Only for `mma_softmax`.


@functools.partial(jax.jit, static_argnames=("options", "tiles"))
def mosaic_attention(
    operands: Operands, position_offsets: jax.Array | None = None, *, options: Options, tiles: MosaicTiles
) -> Result:
    """Schedules the work and launches the kernel. Returns the attention output and its log-sum-exp.

    With `position_offsets`, which are whole pages, the tiles of keys lie at fixed absolute positions.
    """
    dtype = operands.q.dtype
    head_dim = operands.q.shape[2]
    inputs = lay_out(operands)
    _, kv_heads, group, width = inputs.q.shape
    block_size = tiles.warpgroups * inputs.tokens_per_warpgroup
    with jax.named_scope("attention_schedule"):
        schedule = plan_schedule(operands, options, block_size, tiles)
        blocks = schedule.items.block
        origins = None
        if position_offsets is not None:
            lead = (blocks.start + position_offsets[blocks.seq]) % tiles.size
            origins = jnp.where(blocks.start < blocks.stop, blocks.start - lead, blocks.start)
        # Each work item becomes one row of an integer table.
        fields, structure = jax.tree.flatten((schedule.items, origins, _first_pages(blocks, origins, operands, tiles)))
        work_table = jnp.stack(fields, axis=1)

    producers = _num_producers(inputs, tiles)
    height = MMA_ROWS if inputs.uses_mma else WGMMA_ROWS
    plain = plgpu.SMEM((tiles.warpgroups, height, width), dtype)
    for_wgmma = swizzled((tiles.warpgroups, height, head_dim), dtype)
    memory = _Memory(
        rows=[plain] if inputs.uses_mma else plgpu.RefUnion(plain, for_wgmma),
        q_barriers=plgpu.Barrier(num_arrivals=inputs.tokens_per_warpgroup, num_barriers=tiles.warpgroups),
        k=RingMemory.request(operands.k_pages, dtype, tiles, has_producer=producers > 0),
        v=RingMemory.request(operands.v_pages, dtype, tiles, has_producer=producers > 0),
        ping_pong=plgpu.Barrier(num_arrivals=2) if tiles.warpgroups == 2 else None,
        warp_results=WarpResults.request(head_dim, dtype) if inputs.uses_mma else None,
    )
    slots = len(work_table)
    slots_shape = kv_heads, tiles.warpgroups, slots
    live_rows = inputs.tokens_per_warpgroup * group
    threads: dict[str, Any] = {"num_threads": tiles.warpgroups + producers, "thread_name": "warpgroup"}
    out, workspace = plgpu.kernel(
        functools.partial(_kernel, structure=structure, options=options, tiles=tiles),
        out_type=(
            jax.ShapeDtypeStruct(inputs.q.shape, dtype),
            Workspace.request(slots_shape, live_rows, (height, width), dtype, split=tiles.splits > 1),
        ),
        scratch_types=[memory],
        grid=(slots * kv_heads,),
        grid_names=("block",),
        kernel_name="transom_paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        **(threads if producers else {}),
    )(inputs, work_table)
    lses = workspace.lses[..., :live_rows].reshape(*slots_shape, -1, group)
    lses = lses.transpose(2, 1, 3, 0, 4).reshape(slots * block_size, -1)  # [slots * queries of a block, heads]
    return out[..., :head_dim].reshape(operands.q.shape), _merge_lses(lses, schedule, block_size, tiles.splits)


def _first_pages(blocks: Blocks, origins: jax.Array | None, operands: Operands, tiles: MosaicTiles) -> list[PageIds]:
    """Returns the pages that first fill each stage. Looking them up here spares each thread block a memory access."""
    span = KeySpan(blocks.start, blocks.stop, operands.k_pages.shape[2], tiles.size, origins)
    columns = [span.table_columns(step) for step in range(tiles.stages)]
    return jax.tree.map(lambda column: operands.page_table.at[blocks.seq, column].get(mode="clip"), columns)


def _merge_lses(lses: jax.Array, schedule: Schedule, block_size: int, splits: int) -> jax.Array:
    """Combines the splits' base-2 log-sum-exps into each token's natural one. XLA drops this if it is unused."""
    split = jnp.arange(splits, dtype=jnp.int32)[:, None]
    lses = lses.at[schedule.rows[None] + split * block_size].get(mode="clip")
    saw_keys = (split < schedule.num_splits[None])[..., None] & ~(lses <= NO_SCORE)
    return jax.nn.logsumexp(jnp.where(saw_keys, lses / LOG2_E, -jnp.inf), axis=0)


def _num_producers(refs: OperandRefs, tiles: MosaicTiles) -> int:
    """Returns how many warpgroups only fetch. It takes two to dequantise as fast as one consumer multiplies."""
    if tiles.warpgroups > 1:
        return 1
    return 2 if refs.k_pages.dtype in LARGEST and not refs.uses_mma else 0


def _register_limits(refs: OperandRefs, tiles: MosaicTiles) -> tuple[int, int]:
    """Returns the registers for a consumer's thread and for a producer's. Three warpgroups have 504 between them."""
    if tiles.warpgroups == 1:
        return 232, 136
    return (216, 72) if refs.k_pages.dtype in LARGEST else (232, 40)


def _kernel(
    refs: OperandRefs,
    work_table: Ref,
    out_ref: Ref,  # Like `refs.q`.
    workspace: Workspace,
    memory: _Memory,
    *,
    structure: jax.tree_util.PyTreeDef,  # Of a row of `work_table`.
    options: Options,
    tiles: MosaicTiles,
) -> None:
    """Reads this thread block's work item, and gives each of its warpgroups a role."""
    await_inputs()
    index, head = block_and_head(refs.q.shape[1])
    fields = [work_table[index, n] for n in range(structure.num_leaves)]
    item, origin, first_pages = jax.tree.unflatten(structure, fields)
    span = KeySpan(item.block.start, item.block.stop, refs.k_pages.shape[2], tiles.size, origin)
    table_row = refs.page_table.at[item.block.seq]
    k = Ring(refs.k_pages, table_row, head, memory.k, span, zero_outside_span=False)
    v = Ring(refs.v_pages, table_row, head, memory.v, span, zero_outside_span=True)
    producers = _num_producers(refs, tiles)
    consumer_registers, producer_registers = _register_limits(refs, tiles)

    def fill_pipeline(rings: list[Ring]) -> None:
        for step, pages in enumerate(first_pages):
            for ring in rings:
                ring.fetch(step, pages)

    def consume(warpgroup: Index) -> None:
        queries = _fetch_queries(refs, memory, item, head, warpgroup)  # First, or they would queue behind the tiles.
        if not producers:
            fill_pipeline([k, v])
        if tiles.splits > 1:
            workspace.prepare(item, (head, warpgroup))
        rows, *swizzled_q = (view.at[warpgroup] for view in memory.rows)
        plgpu.barrier_wait(memory.q_barriers.at[warpgroup])
        if memory.warp_results is not None:
            lse = mma_softmax(refs, options, item, k, v, rows, memory.warp_results)
        else:
            softmax = WgmmaSoftmax(refs, options, queries, head, span, memory.ping_pong)
            lse = softmax.run(k, v, rows, swizzled_q[0], item.split, warpgroup)
        plgpu.commit_smem()
        store_untiled(workspace.lses.at[head, warpgroup, item.slot], lse)
        num_results = queries.size
        if tiles.splits > 1:
            likely_splits = -(-tiles.splits * refs.tokens_per_warpgroup * tiles.warpgroups // refs.q.shape[0])

            def merge_splits() -> jax.Array:
                is_last = workspace.merge(rows, item, (head, warpgroup), queries.size * refs.group, likely_splits)
                return jnp.where(is_last, queries.size, 0)  # The others do not hold the merged result.

            num_results = lax.cond(item.num_splits > 1, merge_splits, lambda: queries.size)

        @pl.loop(0, num_results)
        def _store_token(offset: jax.Array) -> None:
            source = rows.at[pl.ds(offset * refs.group, refs.group)]
            plgpu.copy_smem_to_gmem(source, out_ref.at[queries.token + offset, head])

        plgpu.wait_smem_to_gmem(0)

    def produce(rings: list[Ring]) -> None:
        plgpu.set_max_registers(producer_registers, action="decrease")
        fill_pipeline(rings)

        @pl.loop(0, span.num_tiles())
        def _produce_tile(step: jax.Array) -> None:
            for ring in rings:
                ring.produce(step)

    @pl.when(item.block.size > 0)
    def _assign_roles() -> None:
        if not producers:
            consume(0)
            return
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup < tiles.warpgroups)
        def _consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            consume(warpgroup if tiles.warpgroups > 1 else 0)

        for number, rings in enumerate([[k, v]] if producers == 1 else [[k], [v]]):
            pl.when(warpgroup == tiles.warpgroups + number)(functools.partial(produce, rings))


def _fetch_queries(refs: OperandRefs, memory: _Memory, item: WorkItem, head: jax.Array, warpgroup: Index) -> Blocks:
    """Starts to load one consumer's share of the block's queries, and returns that share."""
    last_token = refs.q.shape[0] - 1
    skipped = warpgroup * refs.tokens_per_warpgroup
    plain_rows = next(iter(memory.rows))
    queries = item.block._replace(
        token=jnp.minimum(item.block.token + skipped, last_token),
        position=item.block.position + skipped,
        size=jnp.clip(item.block.size - skipped, 0, refs.tokens_per_warpgroup),
    )

    @pl.loop(0, refs.tokens_per_warpgroup)
    def _fetch_token(offset: jax.Array) -> None:
        source = refs.q.at[jnp.minimum(queries.token + offset, last_token), head]
        target = plain_rows.at[warpgroup, pl.ds(offset * refs.group, refs.group)]
        plgpu.copy_gmem_to_smem(source, target, memory.q_barriers.at[warpgroup])

    return queries
