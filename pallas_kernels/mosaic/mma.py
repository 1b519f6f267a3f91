"""What the portable kernels share: plain loads into shared memory, and matmuls from there with `mma.sync`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.mosaic.layouts import Layout, Ref

COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)


class MatmulLayouts(NamedTuple):
    """The layouts of `mma.sync`."""

    left: Layout
    right: Layout
    result: Layout

    @classmethod
    def of(cls, dtype: np.dtype, *, row_warps: int) -> "MatmulLayouts":
        """Returns those in which this many warps divide the rows, and the others the columns."""
        kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
        return cls(*(kind(dtype, m_warps=row_warps) for kind in kinds))

    @property
    def rows(self) -> Layout:
        """The layout of one number for each row of the result."""
        return self.result.reduce(1)


def matmul(acc: jax.Array, left: Ref, right: Ref, layouts: MatmulLayouts, *, transposed: bool = False) -> jax.Array:
    """Adds the product of two matrices in shared memory, a few columns of `left` at a time to spare registers."""
    depth = math.gcd(left.shape[1], 64)  # Mosaic slices a swizzled matrix only in whole strips.
    for start in range(0, left.shape[1], depth):
        span = pl.ds(start, depth)
        operand = right.at[:, span].transpose((1, 0)) if transposed else right.at[span]
        acc = plgpu.mma(
            acc, plgpu.load(left.at[:, span], layout=layouts.left), plgpu.load(operand, layout=layouts.right)
        )
    return acc


def widened(values: jax.Array) -> jax.Array:
    """Returns 8-bit values in float32. Ampere cannot convert FP8, so its bits are moved to those of a float16."""
    if values.dtype != FP8:
        return values.astype(jnp.float32)
    # Widening repeats the sign, and the mask clears the copy that lands in the exponent. The biases differ by 8.
    bits = (lax.bitcast_convert_type(values, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 2.0**8


def copy_layout(columns: int, *, widest: int = 8) -> Layout:
    """Returns a layout for multiples of 16 rows, in which eight lanes move neighbouring vectors of one row."""
    strip = math.gcd(columns, 8 * widest)
    return plgpu.Layout.TILED(plgpu.Tiling(((16, strip), (4, strip), (strip // 8,))), (-5,), (-3, -2), -1)
