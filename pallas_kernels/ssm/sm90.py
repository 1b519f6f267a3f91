"""The gated delta rule for a few tokens of each sequence, in one kernel for Hopper.

Decoding is bound by the states' traffic. A thread block reads some rows of one head's state into registers, applies the
tokens one by one, and writes the rows back in place. Rows are independent, since each belongs to one element of v.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.mosaic import layouts
from transom.pallas_kernels.mosaic.hardware import LANES
from transom.pallas_kernels.mosaic.layouts import Ref, broadcast
from transom.pallas_kernels.ssm.gated_delta import DeltaChunk


@functools.partial(jax.jit, static_argnames=("tile_rows", "keep"))
def mosaic_delta(
    states: jax.Array, chunk: DeltaChunk, rows: jax.Array, fresh: jax.Array, *, tile_rows: int, keep: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the states, and the outputs in the shape of `chunk.v`. Without `keep`, no state changes.

    `rows` are the sequences' rows of `states`. One that is out of range is skipped, and its outputs are undefined.
    """
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        run = functools.partial(_advance, tile_rows=tile_rows, keep=keep)
        return jax.custom_batching.sequential_vmap(run)(states, chunk, jnp.stack([rows, fresh]).astype(jnp.int32))


def _advance(
    states: jax.Array, chunk: DeltaChunk, places: jax.Array, *, tile_rows: int, keep: bool
) -> tuple[jax.Array, jax.Array]:
    seqs, size, groups, group_size, head_dim = chunk.v.shape
    shape = tile_rows, states.shape[-1]
    layout = layouts.row_layout(*shape, vector=min(shape[1] // LANES, 4))
    tiles = head_dim // tile_rows
    written = jax.new_ref(states) if keep else None

    def kernel(read: Ref, q_ref: Ref, k_ref: Ref, v_ref: Ref, gates_ref: Ref, places_ref: Ref, y_ref: Ref) -> None:
        seq, tile = layouts.block_and_head(groups * group_size * tiles)
        group, head = lax.div(tile, group_size * tiles), lax.rem(lax.div(tile, tiles), group_size)
        span = pl.ds(lax.rem(tile, tiles) * tile_rows, tile_rows)
        row = places_ref[0, seq]

        def on_every_row(ref: Ref, token: int) -> jax.Array:
            return broadcast(layouts.load_untiled(ref.at[seq, token, group], layout.reduce(0)), 1, shape, layout)

        @pl.when(row < len(states))
        def _apply_tokens() -> None:
            stored = (read if written is None else written).at[row, group, head, span]
            is_fresh = plgpu.layout_cast(jnp.full(shape, places_ref[1, seq]), layout) > 0
            state = jnp.where(is_fresh, 0, layouts.load_untiled(stored, layout))
            for token in range(size):
                key = on_every_row(k_ref, token)
                value = layouts.load_untiled(v_ref.at[seq, token, group, head, span], layout.reduce(1))
                state *= gates_ref[0, seq, token, group, head]
                correction = (value - (state * key).sum(axis=1)) * gates_ref[1, seq, token, group, head]
                state += layouts.scale_rows(key, correction, layout)
                output = (state * on_every_row(q_ref, token)).sum(axis=1)
                layouts.store_untiled(y_ref.at[seq, token, group, head, span], output)
            if keep:
                layouts.store_untiled(stored, state)

    y = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(chunk.v.shape, jnp.float32),
        grid=(seqs * groups * group_size * tiles,),
        grid_names=("block",),
        kernel_name="transom_gated_delta",
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),  # A thread writes only what it has read.
    )(None if keep else states, chunk.q, chunk.k, chunk.v, jnp.stack([jnp.exp(chunk.log_decay), chunk.beta]), places)
    return states if written is None else jax.freeze(written), y
