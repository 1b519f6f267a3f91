"""The gated delta rule for a ragged batch, in one kernel for every NVIDIA GPU since Ampere.

A thread block reads some rows of one head's state into registers, applies a sequence's tokens one by one, and writes
the rows back in place. Rows are independent, since each belongs to one element of v. That takes fewer operations than
the chunked form, and one launch. The next few tokens travel to registers while those before them are applied.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.mosaic import layouts, mma
from transom.pallas_kernels.mosaic.hardware import LANES
from transom.pallas_kernels.mosaic.layouts import Index, Ref, broadcast, load_untiled, store_untiled
from transom.pallas_kernels.ssm.gated_delta import DeltaChunk
from transom.pallas_kernels.ssm.recurrence import Runs

_ROWS = 32  # Of a head's state, for one thread block.
_STAGE = 16  # Tokens that pass through shared memory together.

_Carry = tuple[jax.Array, list[jax.Array]]  # The state, and the stage that has been fetched.


@functools.partial(jax.jit, static_argnames=("longest", "keep"))
def portable_delta(
    states: jax.Array, tokens: DeltaChunk, runs: Runs, y: jax.Array | None = None, *, longest: int | None, keep: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the states, and the outputs in an array like `tokens.v`. Without `keep`, no state changes.

    The fields of `tokens` begin with one flat axis of tokens. Those in no run have their outputs in `y`, or undefined.
    """
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        run = functools.partial(_advance, longest=longest, keep=keep)
        return jax.custom_batching.sequential_vmap(run)(states, tokens, jnp.stack(runs).astype(jnp.int32), y)


def _advance(
    states: jax.Array, tokens: DeltaChunk, runs: jax.Array, y: jax.Array | None, *, longest: int | None, keep: bool
) -> tuple[jax.Array, jax.Array]:
    num_tokens, groups, group_size, head_dim = tokens.v.shape
    shape = _ROWS, states.shape[-1]
    layout = mma.copy_layout(shape[1], widest=4)  # A row's sum then involves only eight lanes.
    tiles = head_dim // _ROWS
    per_sequence = groups * group_size * tiles
    stage = min(longest or _STAGE, _STAGE, num_tokens)
    written = jax.new_ref(states) if keep else None
    given = None if y is None else jax.new_ref(y)

    def kernel(read: Ref, arrays: list[Ref], runs_ref: Ref, new: Ref, *buffers: Ref) -> None:
        y_ref = new if given is None else given
        nth, tile = layouts.block_and_head(per_sequence)
        # A step's prompts come after its decoding sequences, and should start first.
        start, count, slot, fresh = (runs_ref[field, runs.shape[1] - 1 - nth] for field in range(len(runs)))
        group, head = lax.div(tile, group_size * tiles), lax.rem(lax.div(tile, tiles), group_size)
        span = pl.ds(lax.rem(tile, tiles) * _ROWS, _ROWS)
        q_ref, k_ref, v_ref, gates_ref = arrays

        def first_of(done: Index) -> jax.Array:
            """Returns the first token of the stage after `done` tokens. Plain loads check no bounds."""
            return jnp.minimum(start + done, num_tokens - stage)

        def fetch(done: Index) -> list[jax.Array]:
            some = pl.ds(first_of(done), stage)
            sources = q_ref.at[some, group], k_ref.at[some, group], v_ref.at[some, group, head, span]
            return [_load(source) for source in (*sources, gates_ref.at[some, group, head])]

        def apply_stage(done: Index, state: jax.Array, fetched: list[jax.Array]) -> jax.Array:
            for buffer, values in zip(buffers, fetched, strict=True):
                layouts.store_rows(buffer, values)
            queries, keys, values, gates = buffers

            def apply_token(token: jax.Array, state: jax.Array) -> jax.Array:
                row = token - first_of(done)
                query, key = (load_untiled(each.at[row], layout.reduce(0)) for each in (queries, keys))
                query, key = (broadcast(each, 1, shape, layout) for each in (query, key))
                state *= gates[row, 0]
                error = load_untiled(values.at[row], layout.reduce(1)) - (state * key).sum(axis=1)
                state += layouts.scale_rows(key, error * gates[row, 1], layout)
                layouts.store_rows(y_ref.at[token, group, head, span], (state * query).sum(axis=1))
                return state

            return lax.fori_loop(start + done, start + jnp.minimum(done + stage, count), apply_token, state)

        def apply_and_fetch(number: jax.Array, carry: _Carry) -> _Carry:
            following = fetch((number + 1) * stage)
            return apply_stage(number * stage, *carry), following

        @pl.when(count > 0)
        def _apply_run() -> None:
            stored = (read if written is None else written).at[slot, group, head, span]
            is_fresh = plgpu.layout_cast(jnp.full(shape, fresh), layout) > 0
            carry = jnp.where(is_fresh, 0, load_untiled(stored, layout)), fetch(0)
            if longest and longest <= stage:
                state = apply_stage(0, *carry)
            else:
                state, _ = lax.fori_loop(0, lax.div(count + stage - 1, stage), apply_and_fetch, carry)
            if keep:
                store_untiled(stored, state)

    arrays = [tokens.q, tokens.k, tokens.v, jnp.stack([jnp.exp(tokens.log_decay), tokens.beta], axis=-1)]
    [new] = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(tokens.v.shape, tokens.v.dtype) if y is None else None],
        scratch_types=[plgpu.SMEM((stage, width), jnp.float32) for width in (shape[1], shape[1], _ROWS, 2)],
        grid=(runs.shape[1] * per_sequence,),
        grid_names=("block",),
        kernel_name="transom_portable_gated_delta",
        compiler_params=mma.COMPILER_PARAMS,
    )(None if keep else states, arrays, runs)
    return states if written is None else jax.freeze(written), new if given is None else jax.freeze(given)


def _load(rows: Ref) -> jax.Array:
    count, width = rows.shape
    return load_untiled(rows, layouts.row_layout(count, width, vector=min(max(width // LANES, 1), 4)))
