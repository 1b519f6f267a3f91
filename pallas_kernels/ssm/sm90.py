"""The gated delta rule for long runs on Hopper, which applies a chunk of 64 tokens at a time with the tensor cores.

A thread block keeps 64 rows of one head's state in registers. `gated_delta.py` has the algebra. Here the products are
transposed, to `[state rows, tokens]`, so that the state and the corrections never leave the registers. As in other
16-bit engines, each product's operands are rounded to 16 bits, and the state itself stays in float32.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.mosaic import mma, wgmma
from transom.pallas_kernels.mosaic.hardware import WGMMA_ROWS
from transom.pallas_kernels.mosaic.layouts import (
    Index,
    Ref,
    block_and_head,
    broadcast,
    iota,
    load_untiled,
    store_untiled,
    swizzled,
)
from transom.pallas_kernels.ssm.gated_delta import DeltaChunk
from transom.pallas_kernels.ssm.recurrence import Runs

_CHUNK = WGMMA_ROWS
_LANES = 8  # Runs that advance at once. A thread block takes every eighth.
_LAYOUT = plgpu.Layout.WGMMA
_SQUARE = _CHUNK, _CHUNK


class _Memory(NamedTuple):
    """A thread block's shared memory. Two blocks fit on an SM."""

    arriving: list[Ref]  # The next chunk's q, k and v. Mosaic swizzles a copy only from a row that is a multiple of 8.
    filled: Ref  # Their barrier.
    tokens: list[Ref]  # This chunk's, swizzled.
    per_token: list[Ref]  # Each token's log decay, its beta, and the sum of the log decays up to it.
    overlaps: Ref  # These two are in float16, for its precision. Their entries are at most about 1.
    inverse: Ref
    weights: Ref  # By which tokens are mixed.


@jax.jit
def mosaic_delta(states: jax.Array, tokens: DeltaChunk, runs: Runs) -> tuple[jax.Array, jax.Array, Runs]:
    """Applies each run's whole chunks. Returns the states, the outputs, and what is left of the runs.

    The operands are those of `portable_delta`, with q, k and v in bfloat16. The outputs of other tokens are undefined.
    """
    chunks = runs.counts // _CHUNK
    _, longest = lax.top_k(chunks, min(len(chunks), len(tokens.v) // _CHUNK))
    table = jnp.stack(runs._replace(counts=chunks)).astype(jnp.int32)[:, longest]
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        states, y = jax.custom_batching.sequential_vmap(_advance)(states, tokens, table)
    done = chunks * _CHUNK
    return states, y, Runs(runs.starts + done, runs.counts - done, runs.slots, runs.fresh & (done == 0))


def _advance(states: jax.Array, tokens: DeltaChunk, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, groups, group_size, head_dim = tokens.v.shape
    tiles = head_dim // WGMMA_ROWS
    per_run = groups * group_size * tiles
    lanes = min(_LANES, table.shape[1])
    written = jax.new_ref(states)

    def kernel(arrays: list[Ref], table_ref: Ref, num_runs: Ref, y_ref: Ref, memory: _Memory) -> None:
        lane, tile = block_and_head(per_run)
        group, head = lax.div(tile, group_size * tiles), lax.rem(lax.div(tile, tiles), group_size)
        rows = pl.ds(lax.rem(tile, tiles) * WGMMA_ROWS, WGMMA_ROWS)
        q, k, v, gates = arrays
        own = [q.at[:, group], k.at[:, group], v.at[:, group, head, rows]]

        @pl.loop(0, lax.div(num_runs[0] - lane + lanes - 1, lanes))
        def _apply_run(nth: jax.Array) -> None:
            run = Runs(*(table_ref[field, lane + nth * lanes] for field in range(len(table))))
            stored = written.at[run.slots, group, head, rows]
            _apply_chunks(stored, run, own, gates.at[:, group, head], y_ref.at[:, group, head, rows], memory)

    shapes = [(_CHUNK, width) for width in (states.shape[-1], states.shape[-1], WGMMA_ROWS)]
    memory = _Memory(
        arriving=[plgpu.SMEM(shape, tokens.v.dtype) for shape in shapes],
        filled=plgpu.Barrier(num_arrivals=len(shapes)),
        tokens=[swizzled(shape, tokens.v.dtype) for shape in shapes],
        per_token=[plgpu.SMEM((_CHUNK,), jnp.float32)] * 3,
        overlaps=swizzled(_SQUARE, jnp.dtype(jnp.float16)),
        inverse=swizzled(_SQUARE, jnp.dtype(jnp.float16)),
        weights=swizzled(_SQUARE, tokens.v.dtype),
    )
    arrays = [tokens.q, tokens.k, tokens.v, jnp.stack([tokens.log_decay, tokens.beta], axis=-1)]
    y = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(tokens.v.shape, tokens.v.dtype),
        scratch_types=[memory],
        grid=(lanes * per_run,),
        grid_names=("block",),
        kernel_name="transom_gated_delta",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(arrays, table, (Runs(*table).counts > 0).sum(keepdims=True, dtype=jnp.int32))
    return jax.freeze(written), y


def _apply_chunks(stored: Ref, run: Runs, sources: list[Ref], gates: Ref, y: Ref, memory: _Memory) -> None:
    """Advances some rows of a state by one run, whose `counts` are chunks. `sources` are its head's q, k and v."""

    def tokens_of(chunk: jax.Array) -> pl.Slice:
        return pl.Slice(run.starts + chunk * _CHUNK, _CHUNK)

    def fetch(chunk: jax.Array) -> None:
        for source, target in zip(sources, memory.arriving, strict=True):
            plgpu.copy_gmem_to_smem(source.at[tokens_of(chunk)], target, memory.filled)

    def load_gates(chunk: jax.Array) -> list[jax.Array]:
        some = tokens_of(jnp.minimum(chunk, run.counts - 1))
        return [load_untiled(gates.at[some, which], _LAYOUT.reduce(1)) for which in range(2)]

    def apply(chunk: jax.Array, carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        state, (log_decay, beta) = carry
        following = load_gates(chunk + 1)
        plgpu.barrier_wait(memory.filled)
        for source, target in zip(memory.arriving, memory.tokens, strict=True):
            store_untiled(target, load_untiled(source, mma.copy_layout(source.shape[1], widest=8)))
        plgpu.commit_smem()
        pl.when(chunk + 1 < run.counts)(lambda: fetch(chunk + 1))
        state, outputs = _apply_chunk(state, log_decay, beta, memory)
        outputs = plgpu.layout_cast(outputs, plgpu.Layout.WGMMA_TRANSPOSED)
        store_untiled(y.at[tokens_of(chunk)].transpose((1, 0)), outputs)
        return state, following

    fetch(jnp.int32(0))
    is_fresh = plgpu.layout_cast(jnp.full(stored.shape, run.fresh), _LAYOUT) > 0
    initial = jnp.where(is_fresh, 0, load_untiled(stored, _LAYOUT)), load_gates(jnp.int32(0))
    store_untiled(stored, lax.fori_loop(0, run.counts, apply, initial)[0])


def _apply_chunk(
    state: jax.Array, log_decay: jax.Array, beta: jax.Array, memory: _Memory
) -> tuple[jax.Array, jax.Array]:
    """Returns the state after a chunk, and the chunk's outputs as `[state rows, tokens]`."""
    q, k, v = memory.tokens
    later, earlier = iota(_SQUARE, 0), iota(_SQUARE, 1)
    down = functools.partial(broadcast, axes=0, shape=_SQUARE, layout=_LAYOUT)

    def across(ref: Ref) -> jax.Array:  # Each use loads the numbers again, since registers are short.
        return broadcast(load_untiled(ref, _LAYOUT.reduce(0)), 1, _SQUARE, _LAYOUT)

    def decayed(products: jax.Array) -> jax.Array:
        return jnp.where(earlier <= later, products * jnp.exp(down(own_totals) - across(totals)), 0)

    def mixing(weights: jax.Array) -> Ref:
        return _publish(memory.weights, weights).transpose((1, 0))

    log_decays, betas, totals = memory.per_token
    store_untiled(log_decays, log_decay)
    store_untiled(betas, beta)
    own_totals = jnp.where(earlier <= later, across(log_decays), 0).sum(axis=1)
    store_untiled(totals, own_totals)
    keys = k.transpose((1, 0))
    overlaps = jnp.where(earlier == later, 0, decayed(wgmma.matmul(k, keys)) * down(beta))
    solver = mixing(_unit_lower_inverse(overlaps, memory) * across(betas))

    rounded = state.astype(k.dtype)
    recalled = (wgmma.matmul(rounded, keys) * -jnp.exp(across(totals))).astype(k.dtype)
    corrections = wgmma.matmul(recalled, solver, wgmma.matmul(v.transpose((1, 0)), solver)).astype(k.dtype)
    scores = mixing(decayed(wgmma.matmul(q, keys)))
    outputs = wgmma.matmul(rounded, q.transpose((1, 0))) * jnp.exp(across(totals))
    outputs = wgmma.matmul(corrections, scores, outputs).astype(k.dtype)
    remaining = corrections.astype(jnp.float32) * jnp.exp(totals[_CHUNK - 1] - across(totals))
    return wgmma.matmul(remaining.astype(k.dtype), k, state * jnp.exp(totals[_CHUNK - 1])), outputs


def _unit_lower_inverse(below: jax.Array, memory: _Memory) -> jax.Array:
    """Returns the inverse of the identity plus `below`, by joining the inverses of diagonal blocks in pairs."""
    rows, columns = iota(_SQUARE, 0), iota(_SQUARE, 1)
    below_ref = _publish(memory.overlaps, below)

    def in_corners(level: Index) -> jax.Array:
        """Returns which entries join two diagonal blocks of size `2**level`."""
        return (rows >> level) ^ 1 == columns >> level

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        blocks = _publish(memory.inverse, inverse)
        corners = jnp.where(in_corners(level), -wgmma.matmul(inverse.astype(blocks.dtype), below_ref), 0)
        return wgmma.matmul(corners.astype(blocks.dtype), blocks, inverse)

    of_pairs = jnp.where(in_corners(0), -below, (rows == columns).astype(jnp.float32))
    return lax.fori_loop(1, _CHUNK.bit_length() - 1, join, of_pairs)


def _publish(buffer: Ref, matrix: jax.Array) -> Ref:
    """Rounds a matrix into shared memory, where wgmma can read it."""
    buffer[...] = matrix.astype(buffer.dtype)
    plgpu.commit_smem()
    return buffer
