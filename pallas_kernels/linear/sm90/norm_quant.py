"""An RMS norm and FP8 quantisation in one Mosaic kernel, with a thread block for each token.

XLA would read each token twice, once for its scale and once for its values, and recompute the norm both times.
"""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import FP8, SCALE_DTYPE, scales_for, to_stored
from transom.pallas_kernels.linear.sm90.common import apply_gain, norm_factors, round_to
from transom.pallas_kernels.mosaic.launch import await_inputs
from transom.pallas_kernels.mosaic.layouts import Ref, column_layout, load_columns, scale_rows, store_untiled


@functools.partial(jax.jit, static_argnames=("eps", "offset"))
def mosaic_norm_quant(
    x: jax.Array, gain: jax.Array | None, *, eps: float, offset: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the tokens in FP8, and the scale of each. Without a `gain`, there is no norm."""
    layout = column_layout(x.shape[1], widest=8)

    def kernel(x_ref: Ref, gain_ref: Ref, values_ref: Ref, scales_ref: Ref) -> None:
        await_inputs()
        token = pl.ds(lax.axis_index("token"), 1)
        row = load_columns(x_ref.at[token], slice(None), layout)
        if gain_ref is not None:
            row = scale_rows(row, norm_factors(row, eps), layout)
            row = round_to(apply_gain(row, gain_ref, slice(None), offset, layout), x.dtype)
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
