"""A warpgroup's matmul on Hopper's tensor cores, as a function of arrays."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.mosaic.layouts import Ref


def matmul(a: Ref, b: Ref, initial: jax.Array | None = None, meanwhile: Callable[[], None] = lambda: None) -> jax.Array:
    """Returns `initial + a @ b` in float32. The wgmma has finished reading `b` on return.

    Without `initial`, `meanwhile` is called while the tensor cores work.
    """
    if initial is not None:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, a, b))(plgpu.ACC.init(initial))

    def product(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, b)
        meanwhile()
        return acc[...]

    return pl.run_scoped(product, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))
