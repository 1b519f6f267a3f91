"""The Q and K norms, RoPE, quantisation and the KV write in one kernel for Hopper.

A thread block serves up to four KV heads of one token, with a warp for each. Its arrays are `[heads, rows, columns]`:
a KV head has a row for each of its query heads, or one for its key or its value.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import Pages, scales_for, to_stored, values_and_scales
from transom.pallas_kernels.mosaic import layouts
from transom.pallas_kernels.mosaic.hardware import LANES, WARPS
from transom.pallas_kernels.mosaic.launch import await_inputs
from transom.pallas_kernels.mosaic.layouts import Layout, Ref, broadcast
from transom.pallas_kernels.qk_norm import QKNorm
from transom.pallas_kernels.rope import Rope, RopeTables


@functools.partial(jax.jit, static_argnames=("rope",))
def mosaic_write(*arrays: Any, rope: Rope) -> tuple[jax.Array, Pages, Pages]:
    """Returns the rotated queries, and the K and V pages. The arrays are the arguments of `_write`.

    Pallas cannot batch a kernel that writes in place, so `jax.vmap` gets a loop.
    """
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        return jax.custom_batching.sequential_vmap(functools.partial(_write, rope))(*arrays)


def _write(
    rope: Rope,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pools: tuple[Pages, Pages],
    places: jax.Array,  # [2, tokens]: each token's page and row. A page past the end writes nothing.
    tables: RopeTables,
    kv_scales: jax.Array | None,
    norm: QKNorm | None,
) -> tuple[jax.Array, Pages, Pages]:
    tokens, kv_heads, _ = k.shape
    group = q.shape[1] // kv_heads
    block_heads = math.gcd(kv_heads, WARPS)
    pool_refs = jax.tree.map(lambda x: jax.new_ref(_with_pair_axis(x, rope)), pools)

    def kernel(qkv_ref: Ref, places_ref: Ref, table_refs: Ref, kv_scales_ref: Ref, gains: Ref, q_ref: Ref) -> None:
        await_inputs()
        token, nth = layouts.block_and_head(kv_heads // block_heads)
        heads = pl.ds(nth * block_heads, block_heads)

        def load(first: int, count: int) -> _Heads:
            refs = _pieces(qkv_ref.at[token, heads, first : first + count], rope)
            columns = math.gcd(*(ref.shape[2] for ref in refs))
            vector = 1 if rope.interleaved else math.gcd(columns // math.gcd(columns, LANES), 4)
            layout = layouts.stacked_row_layout(block_heads, count, columns, vector)
            return _Heads([layouts.load_untiled(ref, layout).astype(jnp.float32) for ref in refs], layout)

        page, row = places_ref[0, token], places_ref[1, token]
        queries, key, value = load(0, group), load(group, 1), load(group + 1, 1)
        if norm is not None:
            queries = queries.normalized(_pieces(gains[0].at[0], rope), norm).rounded(q.dtype)
            key = key.normalized(_pieces(gains[1].at[0], rope), norm).rounded(k.dtype)
        queries = queries.rotated(table_refs, token)
        key = key.rotated(table_refs, token).rounded(k.dtype)  # As in XLA, before it is quantised.
        for piece, target in zip(queries.pieces, _pieces(q_ref.at[token, heads], rope), strict=True):
            layouts.store_rows(target, piece if table_refs.gains is None else piece * table_refs.gains[token])

        @pl.when(page < pools[0].shape[0])
        def _store_key_and_value() -> None:
            for index, (pieces, layout) in enumerate((key, value)):
                scaled = pieces if kv_scales_ref is None else [piece / kv_scales_ref[index] for piece in pieces]
                _Heads(scaled, layout).store(pool_refs[index], (page, heads, pl.ds(row, 1)), rope)

    # The QKV projection yields them in this order, so XLA usually has nothing to copy.
    qkv = jnp.concatenate([q.reshape(tokens, kv_heads, group, -1), k[:, :, None], v[:, :, None]], axis=2)
    qkv = _with_pair_axis(qkv, rope)
    gains = [_with_pair_axis(gain[None, None, None], rope) for gain in jax.tree.leaves(norm)]
    rotated = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tokens, kv_heads, group, *qkv.shape[3:]), q.dtype),
        grid=(tokens * kv_heads // block_heads,),
        grid_names=("block",),
        kernel_name="transom_rotate_and_write",
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),  # It reads nothing that it writes.
    )(qkv, places, tables, kv_scales, gains)
    k_pages, v_pages = jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), pool_refs, pools)
    return rotated.reshape(q.shape), k_pages, v_pages


def _with_pair_axis(x: jax.Array, rope: Rope) -> jax.Array:
    """Gives the pairs of interleaved RoPE an axis of their own. Scales, which have no head axis, stay as they are."""
    return x.reshape(*x.shape[:3], -1, 2) if rope.interleaved and x.ndim == 4 else x


def _pieces(heads: Ref, rope: Rope) -> list[Ref]:
    """Returns views of some heads: the first element of each rotary pair, the second, and any that RoPE leaves."""
    pairs = len(rope.frequencies)
    width = heads.shape[2]
    if rope.interleaved:
        return [heads.at[:, :, a:b, member] for a, b in ((0, pairs), (pairs, width)) if a < b for member in (0, 1)]
    return [heads.at[:, :, a:b] for a, b in ((0, pairs), (pairs, 2 * pairs), (2 * pairs, width)) if a < b]


class _Heads(NamedTuple):
    """Some queries, keys or values in registers."""

    pieces: list[jax.Array]  # In float32, as `_pieces` cuts them.
    layout: Layout  # One for all, or their sums and maxima could not be combined.

    def rounded(self, dtype: np.dtype) -> "_Heads":
        return self._replace(pieces=[piece.astype(dtype).astype(jnp.float32) for piece in self.pieces])

    def normalized(self, gain_refs: list[Ref], norm: QKNorm) -> "_Heads":
        """Applies an RMS norm to each row. `gain_refs` are the `_pieces` of its gain."""
        squares = functools.reduce(jnp.add, [jnp.square(piece).sum(axis=2) for piece in self.pieces])
        factors = lax.rsqrt(squares / sum(piece.shape[2] for piece in self.pieces) + norm.eps)

        def scaled(piece: jax.Array, gain_ref: Ref) -> jax.Array:
            gain = self._on_every_row(gain_ref.at[0, 0], piece.shape).astype(jnp.float32) + norm.offset
            return piece * broadcast(factors, (0, 1), piece.shape, self.layout) * gain

        return self._replace(pieces=list(map(scaled, self.pieces, gain_refs)))

    def rotated(self, table_refs: Ref, token: jax.Array) -> "_Heads":
        """Applies RoPE at one token's position."""
        first, second, *rest = self.pieces
        cos, sin = (self._on_every_row(table.at[token], first.shape) for table in (table_refs.cos, table_refs.sin))
        return self._replace(pieces=[first * cos - second * sin, second * cos + first * sin, *rest])

    def store(self, pool: Ref, place: tuple[object, ...], rope: Rope) -> None:
        """Quantises keys or values as the pool requires, and stores them at `place`."""
        values, scales = values_and_scales(pool)
        pieces = self.pieces
        if scales is not None:
            largest = functools.reduce(jnp.maximum, [abs(piece).max(axis=2) for piece in pieces])
            scale = scales_for(largest, values.dtype)
            layouts.store_untiled(scales.at[place], scale)
            pieces = [piece / broadcast(scale, (0, 1), piece.shape, self.layout) for piece in pieces]
        for piece, target in zip(pieces, _pieces(values.at[place], rope), strict=True):
            layouts.store_untiled(target, to_stored(piece, values.dtype))

    def _on_every_row(self, vector: Ref, shape: tuple[int, ...]) -> jax.Array:
        return broadcast(layouts.load_untiled(vector, self.layout.reduce((0, 1))), 2, shape, self.layout)
