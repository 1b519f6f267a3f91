"""Page arrays, `[pages, kv_heads, page_size, head_dim]`: making, writing and copying them.

An array may exceed 2**31 elements, so nothing here computes a flat index.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from transom.pallas_kernels.storage import to_stored


def allocate_pages(
    num_pages: int, *, kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike, device: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Zeroed K and V page arrays. They are separate buffers, so both can be donated.

    `uint16` arrays hold bfloat16 values. Choose them over bfloat16 on a CPU under JAX 0.10, where
    a write to a bfloat16 array takes time in proportion to the whole array.
    """
    shape = (num_pages, kv_heads, page_size, head_dim)
    if min(shape) < 1:
        raise ValueError(f"num_pages, kv_heads, page_size and head_dim must be at least 1, got {shape}")
    # Given a bare device, JAX would build the arrays on the default one and then copy them over.
    with jax.default_device(device) if isinstance(device, jax.Device) else contextlib.nullcontext():
        return jnp.zeros(shape, dtype, device=device), jnp.zeros(shape, dtype, device=device)


def write_pages(
    k: jax.Array,
    v: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Stores each sequence's last tokens. It works in place when the page arrays are donated.

    `k` and `v` are `[tokens, kv_heads, head_dim]`, and the other arguments are those of
    `paged_attention`. Padding, empty sequences and table entries outside the pool write nothing.
    """
    num_pages, kv_heads, page_size, head_dim = k_pages.shape
    if k.shape[1:] != (kv_heads, head_dim) or v.shape != k.shape:
        raise ValueError(f"k and v must both be [tokens, {kv_heads}, {head_dim}], got {k.shape} and {v.shape}")
    seqs = len(page_table)
    if kv_lens.shape != (seqs,) or (cu_q_lens is not None and cu_q_lens.shape != (seqs + 1,)):
        raise ValueError(f"a page_table of {seqs} rows needs {seqs} kv_lens and {seqs + 1} cu_q_lens")
    if cu_q_lens is None and len(k) != seqs:
        raise ValueError(f"{len(k)} tokens for {seqs} sequences: pass cu_q_lens unless there is one each")

    seq, position = token_positions(len(k), kv_lens, cu_q_lens)
    page = jnp.asarray(page_table).at[seq, position // page_size].get(mode="fill", fill_value=-1)
    # A negative index would wrap to the last page. Only one past the end is dropped.
    page = jnp.where((position >= 0) & (page >= 0), page, num_pages)
    index = page[:, None], jnp.arange(kv_heads, dtype=jnp.int32)[None], (position % page_size)[:, None]
    return (
        k_pages.at[index].set(to_stored(k, k_pages.dtype), mode="drop"),
        v_pages.at[index].set(to_stored(v, v_pages.dtype), mode="drop"),
    )


def token_positions(num_tokens: int, kv_lens: jax.Array, cu_q_lens: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The sequence of each token on a flat token axis, and its position there: -1 for padding."""
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    if cu_q_lens is None:
        return token, kv_lens - 1
    seq = jnp.searchsorted(cu_q_lens[1:-1], token, side="right", method="compare_all")
    position = token + jnp.asarray(kv_lens - cu_q_lens[1:])[seq]
    return seq, jnp.where(token < cu_q_lens[-1], position, -1)


def copy_pages(
    k_pages: jax.Array, v_pages: jax.Array, sources: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Copies page `sources[i]` to page `targets[i]`, except where the target is negative."""
    targets = jnp.where(targets < 0, len(k_pages), targets)
    return (
        k_pages.at[targets].set(k_pages[sources], mode="drop"),
        v_pages.at[targets].set(v_pages[sources], mode="drop"),
    )
