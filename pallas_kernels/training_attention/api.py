"""The entry point of the training attention. No implementation holds a row's scores, forward or backward."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.pallas_kernels.attention.api import paged_attention
from transom.pallas_kernels.invariant.arithmetic import with_gradient_of
from transom.pallas_kernels.invariant.attention import ChunkedAttention, Queries
from transom.pallas_kernels.paged import PagedProblem, sm90_obstacle
from transom.pallas_kernels.target import Implementation, Operation, Target
from transom.pallas_kernels.training_attention import cudnn, paged, xla
from transom.pallas_kernels.training_attention.problem import TrainingProblem


class Operands(NamedTuple):
    """The arrays of a call."""

    q: jax.Array  # [batch, width, heads, head_dim]
    k: jax.Array  # [batch, width, kv_heads, head_dim]
    v: jax.Array
    # [batch, width] int32: each token's position in its own sequence, or -1 for padding, whose result is zero.
    # None if each row is one sequence.
    positions: jax.Array | None = None
    sinks: jax.Array | None = None  # [heads] float32
    alibi_slopes: jax.Array | None = None  # [heads] float32


def training_attention(
    operands: Operands,
    target: Target,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    """Attends from each token to itself and the earlier tokens of its sequence, and returns an array like `q`.

    It has a reverse-mode gradient. The options are as for `paged_attention`.
    """
    q = operands.q
    if not q.size:
        return q
    batch, width, heads, head_dim = q.shape
    problem = TrainingProblem(
        batch=batch,
        width=width,
        heads=heads,
        kv_heads=operands.k.shape[2],
        head_dim=head_dim,
        dtype=q.dtype,
        scale=head_dim**-0.5 if scale is None else float(scale),
        window=int(window) if window is not None and window < width else None,
        soft_cap=None if soft_cap is None else float(soft_cap),
        biased=operands.sinks is not None or operands.alibi_slopes is not None,
    )
    return _attend(operands, problem, target)


def _attend(operands: Operands, problem: TrainingProblem, target: Target) -> jax.Array:
    # cuDNN would fill up a short row to a whole tile, so XLA is no fallback there.
    if problem.width < cudnn.TILE and not target.batch_invariant:
        target = dataclasses.replace(target, backend="xla")
    backend = target.choose(TRAINING_ATTENTION, problem).backend
    return TRAINING_ATTENTION.implementation(backend)(operands, problem, target)


# The implementations are jitted so that a model's layers share one trace of each.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _cudnn(operands: Operands, problem: TrainingProblem, target: Target) -> jax.Array:
    return cudnn.flash_attention((operands.q, operands.k, operands.v), operands.positions, problem)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _xla(operands: Operands, problem: TrainingProblem, target: Target) -> jax.Array:
    q, k, v, positions = _on_one_axis(operands)
    out = xla.blockwise_attention(q, k, v, positions, operands.sinks, operands.alibi_slopes, problem, target.platform)
    return out.reshape(operands.q.shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _invariant(operands: Operands, problem: TrainingProblem, target: Target) -> jax.Array:
    """Runs the arithmetic of batch-invariant paged attention, and takes the gradient from another implementation."""
    attention = ChunkedAttention(
        kv_heads=problem.kv_heads, scale=problem.scale, window=problem.window, soft_cap=problem.soft_cap, target=target
    )

    def forward(operands: Operands) -> jax.Array:
        q, k, v, positions = _on_one_axis(operands)

        def fetch(tokens: jax.Array, key_positions: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows = (tokens - positions.at[tokens].get(mode="clip"))[:, None] + key_positions
            keys, values = (x.at[rows].get(mode="clip").swapaxes(1, 2) for x in (k, v))
            return keys, values

        out, _ = attention(Queries(q, positions, positions > 0, operands.sinks, operands.alibi_slopes), fetch)
        return out.reshape(operands.q.shape)

    return with_gradient_of(forward, _usual(problem, target))(operands)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _invariant_sm90(operands: Operands, problem: TrainingProblem, target: Target) -> jax.Array:
    """Runs Hopper's paged kernel as a batch-invariant step does, and takes the gradient from another implementation."""

    def forward(operands: Operands) -> jax.Array:
        attend = functools.partial(
            paged_attention,
            scale=problem.scale,
            window=problem.window,
            soft_cap=problem.soft_cap,
            sinks=operands.sinks,
            alibi_slopes=operands.alibi_slopes,
            backend=target,
        )
        q, k, v, positions = _on_one_axis(operands)
        return paged.attend_in_pages(attend, q, k, v, positions, problem.width).reshape(operands.q.shape)

    return with_gradient_of(forward, _usual(problem, target))(operands)


def _invariant_sm90_obstacle(problem: TrainingProblem, target: Target) -> str | None:
    if not target.batch_invariant:
        return "the pass is not batch-invariant"
    pages = PagedProblem(
        dtype=problem.dtype,
        kv_dtype=problem.dtype,
        head_dim=problem.head_dim,
        page_size=paged.PAGE_SIZE,
        kv_heads=problem.kv_heads,
        group=problem.heads // problem.kv_heads,
    )
    return sm90_obstacle(pages, target)


def _usual(problem: TrainingProblem, target: Target) -> Callable[[Operands], jax.Array]:
    """Returns the attention of a pass that is not batch-invariant."""
    return functools.partial(_attend, problem=problem, target=dataclasses.replace(target, batch_invariant=False))


def _on_one_axis(operands: Operands) -> list[jax.Array]:
    """Returns the queries, keys, values and positions, with the rows one after another."""
    positions = operands.positions
    if positions is None:
        positions = lax.broadcasted_iota(jnp.int32, operands.q.shape[:2], 1)
    return [lax.collapse(x, 0, 2) for x in (operands.q, operands.k, operands.v, positions)]


TRAINING_ATTENTION: Operation[TrainingProblem] = Operation(
    "training_attention",
    (
        Implementation("cudnn", _cudnn, cudnn.obstacle),
        Implementation("invariant mosaic", _invariant_sm90, _invariant_sm90_obstacle, batch_invariant=True),
        Implementation("xla", _xla),
        Implementation("invariant", _invariant, batch_invariant=True),
    ),
    essential=True,
)
