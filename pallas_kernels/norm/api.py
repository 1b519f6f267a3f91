"""The RMS norm on its own. It is plain XLA, except that a batch-invariant pass on Hopper gives wide rows a kernel."""

import functools

import jax
import jax.numpy as jnp

from transom.pallas_kernels.invariant.arithmetic import mean, pinned, rsqrt, with_gradient_of
from transom.pallas_kernels.target import invariant_target

_KERNEL_WIDTHS = range(512, 16 * 1024 + 1, 128)  # Wide enough to occupy a thread block, and within its registers.


def normalize(x: jax.Array, eps: float) -> jax.Array:
    """Scales `x` to a root mean square of 1 along its last axis, in float32."""
    y = x.astype(jnp.float32)
    return pinned(y * rsqrt(mean(pinned(y * y)) + eps))


def rms_norm(x: jax.Array, gain: jax.Array, *, eps: float, offset: float) -> jax.Array:
    """Returns `normalize(x) * (gain + offset)` in the dtype of `x`."""
    in_xla = functools.partial(_xla, eps=eps, offset=offset)
    target = invariant_target()
    width = x.shape[-1]
    fits = x.dtype.itemsize == 2 and width in _KERNEL_WIDTHS and gain.shape == (width,) and x.size > 0
    if target is None or target.sm90_obstacle or not fits:
        return in_xla(x, gain)
    from transom.pallas_kernels.norm.sm90 import mosaic_rms_norm  # JAX 0.10 cannot import it.

    def in_one_kernel(x: jax.Array, gain: jax.Array) -> jax.Array:  # XLA needs three to sum in a fixed order.
        return mosaic_rms_norm(x.reshape(-1, width), gain, eps=eps, offset=offset).reshape(x.shape)

    return with_gradient_of(in_one_kernel, in_xla)(x, gain)


def _xla(x: jax.Array, gain: jax.Array, *, eps: float, offset: float) -> jax.Array:
    y = normalize(x, eps)
    return pinned((y * jnp.broadcast_to(gain.astype(jnp.float32) + offset, y.shape)).astype(x.dtype))
