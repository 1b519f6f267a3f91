"""Everything in the kernels that depends on the installed version of JAX."""

from typing import Any

import jax

MOSAIC_MIN_JAX = (0, 11, 2)


def has_mosaic() -> bool:
    """Whether this JAX is new enough for the Mosaic GPU kernels."""
    return jax.__version_info__ >= MOSAIC_MIN_JAX


def store_untiled(ref: Any, value: jax.Array) -> None:
    """Stores registers into a plain row-major buffer, bank conflicts and all.

    JAX 0.11 does so by itself. JAX 0.12 must be told, or it searches for a better layout.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
