"""Products with FP8 weights. Each row of the other operand is rounded to FP8 too, at a scale of its own.

A matrix has its inputs last, the only order in which Hopper multiplies FP8. Other devices widen the same rounded
operands, so they give the same results, more slowly.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from transom.pallas_kernels.storage import FP8, SCALE_DTYPE, scales_for, to_stored


@jax.custom_jvp
def to_fp8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Values, and the scale of each vector along the last axis."""
    x = x.astype(SCALE_DTYPE)
    scales = scales_for(jnp.abs(x).max(axis=-1), FP8)
    return to_stored(x / scales[..., None], FP8), scales


@to_fp8.defjvp
def _no_gradient(*_: Any) -> NoReturn:
    raise TypeError("a model with FP8 weights has no gradient: train a copy loaded without quantization=")


def fp8_matmul(x: jax.Array, weight: jax.Array, scales: jax.Array) -> jax.Array:
    """`[tokens, in]` by `[*out, in]`, whose `scales` are `[*out]`. The result has the dtype of `x`."""
    values, own = to_fp8(x)
    # Unscaled sums pass float16's range.
    wide = x.dtype == jnp.float32 or jax.default_backend() == "cpu"
    sums = jnp.einsum("ti,...i->t...", values, weight, preferred_element_type=jnp.float32 if wide else jnp.bfloat16)
    return (sums * own.reshape(-1, *[1] * scales.ndim) * scales[None]).astype(x.dtype)
