"""How a page array holds its values.

On a CPU, JAX 0.10 converts a whole bfloat16 array around every scatter, so a page write costs time
in proportion to the pool. Integers are left alone: a `uint16` page array holds bfloat16 bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def storage_dtype(dtype: DTypeLike, platform: str) -> np.dtype:
    """The dtype of a page array that holds `dtype` values on `platform`."""
    return np.dtype(jnp.uint16 if platform == "cpu" and dtype == jnp.bfloat16 else dtype)


def value_dtype(stored: DTypeLike) -> np.dtype:
    """The dtype of the values in a page array of dtype `stored`."""
    return np.dtype(jnp.bfloat16 if stored == jnp.uint16 else stored)


def to_stored(values: jax.Array, stored: DTypeLike) -> jax.Array:
    return lax.bitcast_convert_type(values.astype(value_dtype(stored)), stored)


def from_stored(stored: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(stored, value_dtype(stored.dtype))
