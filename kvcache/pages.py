"""Allocates, writes and copies the page arrays of a KV cache, `[pages, kv_heads, page_size, head_dim]`.

An array may exceed 2**31 elements, so nothing here computes a flat index.
"""

import contextlib
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from transom.pallas_kernels import QKNorm, Rope, ScaledPages, ragged
from transom.pallas_kernels.attention import arguments
from transom.pallas_kernels.formats import LARGEST, SCALE_DTYPE, Pages, value_dtype
from transom.pallas_kernels.kv_write import api as kv_write
from transom.pallas_kernels.kv_write.xla import PagesT, scatter
from transom.pallas_kernels.target import Target, resolve_target


def allocate_pages(
    num_pages: int, *, kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike, device: Any = None
) -> tuple[Any, Any]:
    """Returns zeroed K and V page arrays, or `ScaledPages` for an 8-bit dtype.

    No two share a buffer, so all can be donated. `uint16` holds bfloat16 values, and `uint8` FP8. Choose them on a CPU
    under JAX 0.10, where a write to an array of the type itself takes time in proportion to the whole array.
    """
    shape = (num_pages, kv_heads, page_size, head_dim)
    if min(shape) < 1:
        raise ValueError(f"num_pages, kv_heads, page_size and head_dim must be at least 1, got {shape}")

    def allocate() -> Pages:
        values = jnp.zeros(shape, dtype, device=device)
        if value_dtype(values.dtype) not in LARGEST:
            return values
        return ScaledPages(values, jnp.zeros(shape[:3], SCALE_DTYPE, device=device))

    # Given a bare device, JAX would build the arrays on the default one and then copy them over.
    with jax.default_device(device) if isinstance(device, jax.Device) else contextlib.nullcontext():
        return allocate(), allocate()


def write_pages(
    k: jax.Array,
    v: jax.Array,
    k_pages: PagesT,
    v_pages: PagesT,
    page_table: jax.Array | None,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
    *,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
) -> tuple[PagesT, PagesT]:
    """Writes each sequence's new keys and values into its pages, in place if the page arrays are donated.

    `k` and `v` are `[tokens, kv_heads, head_dim]`, and the other arguments are those of
    `paged_attention`. Padding, empty sequences and table entries outside the pool write nothing.
    `ScaledPages` get a scale for each token and head. Plain 8-bit arrays saturate.
    """
    _check_vectors(k, v, k_pages, v_pages)
    places = _places(len(k), k_pages, *arguments.read_batch(len(k), k_pages, page_table, kv_lens, cu_q_lens))
    k_divisor = None if k_scale is None else arguments.read_scale("k_scale", k_scale)
    v_divisor = None if v_scale is None else arguments.read_scale("v_scale", v_scale)
    with jax.named_scope("kv_write"):
        return scatter(k_pages, k, places, k_divisor), scatter(v_pages, v, places, v_divisor)


def _check_vectors(k: jax.Array, v: jax.Array, k_pages: Pages, v_pages: Pages) -> None:
    arguments.check_pages(k_pages, v_pages)
    _, kv_heads, _, head_dim = k_pages.shape
    if k.shape[1:] != (kv_heads, head_dim) or v.shape != k.shape:
        raise ValueError(f"k and v must both be [tokens, {kv_heads}, {head_dim}], got {k.shape} and {v.shape}")


def _places(
    tokens: int, pages: Pages, page_table: jax.Array, kv_lens: jax.Array, cu_q_lens: jax.Array | None
) -> jax.Array:
    """Returns each token's page and row, `[2, tokens]`. One that is not stored gets a page past the end."""
    num_pages, _, page_size, _ = pages.shape
    seq, place = ragged.token_positions(tokens, kv_lens, cu_q_lens)
    page = page_table.at[seq, place // page_size].get(mode="fill", fill_value=-1)
    return jnp.stack([jnp.where((place >= 0) & (page >= 0), page, num_pages), place % page_size])  # -1 would wrap.


def rotate_and_write(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    k_pages: PagesT,
    v_pages: PagesT,
    page_table: jax.Array | None,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
    *,
    rope: Rope,
    qk_norm: QKNorm | None = None,
    position_offsets: jax.Array | None = None,
    tree_mask: jax.Array | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    backend: str | Target = "auto",
) -> tuple[jax.Array, PagesT, PagesT]:
    """Applies RoPE to `q` and `k`, and then does `write_pages`. Returns the rotated `q` and the pages.

    A token's position is its index in its row of the table, or its depth under `tree_mask`, plus its
    sequence's entry in `position_offsets`, `[seqs]`. `backend` is chosen as for `paged_attention`, and
    Mosaic does it all in one kernel. `qk_norm` is applied ahead of RoPE.
    """
    _check_vectors(k, v, k_pages, v_pages)
    arguments.check_queries(q, k_pages)
    if qk_norm is not None:
        qk_norm.check(q.shape[2])
    page_table, kv_lens, cu_q_lens = arguments.read_batch(len(k), k_pages, page_table, kv_lens, cu_q_lens)
    offsets = arguments.read_position_offsets(position_offsets, kv_lens)
    lengths = kv_lens if offsets is None else kv_lens + offsets
    _, positions = ragged.token_positions(len(k), lengths, cu_q_lens)
    positions = ragged.depth_positions(positions, arguments.read_tree(tree_mask, len(k), cu_q_lens))
    places = _places(len(k), k_pages, page_table, kv_lens, cu_q_lens)
    kv_scales = arguments.read_kv_scales(k_scale, v_scale)
    write = kv_write.Write(q, k, v, (k_pages, v_pages), places, positions, kv_scales, qk_norm)
    results = kv_write.rotate_and_write(write, rope, resolve_target(backend, k_pages))
    return cast(tuple[jax.Array, PagesT, PagesT], results)


def copy_pages(k_pages: PagesT, v_pages: PagesT, sources: jax.Array, targets: jax.Array) -> tuple[PagesT, PagesT]:
    """Copies page `sources[i]` to page `targets[i]`, except where the target is negative."""
    targets = jnp.where(targets < 0, k_pages.shape[0], targets)
    return jax.tree.map(lambda array: array.at[targets].set(array[sources], mode="drop"), (k_pages, v_pages))


def move_tokens(pages: PagesT, page_table: jax.Array, sources: jax.Array, targets: jax.Array) -> PagesT:
    """Copies each sequence's tokens at the indices `sources` to `targets`, except where the target is negative.

    Both are `[seqs, count]`. All are read before any is written.
    """
    num_pages, kv_heads, page_size, _ = pages.shape

    def index(places: jax.Array) -> tuple[jax.Array, ...]:
        page = jnp.take_along_axis(page_table, places // page_size, axis=1, fill_value=-1)
        page = jnp.where((places >= 0) & (page >= 0), page, num_pages)
        return page[..., None], jnp.arange(kv_heads, dtype=jnp.int32)[None, None], places[..., None] % page_size

    return jax.tree.map(lambda array: array.at[index(targets)].set(array[index(sources)], mode="drop"), pages)
