"""Matmuls whose order of summation follows from the weight alone.

XLA picks a matmul's kernel, and with it the order of its sums, by the shapes of the operands. So where Hopper's kernel
cannot run, the tokens are cut into tiles of one fixed height, and every step and training pass asks for the very same
matmul. That relies on a kernel treating all the rows of one tile alike.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.pallas_kernels.target import Target

# A small batch pays for a whole tile, and a large one reads the weight once for each tile.
_CPU_ROWS = 16
_ACCELERATOR_ROWS = 64
_IS_TRANSPOSED = {"ti,io->to": False, "ti,oi->to": True}  # For each einsum that the kernel computes.


def invariant_matmul(spec: str, x: jax.Array, weight: jax.Array, dtype: np.dtype, target: Target) -> jax.Array:
    """Returns an einsum of `[tokens, in]` and a weight, in which no token's result depends on the others."""
    fits_kernel = spec in _IS_TRANSPOSED and x.dtype == weight.dtype and len(x) > 0
    if not fits_kernel or sm90_obstacle(weight.shape, weight.dtype, target):
        return tiled_matmul(spec, x, weight, target.platform).astype(dtype)
    from transom.pallas_kernels.invariant.sm90_matmul import mosaic_invariant_matmul  # JAX 0.10 cannot import it.

    return mosaic_invariant_matmul(x, weight, transposed=_IS_TRANSPOSED[spec], dtype=dtype, cores=target.core_count)


def sm90_obstacle(shape: tuple[int, ...], dtype: np.dtype, target: Target) -> str | None:
    """Returns why Hopper's kernel cannot multiply by a weight, or None. The number of tokens must have no say in it."""
    if obstacle := target.sm90_obstacle:
        return obstacle
    if dtype.itemsize != 2 or any(size % 64 for size in shape):
        return f"the invariant kernel takes 16-bit weights with sizes in multiples of 64, not {dtype}{list(shape)}"
    return None


def isolated_einsum(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns an einsum in float32, behind barriers that keep XLA from merging it with its neighbours."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    operands = lax.optimization_barrier((left, right))
    return lax.optimization_barrier(
        jnp.einsum(spec, *operands, precision=precision, preferred_element_type=jnp.float32)
    )


@functools.partial(jax.jit, static_argnames=("spec", "platform"))
def tiled_matmul(spec: str, x: jax.Array, weight: jax.Array, platform: str) -> jax.Array:
    """Returns `invariant_matmul`'s result in float32, through XLA."""
    rows = _CPU_ROWS if platform == "cpu" else _ACCELERATOR_ROWS
    tiles = jnp.pad(x, ((0, -len(x) % rows), (0, 0))).reshape(-1, rows, x.shape[1])
    products = lax.map(lambda tile: isolated_einsum(spec, tile, weight), tiles)
    return lax.collapse(products, 0, 2)[: len(x)]
