"""The Q and K norms, RoPE, quantisation and the KV write in one kernel for Hopper.

A thread block serves one KV head of one token.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import Pages, scales_for, to_stored, values_and_scales
from transom.pallas_kernels.mosaic import layouts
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
    pool_refs = jax.tree.map(lambda x: jax.new_ref(_with_pair_axis(x, rope)), pools)

    def kernel(qkv_ref: Ref, places_ref: Ref, table_refs: Ref, kv_scales_ref: Ref, gains: Ref, q_ref: Ref) -> None:
        token, head = layouts.block_and_head(kv_heads)

        def load(first: int, count: int) -> list[jax.Array]:
            refs = _pieces(qkv_ref.at[token, head, first : first + count], rope)
            return [layouts.load_untiled(ref, _layout_of(refs)).astype(jnp.float32) for ref in refs]

        page, row = places_ref[0, token], places_ref[1, token]
        queries, key, value = load(0, group), load(group, 1), load(group + 1, 1)
        if norm is not None:
            queries = _normalize(queries, _pieces(gains[0].at[0, 0], rope), norm, q.dtype)
            key = _normalize(key, _pieces(gains[1].at[0, 0], rope), norm, k.dtype)
        queries = _rotate(queries, table_refs, token)
        # The key is rounded to its dtype before it is quantised, as it is in XLA.
        key = [piece.astype(k.dtype).astype(jnp.float32) for piece in _rotate(key, table_refs, token)]
        for piece, target in zip(queries, _pieces(q_ref.at[token, head], rope), strict=True):
            layouts.store_rows(target, piece if table_refs.gains is None else piece * table_refs.gains[token])

        @pl.when(page < pools[0].shape[0])
        def _store_key_and_value() -> None:
            for index, pieces in enumerate((key, value)):
                scaled = pieces if kv_scales_ref is None else [piece / kv_scales_ref[index] for piece in pieces]
                _store(scaled, pool_refs[index], (page, head, pl.ds(row, 1)), rope)

    # The QKV projection yields them in this order, so XLA usually has nothing to copy.
    qkv = jnp.concatenate([q.reshape(tokens, kv_heads, group, -1), k[:, :, None], v[:, :, None]], axis=2)
    qkv = _with_pair_axis(qkv, rope)
    gains = [_with_pair_axis(gain[None, None, None], rope) for gain in jax.tree.leaves(norm)]
    rotated = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tokens, kv_heads, group, *qkv.shape[3:]), q.dtype),
        grid=(tokens * kv_heads,),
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
    width = heads.shape[1]
    if rope.interleaved:
        return [heads.at[:, a:b, member] for a, b in ((0, pairs), (pairs, width)) if a < b for member in (0, 1)]
    return [heads.at[:, a:b] for a, b in ((0, pairs), (pairs, 2 * pairs), (2 * pairs, width)) if a < b]


def _layout_of(pieces: list[Ref]) -> Layout:
    """Returns one layout for all the `_pieces` of some heads. Otherwise their sums and maxima could not be combined."""
    return layouts.row_layout(pieces[0].shape[0], math.gcd(*(piece.shape[1] for piece in pieces)))


def _normalize(pieces: list[jax.Array], gain_refs: list[Ref], norm: QKNorm, dtype: np.dtype) -> list[jax.Array]:
    """Applies an RMS norm to the `_pieces` of some heads, and rounds them to `dtype`, as XLA does."""
    squares = functools.reduce(jnp.add, [jnp.square(piece).sum(axis=1) for piece in pieces])
    factors = lax.rsqrt(squares / sum(piece.shape[1] for piece in pieces) + norm.eps)
    layout = _layout_of(pieces)

    def scaled(piece: jax.Array, gain_ref: Ref) -> jax.Array:
        gain = _on_every_row(gain_ref.at[0], piece.shape, layout).astype(jnp.float32) + norm.offset
        return (layouts.scale_rows(piece, factors, layout) * gain).astype(dtype).astype(jnp.float32)

    return list(map(scaled, pieces, gain_refs))


def _on_every_row(vector: Ref, shape: tuple[int, ...], layout: Layout) -> jax.Array:
    return broadcast(layouts.load_untiled(vector, layout.reduce(0)), 1, shape, layout)


def _rotate(pieces: list[jax.Array], table_refs: Ref, token: jax.Array) -> list[jax.Array]:
    """Applies RoPE at one token's position to the `_pieces` of some heads."""
    first, second, *rest = pieces
    cos, sin = (_on_every_row(t.at[token], first.shape, _layout_of(pieces)) for t in (table_refs.cos, table_refs.sin))
    return [first * cos - second * sin, second * cos + first * sin, *rest]


def _store(pieces: list[jax.Array], pool: Ref, place: tuple[object, ...], rope: Rope) -> None:
    """Quantises the `_pieces` of one key or value as the pool requires, and stores them at `place`."""
    values, scales = values_and_scales(pool)
    if scales is not None:
        scale = scales_for(functools.reduce(jnp.maximum, [abs(piece).max(axis=1) for piece in pieces]), values.dtype)
        layouts.store_untiled(scales.at[place], scale)
        pieces = [piece / broadcast(scale, 0, piece.shape, _layout_of(pieces)) for piece in pieces]
    for piece, target in zip(pieces, _pieces(values.at[place], rope), strict=True):
        layouts.store_untiled(target, to_stored(piece, values.dtype))
