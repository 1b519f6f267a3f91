"""The entry point of paged attention: checks the arguments and calls a backend."""

import functools
import math
import numbers
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from transom.pallas_kernels import dispatch
from transom.pallas_kernels.storage import value_dtype
from transom.pallas_kernels.tiles import decode_tiles, xla_tiles
from transom.pallas_kernels.xla_attention import xla_attention


def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Causal attention of each sequence's last tokens over its paged keys and values.

    Table entries and page contents outside a sequence's length or window may hold anything, NaN
    included. There is no gradient.

    Args:
        q: `[tokens, heads, head_dim]`, each sequence's last positions, one sequence after another.
        k_pages: `[pages, kv_heads, page_size, head_dim]`, already holding the new tokens. A
            `uint16` array is read as the bits of bfloat16 values.
        v_pages: Like `k_pages`.
        page_table: `[seqs, max_pages]`. Entry `i` is the page of positions `i * page_size` and up.
        kv_lens: `[seqs]`, the new tokens included.
        cu_q_lens: `[seqs + 1]`. Sequence `s` owns `q[cu_q_lens[s]:cu_q_lens[s + 1]]`. None means
            one query per sequence.
        scale: Multiplies the scores. Defaults to `head_dim ** -0.5`.
        window: How many keys a query sees, itself included. None means all of them.
        soft_cap: Replaces each scaled score `x` by `soft_cap * tanh(x / soft_cap)`.
        backend: `"auto"`, `"mosaic"` or `"xla"`. One that is asked for by name runs or raises.

    Returns:
        An array like `q`, with zeros for empty sequences and for rows past `cu_q_lens[-1]`.
    """
    _check_arrays(q, k_pages, v_pages, page_table, kv_lens, cu_q_lens)
    _check_options(scale, window, soft_cap)
    _, heads, head_dim = q.shape
    _, kv_heads, page_size, _ = k_pages.shape
    placed = isinstance(k_pages, jax.Array) and not isinstance(k_pages, jax.core.Tracer)
    device = next(iter(k_pages.devices())) if placed else dispatch.default_device()
    problem = dispatch.Problem(
        dtype=q.dtype,
        kv_dtype=k_pages.dtype,
        head_dim=head_dim,
        page_size=page_size,
        group=heads // kv_heads,
        decode=cu_q_lens is None,
    )
    choice = dispatch.choose_backend(backend, problem, device)
    if q.size == 0 or page_table.size == 0 or k_pages.size == 0:
        return jnp.zeros_like(q)

    max_keys = page_table.shape[1] * page_size
    options: dict[str, Any] = {
        "scale": head_dim**-0.5 if scale is None else float(scale),
        "window": None if window is None or window >= max_keys else int(window),
        "soft_cap": None if soft_cap is None else float(soft_cap),
    }
    if choice.backend == "mosaic":
        # Imported here, so that nothing else depends on this experimental part of JAX.
        from transom.pallas_kernels.mosaic_decode import mosaic_decode

        tiles = decode_tiles(
            num_heads=len(q) * kv_heads,
            head_dim=head_dim,
            max_keys=options["window"] or max_keys,
            num_cores=device.core_count,
        )
        run = functools.partial(mosaic_decode, tiles=tiles, **options)
    else:
        run = functools.partial(xla_attention, tiles=xla_tiles(device.platform, decode=problem.decode), **options)
    guarded = jax.custom_jvp(run)
    guarded.defjvp(_refuse_gradient)
    indices = [jnp.asarray(x, jnp.int32) for x in (page_table, kv_lens, cu_q_lens) if x is not None]
    return guarded(q, k_pages, v_pages, *indices)


def _refuse_gradient(*_: object) -> NoReturn:
    raise TypeError(
        "paged_attention is for inference and has no gradient: differentiate dense attention, "
        "such as model(tokens), or stop the gradient of its inputs"
    )


def _check_arrays(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None,
) -> None:
    if q.ndim != 3:
        raise ValueError(f"q must be [tokens, heads, head_dim], got shape {q.shape}")
    if k_pages.ndim != 4 or k_pages.shape[3] != q.shape[2]:
        raise ValueError(f"k_pages must be [pages, kv_heads, page_size, {q.shape[2]}], got shape {k_pages.shape}")
    if (v_pages.shape, v_pages.dtype) != (k_pages.shape, k_pages.dtype):
        raise ValueError(
            f"v_pages is {v_pages.dtype}{list(v_pages.shape)} but k_pages is {k_pages.dtype}{list(k_pages.shape)}"
        )
    if k_pages.shape[1] == 0 or q.shape[1] % k_pages.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads are not a multiple of {k_pages.shape[1]} KV heads")
    for name, dtype in (("q", q.dtype), ("k_pages", value_dtype(k_pages.dtype))):
        if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            raise ValueError(f"{name} must be float32, bfloat16 or float16, got {dtype}")
    for name, array in (("page_table", page_table), ("kv_lens", kv_lens), ("cu_q_lens", cu_q_lens)):
        if array is not None and not jnp.issubdtype(array.dtype, jnp.integer):
            raise ValueError(f"{name} must hold integers, got {array.dtype}")
    if page_table.ndim != 2:
        raise ValueError(f"page_table must be [seqs, max_pages], got shape {page_table.shape}")
    seqs = len(page_table)
    if kv_lens.shape != (seqs,):
        raise ValueError(f"kv_lens must have shape ({seqs},), one per row of page_table, got {kv_lens.shape}")
    if cu_q_lens is None and len(q) != seqs:
        raise ValueError(f"{len(q)} queries for {seqs} sequences: pass cu_q_lens unless there is one each")
    if cu_q_lens is not None and cu_q_lens.shape != (seqs + 1,):
        raise ValueError(f"cu_q_lens must have shape ({seqs + 1},), got {cu_q_lens.shape}")


def _check_options(scale: float | None, window: int | None, soft_cap: float | None) -> None:
    if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
        raise ValueError(f"scale must be a finite Python number or None, got {scale!r}")
    if window is not None and not (isinstance(window, numbers.Integral) and window >= 1):
        raise ValueError(f"window must be None or an integer of at least 1 (it counts the query), got {window!r}")
    if soft_cap is not None and not (isinstance(soft_cap, numbers.Real) and 0 < soft_cap < math.inf):
        raise ValueError(f"soft_cap must be a positive Python number or None, got {soft_cap!r}")
