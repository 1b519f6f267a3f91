"""The entry point of paged attention: checks the arguments and calls a backend."""

import dataclasses
import functools
from typing import Literal, NoReturn, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from transom.pallas_kernels import ragged
from transom.pallas_kernels.attention import arguments, check
from transom.pallas_kernels.attention.invariant import invariant_attention
from transom.pallas_kernels.attention.problem import Operands, Options, Problem, Result
from transom.pallas_kernels.attention.tiles import MosaicTiles, PortableTiles, invariant_tiles, tuned_tiles
from transom.pallas_kernels.attention.xla import xla_attention
from transom.pallas_kernels.formats import FP8, Pages, to_stored
from transom.pallas_kernels.paged import WIDE_HEAD, sm80_obstacle, sm90_obstacle
from transom.pallas_kernels.target import Implementation, Operation, Target, device_of, resolve_target


class _Keywords(TypedDict, total=False):
    scale: float | None
    window: int | None
    soft_cap: float | None
    causal: bool
    tree_mask: jax.Array | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    sink_tokens: int
    sink_q: jax.Array | None
    k_scale: ArrayLike | None
    v_scale: ArrayLike | None
    out_scale: ArrayLike | None
    position_offsets: jax.Array | None
    backend: str | Target


@overload
def paged_attention(
    q: jax.Array,
    k_pages: Pages,
    v_pages: Pages,
    page_table: jax.Array | None,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def paged_attention(
    q: jax.Array,
    k_pages: Pages,
    v_pages: Pages,
    page_table: jax.Array | None,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> Result: ...
def paged_attention(
    q: jax.Array,
    k_pages: Pages,
    v_pages: Pages,
    page_table: jax.Array | None,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    causal: bool = True,
    tree_mask: jax.Array | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sink_tokens: int = 0,
    sink_q: jax.Array | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    out_scale: ArrayLike | None = None,
    position_offsets: jax.Array | None = None,
    return_lse: bool = False,
    backend: str | Target = "auto",
) -> jax.Array | Result:
    """Computes attention from each sequence's new tokens to its paged KV cache, for prefill and decode alike.

    Table entries and page contents outside a sequence's length or window may hold anything, NaN
    included. There is no gradient.

    Args:
        q: `[tokens, heads, head_dim]`, each sequence's last positions, one sequence after another.
        k_pages: `[pages, kv_heads, page_size, head_dim]` or `ScaledPages`, already holding the new
            tokens. `uint16` is read as the bits of bfloat16, and `uint8` as those of FP8.
        v_pages: Like `k_pages`.
        page_table: `[seqs, max_pages]`. Entry `i` is the page of positions `i * page_size` and up.
            None means that keys and values are contiguous: `[seqs, kv_heads, max_len, head_dim]`.
        kv_lens: `[seqs]`, the new tokens included.
        cu_q_lens: `[seqs + 1]`. Sequence `s` owns `q[cu_q_lens[s]:cu_q_lens[s + 1]]`. None means
            one query per sequence.
        scale: Multiplies the scores. Defaults to `head_dim ** -0.5`.
        window: How many keys a query sees, itself included. None means all of them.
        soft_cap: Replaces each scaled score `x` by `soft_cap * tanh(x / soft_cap)`.
        causal: If false, every query sees all `kv_lens` keys, which need not include its own.
        tree_mask: `[tokens, words]` uint32. Bit `j % 32` of word `j // 32` says that a query sees
            new token `j` of its sequence. It always sees itself and never a later one. Its position
            is its depth: it follows the tokens that it sees. A sequence with more queries than
            the mask has bits is plainly causal.
        sinks: `[heads]`. Each is one more logit in its head's softmax, with a value of zero.
        alibi_slopes: `[heads]`. A score loses its head's slope for each position back to the key.
        sink_tokens: How many of the first tokens a query still sees once they have left `window`.
            Positions then count as if the tokens between were not there. A tree may branch only after them.
        sink_q: Like `q`, for those tokens: the queries rotated to a position of at most
            `sink_tokens + window - 1`. Defaults to `q`, which is right without RoPE.
        k_scale: One number that multiplies every stored key.
        v_scale: The same for values.
        out_scale: Makes the result FP8 (e4m3): the true one divided by this number, and saturated.
        position_offsets: `[seqs]`, as for `rotate_and_write`. Batch-invariant attention aligns its chunks of keys by
            them. They change no distance, so the other backends have no use for them.
        return_lse: Also return `[tokens, heads]` float32, the log of each softmax's denominator.
        backend: `"auto"`, `"mosaic"`, `"portable"` or `"xla"`. One that is asked for by name runs or raises.

    Returns:
        An array like `q`, with zeros for empty sequences and for rows past `cu_q_lens[-1]`.
    """
    arguments.check_pages(k_pages, v_pages)
    arguments.check_queries(q, k_pages)
    arguments.check_numbers(scale, window, soft_cap, sink_tokens)
    page_table, kv_lens, cu_q_lens = arguments.read_batch(len(q), k_pages, page_table, kv_lens, cu_q_lens)
    for name, value in (("window", window), ("tree_mask", tree_mask), ("alibi_slopes", alibi_slopes)):
        if not causal and value is not None:
            raise ValueError(f"{name} needs causal attention, where queries have positions among the keys")
    if sink_q is not None and not (sink_tokens and (sink_q.shape, sink_q.dtype) == (q.shape, q.dtype)):
        raise ValueError("sink_q needs sink_tokens, and must have the shape and dtype of q")
    divisor = None if out_scale is None else arguments.read_scale("out_scale", out_scale)

    max_keys = page_table.shape[1] * k_pages.shape[2]
    operands = Operands(
        q,
        k_pages,
        v_pages,
        page_table,
        jnp.clip(kv_lens, 0, max_keys),
        cu_q_lens,
        arguments.read_tree(tree_mask, len(q), cu_q_lens),
        arguments.read_per_head("sinks", sinks, q.shape[1]),
        arguments.read_per_head("alibi_slopes", alibi_slopes, q.shape[1]),
        arguments.read_kv_scales(k_scale, v_scale),
    )
    options = Options(
        scale=q.shape[2] ** -0.5 if scale is None else float(scale),
        soft_cap=None if soft_cap is None else float(soft_cap),
        causal=bool(causal),
        window=None if window is None or window >= max_keys else int(window),
    )
    target = resolve_target(backend, k_pages)
    if backend == "auto":
        target = check.checked(target, device_of(k_pages), [Problem.of(operands, options)])
    out, lse = _attend(operands, options, target, arguments.read_position_offsets(position_offsets, kv_lens))
    if sink_tokens and options.window is not None and out.size and len(kv_lens):
        sink_operands = operands._replace(q=q if sink_q is None else sink_q, sinks=None)
        sink_result = _attend_to_sink_tokens(sink_operands, options, min(int(sink_tokens), max_keys), target)
        out, lse = _merge((out, lse), sink_result)
    if divisor is not None:
        out = to_stored(out.astype(jnp.float32) / divisor, FP8)
    return (out, lse) if return_lse else out


def _sm90(
    operands: Operands, position_offsets: jax.Array | None = None, *, options: Options, tiles: MosaicTiles
) -> Result:
    from transom.pallas_kernels.attention.sm90.kernel import mosaic_attention  # JAX 0.10 cannot import it.

    return mosaic_attention(operands, position_offsets, options=options, tiles=tiles)


def _portable(operands: Operands, *, options: Options, tiles: PortableTiles) -> Result:
    from transom.pallas_kernels.attention.portable.kernel import portable_attention

    return portable_attention(operands, options=options, tiles=tiles)


def _portable_obstacle(problem: Problem, target: Target) -> str | None:
    is_wide_prefill = problem.head_dim == WIDE_HEAD and problem.ragged and not problem.tree
    if is_wide_prefill and target.backend == "auto" and not target.sm80_obstacle:
        return f"for heads of {WIDE_HEAD} the kernel's blocks hold too few queries to prefill"
    return sm80_obstacle(problem, target)


ATTENTION: Operation[Problem] = Operation(
    "attention",
    (
        Implementation("mosaic", _sm90, sm90_obstacle, batch_invariant=True),
        Implementation("portable", _portable, _portable_obstacle),
        Implementation("xla", xla_attention),
        Implementation("invariant", invariant_attention, batch_invariant=True),
    ),
    essential=True,
)


def _attend(operands: Operands, options: Options, target: Target, offsets: jax.Array | None = None) -> Result:
    """Runs the backend that the target chooses, with its tuned tiles unless they are fixed."""
    q = operands.q
    problem = Problem.of(operands, options)
    backend = target.choose(ATTENTION, problem).backend
    if q.size == 0 or operands.page_table.size == 0 or 0 in operands.k_pages.shape:
        lse = -jnp.inf if operands.sinks is None else operands.sinks[None]
        return jnp.zeros_like(q), jnp.full(q.shape[:2], lse, jnp.float32)
    run = ATTENTION.implementation(backend)
    if not target.batch_invariant:
        run = functools.partial(run, tiles=tuned_tiles(backend, problem, target))
    elif backend == "mosaic":
        offsets = jnp.zeros_like(operands.kv_lens) if offsets is None else offsets
        run = functools.partial(run, position_offsets=offsets, tiles=invariant_tiles(problem))
        if operands.cu_q_lens is None:  # As a ragged batch, decoding gets the softmax that prefill has.
            operands = operands._replace(cu_q_lens=jnp.arange(len(operands.kv_lens) + 1, dtype=jnp.int32))
    else:
        run = functools.partial(run, position_offsets=offsets, target=target)
    guarded = jax.custom_jvp(functools.partial(run, options=options))
    guarded.defjvp(_refuse_gradient)
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        return guarded(operands)


def _attend_to_sink_tokens(operands: Operands, options: Options, count: int, target: Target) -> Result:
    """Attends to those of the first `count` keys that have left the sliding window, as in StreamingLLM."""
    assert options.window is not None
    behind = dataclasses.replace(options, window=None, min_distance=options.window, max_keys=count)
    out, lse = _attend(operands, behind, target)
    if operands.alibi_slopes is not None:  # Distances leave out the tokens between the sink tokens and the window.
        _, places = ragged.token_positions(len(out), operands.kv_lens, operands.cu_q_lens)
        dropped = jnp.maximum(ragged.depth_positions(places, operands.skips) + 1 - options.window - count, 0)
        lse += dropped[:, None] * operands.alibi_slopes[None]
    return out, lse


def _merge(first: Result, second: Result) -> Result:
    """Combines the results of attention to two disjoint sets of keys."""
    lse = jnp.logaddexp(first[1], second[1])
    finite_lse = jnp.where(lse == -jnp.inf, 0, lse)
    weighted = [out * jnp.exp(own_lse - finite_lse)[..., None] for out, own_lse in (first, second)]
    return (weighted[0] + weighted[1]).astype(first[0].dtype), lse


def _refuse_gradient(*_: object) -> NoReturn:
    raise TypeError(
        "paged_attention is for inference and has no gradient: differentiate dense attention, "
        "such as model(tokens), or stop the gradient of its inputs"
    )
