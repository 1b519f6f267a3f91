"""Random weights, for measuring speed without a checkpoint."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from transom.models.config import Config
from transom.models.weights import DTYPES, Shapes


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    noise = jax.random.normal(jax.random.key(seed), shape, jnp.float32) * 0.02
    return (noise + 1 if len(shape) == 1 else noise).astype(dtype)


class DummyWeights:
    """The same finite weights every time: matrices near 0, and vectors, which are mostly gains, near 1."""

    def __init__(self, config: Config) -> None:
        self.dtype = DTYPES.get(str(config.get("dtype", config.get("torch_dtype"))), DTYPES["float32"])

    def read(self, wanted: Shapes) -> dict[str, jax.Array]:
        return {name: _draw(seed, leaf.shape, leaf.dtype) for seed, (name, leaf) in enumerate(wanted.items())}
