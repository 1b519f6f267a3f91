"""Random weights, for measuring speed without a checkpoint."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transom.models.config import Config
from transom.models.weights import DTYPES, FLOAT32, parameters


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: int, shape: tuple[int, ...], dtype: np.dtype, mean: float) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.zeros(shape, dtype)
    return (jax.random.normal(jax.random.key(seed), shape, jnp.float32) * 0.02 + mean).astype(dtype)


class DummyWeights:
    """The same finite weights every time: matrices and biases near 0, and other vectors, mostly gains, near 1."""

    def __init__(self, config: Config) -> None:
        self.dtype = DTYPES.get(str(config.get("dtype", config.get("torch_dtype"))), FLOAT32)

    def read(self, model: Any) -> dict[str, jax.Array]:
        return {
            name: _draw(seed, leaf.shape, leaf.dtype, float(leaf.ndim == 1 and not name.endswith("bias")))
            for seed, (name, leaf) in enumerate(parameters(model).items())
        }
