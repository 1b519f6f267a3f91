"""The RMS norm in Mosaic: its steps, for kernels that fuse it, and two kernels with a thread block for each token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import FP8, SCALE_DTYPE, scales_for, to_stored
from transom.pallas_kernels.mosaic.layouts import (
    Layout,
    Ref,
    Slice,
    broadcast,
    column_layout,
    load_columns,
    scale_rows,
    store_rows,
    store_untiled,
)


def inverse_rms(sum_of_squares: jax.Array, size: int, eps: float) -> jax.Array:
    """Returns the factor by which an RMS norm multiplies each token."""
    return lax.rsqrt(sum_of_squares / size + eps)


def norm_factors(x: jax.Array, eps: float) -> jax.Array:
    """Returns `inverse_rms` for whole tokens, `[tokens, in]`, that are in registers."""
    return inverse_rms(jnp.square(x).sum(axis=1), x.shape[1], eps)


def apply_gain(x: jax.Array, gain_ref: Ref, columns: Slice, offset: float, layout: Layout) -> jax.Array:
    """Multiplies `x`, which is `columns` of the tokens, by the same columns of the norm's gain."""
    return x * broadcast(load_columns(gain_ref, columns, layout) + offset, 1, x.shape, layout)


def round_to(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds float32 values to the precision of `dtype`, as an unfused norm does to its result."""
    return x.astype(dtype).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("eps", "offset"))
def mosaic_rms_norm(x: jax.Array, gain: jax.Array, *, eps: float, offset: float) -> jax.Array:
    """Returns the normalised tokens. A token's bits do not depend on the others."""
    layout = column_layout(x.shape[1], widest=8)

    def kernel(x_ref: Ref, gain_ref: Ref, out_ref: Ref) -> None:
        token = pl.ds(lax.axis_index("token"), 1)
        row = load_columns(x_ref.at[token], slice(None), layout)
        store_rows(out_ref.at[token], _normalized(row, gain_ref, eps, offset, layout))

    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        return plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=x.shape[:1],
            grid_names=("token",),
            kernel_name="transom_rms_norm",
        )(x, gain)


def _normalized(row: jax.Array, gain_ref: Ref, eps: float, offset: float, layout: Layout) -> jax.Array:
    return apply_gain(scale_rows(row, norm_factors(row, eps), layout), gain_ref, slice(None), offset, layout)


@functools.partial(jax.jit, static_argnames=("eps", "offset"))
def mosaic_norm_quant(
    x: jax.Array, gain: jax.Array | None, *, eps: float, offset: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the tokens in FP8, and the scale of each. Without a `gain`, there is no norm.

    XLA would read each token twice, once for its scale and once for its values, and recompute the norm both times.
    """
    layout = column_layout(x.shape[1], widest=8)

    def kernel(x_ref: Ref, gain_ref: Ref, values_ref: Ref, scales_ref: Ref) -> None:
        token = pl.ds(lax.axis_index("token"), 1)
        row = load_columns(x_ref.at[token], slice(None), layout)
        if gain_ref is not None:
            row = round_to(_normalized(row, gain_ref, eps, offset, layout), x.dtype)
        scale = scales_for(abs(row).max(axis=1), FP8)
        store_untiled(scales_ref.at[token], scale)
        store_untiled(values_ref.at[token], to_stored(scale_rows(row, 1 / scale, layout), FP8))

    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        return plgpu.kernel(
            kernel,
            out_type=(jax.ShapeDtypeStruct(x.shape, FP8), jax.ShapeDtypeStruct(x.shape[:1], SCALE_DTYPE)),
            grid=x.shape[:1],
            grid_names=("token",),
            kernel_name="transom_rounding",
        )(x, gain)
