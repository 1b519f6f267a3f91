"""A linear layer in plain XLA, for any device.

With FP8 weights, each token is quantised to FP8 too, with a scale of its own (W8A8). An FP8 weight is `[out, in]`, the
only order in which Hopper multiplies FP8. Other devices dequantise the same operands, so they differ only in rounding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from transom.pallas_kernels.formats import FP8, SCALE_DTYPE, from_stored, scales_for, to_stored
from transom.pallas_kernels.invariant.arithmetic import pinned, with_gradient_of
from transom.pallas_kernels.invariant.matmul import invariant_matmul
from transom.pallas_kernels.linear.problem import Gate, Projection
from transom.pallas_kernels.norm.api import rms_norm
from transom.pallas_kernels.target import invariant_target, traced_platform

NO_FP8_GRADIENT = (
    "an FP8 weight has no gradient: differentiate only the other leaves, such as LoRA adapters, "
    "or train a copy loaded without quantization="
)


def linear(
    operands: Projection, *, eps: float = 0, offset: float = 0, gate: Gate | None = None, sharded: bool = False
) -> jax.Array:
    """Returns `residual + gate(norm(x) @ weight + bias)`."""
    x, weight = operands.x, operands.weight
    if operands.gain is not None:
        x = rms_norm(x, operands.gain, eps=eps, offset=offset)
    if operands.scales is not None:
        product = _fp8_linear(x, weight, operands.scales)
    elif sharded:  # To flatten a weight that is split along a later axis, XLA would gather it.
        product = matmul("ti,i...->t...", x, weight, x.dtype)
    else:
        product = matmul("ti,io->to", x, weight.reshape(len(weight), -1), x.dtype).reshape(len(x), *weight.shape[1:])
    return epilogue(product, operands.bias, gate, operands.residual)


def epilogue(product: jax.Array, bias: jax.Array | None, gate: Gate | None, residual: jax.Array | None) -> jax.Array:
    """Applies the bias, the gate and the residual. With a gate, axis 1 holds the gate and then the up projection."""
    y = product if bias is None else pinned(product + bias[None])
    if gate:
        y = pinned((pinned(gate(y[:, 0].astype(jnp.float32))) * y[:, 1].astype(jnp.float32)).astype(product.dtype))
    return y if residual is None else pinned(residual + y)


def matmul(spec: str, x: jax.Array, weight: jax.Array, out_dtype: jax.typing.DTypeLike) -> jax.Array:
    """Returns an einsum whose first axis is tokens. Float32 operands keep their precision on a GPU too."""
    whole = functools.partial(_whole_matmul, spec, out_dtype=out_dtype)
    target = invariant_target()
    if target is None:
        return whole(x, weight)

    def invariant(x: jax.Array, weight: jax.Array) -> jax.Array:
        return invariant_matmul(spec, x, weight, np.dtype(out_dtype), target)

    return pinned(with_gradient_of(invariant, whole)(x, weight))


def _whole_matmul(spec: str, x: jax.Array, weight: jax.Array, out_dtype: jax.typing.DTypeLike) -> jax.Array:
    """Multiplies all the tokens at once, with whichever kernel XLA finds best for their number."""
    if x.dtype == jnp.float32:
        return jnp.einsum(spec, x, weight, precision=lax.Precision.HIGHEST)
    if traced_platform() != "cpu":
        if x.dtype == weight.dtype == jnp.bfloat16 and out_dtype == jnp.float32:
            return _widening_matmul(spec, x, weight)
        return jnp.einsum(spec, x, weight, preferred_element_type=out_dtype)
    # XLA's fast 16-bit matmul on a CPU needs a float32 result and at least two rows.
    rows = jnp.pad(x, ((0, 1 if len(x) == 1 else 0), (0, 0)))
    return jnp.einsum(spec, rows, weight, preferred_element_type=jnp.float32)[: len(x)].astype(out_dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widening_matmul(spec: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiplies bfloat16 into float32. JAX's own gradient would multiply in float32, at half a GPU's speed."""
    return jnp.einsum(spec, x, weight, preferred_element_type=jnp.float32)


@_widening_matmul.defjvp
def _widening_tangent(spec: str, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    x, weight = primals
    dx, d_weight = tangents
    tangent = jnp.einsum(spec, dx, weight) + jnp.einsum(spec, x, d_weight)
    return _widening_matmul(spec, x, weight), tangent.astype(jnp.float32)


@jax.custom_jvp
def _fp8_linear(x: jax.Array, weight: jax.Array, scales: jax.Array) -> jax.Array:
    """Quantises `x` and multiplies it by an FP8 weight. The gradient passes straight through the rounding."""
    return fp8_matmul(to_fp8(x), weight, scales, x.dtype)


@functools.partial(_fp8_linear.defjvp, symbolic_zeros=True)
def _fp8_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    x, weight, scales = primals
    dx, d_weight, d_scales = tangents
    if not isinstance(d_weight, SymbolicZero):
        raise TypeError(NO_FP8_GRADIENT)
    terms = []
    if not isinstance(dx, SymbolicZero):
        dequantized = (weight.astype(SCALE_DTYPE) * scales[..., None]).astype(x.dtype)
        terms.append(matmul("ti,...i->t...", dx, dequantized, x.dtype))
    if not isinstance(d_scales, SymbolicZero):
        terms.append(fp8_matmul(to_fp8(x), weight, d_scales, x.dtype))
    return _fp8_linear(x, weight, scales), functools.reduce(jnp.add, terms)


def to_fp8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantises each vector along the last axis, and returns the FP8 values and the scales."""
    x = x.astype(SCALE_DTYPE)
    scales = scales_for(jnp.abs(x).max(axis=-1), FP8)
    return to_stored(x / scales[..., None], FP8), scales


def fp8_matmul(
    quantized: tuple[jax.Array, jax.Array], weight: jax.Array, scales: jax.Array, dtype: np.dtype
) -> jax.Array:
    """Multiplies `[tokens, in]`, as `to_fp8` returns it, by an FP8 weight `[*out, in]` whose `scales` are `[*out]`."""
    values, token_scales = quantized
    on_cpu = traced_platform() == "cpu"
    if on_cpu and len(values):
        # XLA would dequantise every layer's weight at the start of a step, and hold them all. An XOR with a zero that
        # depends on the tokens makes it wait until this layer runs.
        weight = from_stored(lax.bitcast_convert_type(weight, jnp.uint8) ^ (token_scales[0] == 0).astype(jnp.uint8))
    sum_dtype = jnp.float32 if on_cpu or dtype == jnp.float32 else jnp.bfloat16  # Unscaled sums overflow float16.
    sums = jnp.einsum("ti,...i->t...", values, weight, preferred_element_type=sum_dtype)
    return (sums * token_scales.reshape(-1, *[1] * scales.ndim) * scales[None]).astype(dtype)
