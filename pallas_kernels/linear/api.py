"""The entry point of linear layers: fuses the RMS norm, the gate and the residual into the matmul where that pays."""

import math

import jax
import jax.numpy as jnp

from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.invariant import matmul
from transom.pallas_kernels.linear import xla
from transom.pallas_kernels.linear.problem import Gate, LinearProblem, Projection
from transom.pallas_kernels.linear.sm90.tiles import (
    GATED_TILE,
    GEMV_TOKENS,
    ProjectionPlan,
    ProjectionTiles,
    projection_tiles,
)
from transom.pallas_kernels.mosaic.hardware import WGMMA_ROWS
from transom.pallas_kernels.norm.api import rms_norm
from transom.pallas_kernels.settled import is_settled
from transom.pallas_kernels.target import Implementation, Operation, Target, arithmetic_for

_MOSAIC_GATES = (None, jax.nn.silu, jax.nn.gelu)  # The latter is the tanh form. Mosaic cannot lower the others.
_16_BITS = (jnp.bfloat16, jnp.float16)
# Limits on the size of `x` in the GEMV kernel. Every thread block reduces all of `x`, and past these sizes its
# registers spill so much that XLA is faster.
_MAX_NORMALIZED = 24 * 1024
_MAX_QUANTIZED = 64 * 1024
_MAX_PER_TOKEN = 16 * 1024  # Values of a token that fit in the registers of a block that quantises it.
_LEAST_OCCUPANCY = 0.84  # Of the SMs, over the gated kernel's waves. There it is only just ahead of cuBLAS.


def linear(
    operands: Projection,
    target: Target,
    *,
    eps: float = 0,
    offset: float = 0,
    gate: Gate | None = None,
    row_parallel: bool = False,
) -> jax.Array:
    """Returns `residual + gate(norm(x) @ weight + bias)` on one device.

    The weight, scales and bias may have several output axes. `row_parallel` only describes the layer to `target`.
    """
    problem = LinearProblem.of(operands, eps=eps, offset=offset, gate=gate, row_parallel=row_parallel)
    return LINEAR.implementation(target.choose(LINEAR, problem).backend)(operands, problem, target)


def padded_tokens(tokens: int, target: Target) -> int:
    """Returns the size to give an axis of so many tokens: a little more, if the fused kernels take only that."""
    is_between_sizes = GEMV_TOKENS < tokens < WGMMA_ROWS and not target.sm90_obstacle
    return tokens + -tokens % 8 if is_between_sizes else tokens


def _kernel_obstacle(problem: LinearProblem, target: Target) -> str | None:
    """Returns why none of this operation's Mosaic kernels can run, or None."""
    if obstacle := target.sm90_obstacle:
        return obstacle
    if target.differentiable:
        return "the fused kernels have no gradient"
    if problem.dtype not in _16_BITS:
        return f"the fused kernels take bfloat16 or float16, not {problem.dtype}"
    return None if problem.tokens else "there are no tokens"


def fused_obstacle(problem: LinearProblem, target: Target) -> str | None:
    """Returns why the whole layer cannot be one kernel, or None."""
    if obstacle := _kernel_obstacle(problem, target):
        return obstacle
    if problem.gate not in _MOSAIC_GATES:
        return "the fused kernels gate only with SiLU or tanh GELU"
    size_obstacle = _gemv_obstacle if _is_gemv(problem) else _small_batch_obstacle
    if obstacle := size_obstacle(problem):
        return obstacle
    if _tiles(problem, target) is None:
        return f"no tiles of the fused kernels fit a matrix of {problem.in_size} x {problem.out_size}"
    return None


def _is_gemv(problem: LinearProblem) -> bool:
    """Returns whether a layer is for the GEMV kernel. The other one takes 8 tokens that are too wide for it."""
    needs_small_batch = _gemv_obstacle(problem) and not _small_batch_obstacle(problem)
    return problem.tokens <= GEMV_TOKENS and not needs_small_batch


def _gemv_obstacle(problem: LinearProblem) -> str | None:
    if problem.weight_dtype not in (problem.dtype, FP8):
        return f"the fused kernels take weights of FP8 or {problem.dtype}, not {problem.weight_dtype}"
    values = problem.tokens * problem.in_size
    if problem.weight_dtype == FP8:
        return f"the fused kernel quantises at most {_MAX_QUANTIZED} values" if values > _MAX_QUANTIZED else None
    if problem.normed and values > _MAX_NORMALIZED:
        return f"the fused kernel normalises at most {_MAX_NORMALIZED} values"
    return None


def _small_batch_obstacle(problem: LinearProblem) -> str | None:
    if problem.tokens > WGMMA_ROWS or problem.tokens % 8:
        return f"the fused kernels take up to {GEMV_TOKENS} tokens, or multiples of 8 up to {WGMMA_ROWS}"
    # The kernel applies the gain first and in 16 bits, where float16 could overflow.
    if not problem.dtype == problem.weight_dtype == jnp.bfloat16:
        return f"past {GEMV_TOKENS} tokens, the fused kernel takes only bfloat16"
    return None


def _gated_prefill_obstacle(problem: LinearProblem, target: Target) -> str | None:
    if obstacle := _kernel_obstacle(problem, target):
        return obstacle
    if problem.gate is None or problem.gate not in _MOSAIC_GATES:
        return "the prefill kernel is for layers that gate with SiLU or tanh GELU"
    if problem.biased or problem.weight_dtype != problem.dtype:
        return f"the prefill kernel takes weights of {problem.dtype}, without a bias"
    if problem.tokens % (2 * GATED_TILE) or problem.out_size % GATED_TILE or problem.in_size % 64:
        return f"the prefill kernel has no tiles for {problem.tokens} x {problem.in_size} x {problem.out_size}"
    waves = problem.tokens * problem.out_size / (GATED_TILE**2 * target.core_count)
    return None if waves >= _LEAST_OCCUPANCY * math.ceil(waves) else "the prefill kernel would leave too many SMs idle"


def _norm_quant_obstacle(problem: LinearProblem, target: Target) -> str | None:
    if obstacle := _kernel_obstacle(problem, target):
        return obstacle
    if problem.weight_dtype != FP8:
        return "only FP8 weights need their inputs quantised"
    if problem.in_size % 128 or problem.in_size > _MAX_PER_TOKEN:
        return f"the quantising kernel takes multiples of 128 inputs, up to {_MAX_PER_TOKEN}"
    return None


def _invariant_obstacle(problem: LinearProblem, target: Target) -> str | None:
    """Returns why `xla.linear` would not hand its matmul to the batch-invariant kernel, or None."""
    if not target.batch_invariant:
        return "the pass is not batch-invariant"
    columns = problem.out_size * (2 if problem.gate else 1)
    return matmul.sm90_obstacle((problem.in_size, columns), problem.weight_dtype, target)


def _tiles(problem: LinearProblem, target: Target) -> ProjectionTiles | None:
    return projection_tiles(
        problem.in_size,
        problem.out_size,
        problem.weight_dtype,
        is_gemv=_is_gemv(problem),
        gated=bool(problem.gate),
        cores=target.core_count,
        low_rank=next(iter(problem.low_rank), None),
    )


def fused_linear(operands: Projection, problem: LinearProblem, target: Target) -> jax.Array:
    """Runs the whole layer as one kernel, which takes the output axes flattened."""
    from transom.pallas_kernels.linear.sm90.launch import mosaic_projection  # JAX 0.10 cannot import it.

    tiles = _tiles(problem, target)
    assert tiles is not None
    flat_shape = (-1, problem.in_size) if problem.weight_dtype == FP8 else (problem.in_size, -1)
    scales, bias = jax.tree.map(jnp.ravel, (operands.scales, operands.bias))
    flat = operands._replace(weight=operands.weight.reshape(flat_shape), scales=scales, bias=bias)
    low_rank = next(iter(problem.low_rank), None)
    starts_early = is_settled(operands.weight)
    plan = ProjectionPlan(tiles, _is_gemv(problem), problem.eps, problem.offset, problem.gate, low_rank, starts_early)
    return mosaic_projection(flat, plan).reshape(problem.tokens, *problem.out_shape)


def _gated_prefill(operands: Projection, problem: LinearProblem, target: Target) -> jax.Array:
    """Multiplies and gates in one kernel, and leaves the norm and any residual to XLA."""
    from transom.pallas_kernels.linear.sm90.gated_prefill import mosaic_gated_matmul

    x, gain = operands.x, operands.gain
    if gain is not None:
        x = rms_norm(x, gain, eps=problem.eps, offset=problem.offset)
    weight = operands.weight.reshape(problem.in_size, -1)
    gated = mosaic_gated_matmul(x, weight, gate=problem.gate, cores=target.core_count)
    return xla.epilogue(gated.reshape(problem.tokens, *problem.out_shape), None, None, operands.residual)


def _norm_quant_then_xla(operands: Projection, problem: LinearProblem, target: Target) -> jax.Array:
    """Normalises and quantises the tokens in one kernel, and leaves the FP8 matmul to XLA."""
    from transom.pallas_kernels.norm.sm90 import mosaic_norm_quant

    assert operands.scales is not None
    quantized = mosaic_norm_quant(operands.x, operands.gain, eps=problem.eps, offset=problem.offset)
    product = xla.fp8_matmul(quantized, operands.weight, operands.scales, problem.dtype)
    return xla.epilogue(product, operands.bias, problem.gate, operands.residual)


def _xla(operands: Projection, problem: LinearProblem, target: Target) -> jax.Array:
    if problem.tokens == 1 and target.platform == "gpu" and not target.batch_invariant:
        # For one row, XLA replaces the matmul with a reduction, which reads the weight at half the speed.
        x, residual = jax.tree.map(lambda row: jnp.concatenate([row, row]), (operands.x, operands.residual))
        operands = operands._replace(x=x, residual=residual)
    with arithmetic_for(target):
        return xla.linear(operands, eps=problem.eps, offset=problem.offset, gate=problem.gate)[: problem.tokens]


LINEAR: Operation[LinearProblem] = Operation(
    "linear",
    (
        Implementation("mosaic", fused_linear, fused_obstacle),
        Implementation("mosaic prefill", _gated_prefill, _gated_prefill_obstacle),
        Implementation("mosaic+xla", _norm_quant_then_xla, _norm_quant_obstacle),
        Implementation("invariant mosaic", _xla, _invariant_obstacle, batch_invariant=True),
        Implementation("xla", _xla, batch_invariant=True),
    ),
)
