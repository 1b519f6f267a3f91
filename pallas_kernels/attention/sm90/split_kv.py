"""The split-KV merge, by which the thread blocks that share a query block's keys combine their results in the kernel.

Each split stores its partial result in global memory and adds one to its block's counter. Whichever split arrives last
merges, always in the order of the slots. No thread block waits for another, so they may run in any order.

Zeroing the counters beforehand would cost a launch in every layer, so the first split to start does that. It knows a
counter that is in use by a tag in its upper 56 bits, which follows from its address. No tag outlives the kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.attention.problem import NO_SCORE, Result
from transom.pallas_kernels.attention.schedule import WorkItem
from transom.pallas_kernels.mosaic import layouts
from transom.pallas_kernels.mosaic.layouts import Index, Layout, Ref, Slice, load_untiled, scale_rows
from transom.pallas_kernels.mosaic.ptx import inline_ptx

_IN_FLIGHT = 2**14  # Elements that a warpgroup loads at once.

# The warpgroup's first thread looks after the counter, whose address is in the register `address`.
_FIRST_THREAD = """
    .reg .pred idle, is_last, untagged; .reg .u32 thread, barrier, arrived; .reg .u64 tag, seen, difference;
    mov.u32 thread, %tid.x; and.b32 arrived, thread, 127; setp.ne.u32 idle, arrived, 0;
"""
# If the swap fails, another split has set the tag since the load.
_OPEN = """
    mad.lo.u64 tag, address, 0x9E3779B97F4A7C15, 0x7F4A7C15F39CC061; and.b64 tag, tag, 0xFFFFFFFFFFFFFF00;
    mov.u64 seen, tag; @!idle ld.relaxed.gpu.u64 seen, [address];
    xor.b64 difference, seen, tag; setp.gt.u64 untagged, difference, 255;
    @untagged atom.relaxed.gpu.cas.b64 seen, [address], seen, tag;
    mov.u32 result, 0;
"""
# The first barrier puts all the warpgroup's stores before the release. Mosaic gives warpgroup n the barrier n + 1.
_ARRIVE = """
    shr.u32 barrier, thread, 7; add.u32 barrier, barrier, 1; barrier.sync barrier, 128;
    mov.u64 seen, 0; @!idle atom.acq_rel.gpu.add.u64 seen, [address], 1;
    cvt.u32.u64 arrived, seen; and.b32 arrived, arrived, 255; add.u32 arrived, arrived, 1;
    setp.eq.and.u32 is_last, arrived, number, !idle;
    @is_last st.relaxed.gpu.u64 [address], 0;
    barrier.red.popc.u32 result, barrier, 128, is_last;
"""


def open_counter(counter: Ref) -> None:
    """Sets a counter to zero, unless another split has done so. Each must call this before `arrive`."""
    inline_ptx(_FIRST_THREAD + _OPEN, counter, jnp.int32(0))


def arrive(counter: Ref, num_splits: jax.Array) -> jax.Array:
    """Publishes the warpgroup's stores, and returns whether it is the last to do so. That one sees all the others'."""
    return inline_ptx(_FIRST_THREAD + _ARRIVE, counter, num_splits) > 0


class Workspace(NamedTuple):
    """The splits' partial results, in global memory. Every shape begins with `[kv_heads, warpgroups, slots]`."""

    lses: Ref  # [..., height]: log-sum-exps in base 2.
    outs: Ref  # [..., rows, width], or None if no block is ever split.
    counters: Ref  # [..., 2] uint32, which is one 64-bit counter, in a block's first slot. None likewise.

    @classmethod
    def request(
        cls, shape: tuple[int, ...], rows: int, tile: tuple[int, int], dtype: np.dtype, *, split: bool
    ) -> "Workspace":
        """Describes the arrays, as kernel outputs. A warpgroup's result is the first `rows` rows of a `tile`."""
        height, width = tile
        lses = jax.ShapeDtypeStruct((*shape, height), jnp.float32)
        if not split:
            return cls(lses, None, None)
        outs = jax.ShapeDtypeStruct((*shape, max(pl.next_power_of_2(rows), 4), width), dtype)
        return cls(lses, outs, jax.ShapeDtypeStruct((*shape, 2), jnp.uint32))

    def prepare(self, item: WorkItem, place: tuple[Index, Index]) -> None:
        """Readies the counter for `merge`. It waits for global memory, so call it while the first tiles arrive."""
        pl.when(item.num_splits > 1)(lambda: open_counter(self.counters.at[*place, item.slot - item.split]))

    def merge(
        self, rows: Ref, item: WorkItem, place: tuple[Index, Index], live_rows: jax.Array, likely_splits: int
    ) -> jax.Array:
        """Publishes this split's result, and returns whether it came last. If so, `rows` get the merged result.

        Args:
            rows: This split's result, in shared memory.
            item: This split.
            place: The KV head and the warpgroup.
            live_rows: How many of `rows` belong to queries.
            likely_splits: How many splits a block is expected to have, which sets how far the merge is unrolled.
        """
        lses, outs, counters = (array.at[place] for array in self)
        height, width = outs.shape[1:]
        chunk_rows = min(height, 16)
        layout = layouts.result_layout(chunk_rows, width)
        unroll = min(max(likely_splits, 2), _IN_FLIGHT // (chunk_rows * width), 16)
        first_slot = item.slot - item.split

        def for_each_chunk(work: Callable[[Slice], None]) -> None:
            num_chunks = lax.div(live_rows + chunk_rows - 1, chunk_rows)
            pl.loop(0, num_chunks)(lambda n: work(pl.ds(n * chunk_rows, chunk_rows)))

        def publish(chunk: Slice) -> None:
            layouts.store_untiled(outs.at[item.slot, chunk], load_untiled(rows.at[chunk], layout))

        def collect(chunk: Slice) -> None:
            merged, _ = merge_states(outs.at[:, chunk], lses.at[:, chunk], first_slot, item.num_splits, unroll, layout)
            layouts.store_rows(rows.at[chunk], merged)

        for_each_chunk(publish)
        is_last = arrive(counters.at[first_slot], item.num_splits)

        @pl.when(is_last)
        def _merge_all() -> None:
            for_each_chunk(collect)
            plgpu.commit_smem()

        return is_last


def merge_states(outs: Ref, lses: Ref, first: Index, count: Index, unroll: int, layout: Layout) -> Result:
    """Merges `count` partial results from slot `first` on, and returns the result and its base-2 log-sum-exp.

    The result is their average, weighted by their softmax denominators. `unroll` of them are loaded at once.
    """
    shape = outs.shape[1:]

    def load(number: jax.Array) -> Result:
        """Loads one partial result. One past the last has a weight of zero."""
        slot = first + jnp.minimum(number, count - 1)
        lse = load_untiled(lses.at[slot], layout.reduce(1))
        return load_untiled(outs.at[slot], layout), lse + jnp.where(number < count, 0, -jnp.inf)

    def accumulate(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        acc, old_max, total = carry
        partials = [load(step * unroll + offset) for offset in range(unroll)]
        new_max = old_max
        for _, lse in partials:
            new_max = jnp.maximum(new_max, lse)
        rescale = jnp.exp2(old_max - new_max)
        acc = scale_rows(acc, rescale, layout)
        total *= rescale
        for out, lse in partials:
            weight = jnp.exp2(lse - new_max)
            acc += scale_rows(out.astype(jnp.float32), weight, layout)
            total += weight
        return acc, new_max, total

    zeros = plgpu.layout_cast(jnp.zeros(shape[0], jnp.float32), layout.reduce(1))
    steps = lax.div(count + unroll - 1, unroll)
    initial = layouts.broadcast(zeros, 0, shape, layout), zeros + NO_SCORE, zeros
    acc, row_max, total = lax.fori_loop(0, steps, accumulate, initial)
    return scale_rows(acc, 1 / total, layout), row_max + jnp.log2(total)
