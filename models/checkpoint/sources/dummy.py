"""Random weights, for measuring speed without a checkpoint."""

from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from transom.models.config import Config
from transom.models.params import DTYPES, FLOAT32, parameters
from transom.models.sharding import made_as, put

_DRAWS = 262_147  # For each leaf. It is a prime, so that the rows of a matrix start at different ones.
_DEVIATION = 0.02
# With random weights, attention soon makes a sequence's tokens alike, and they would all choose the same few experts.
# A large embedding keeps them apart, so that every expert has work, as in a trained model.
_MOE_EMBEDDING_DEVIATION = 10.0


@jax.jit
def _draw(seed: int, mean: float, deviation: float) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), (_DRAWS,), jnp.float32) * deviation + mean


def _repeat(draws: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Fills a shape with the draws over and over. To compile a generator for each shape would take seconds."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * size + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return draws.at[index % _DRAWS].get(mode="promise_in_bounds")


class DummyWeights:
    """The `WeightSource` for `load_format="dummy"`, which draws the same finite weights every time.

    Matrices and biases are near 0. Other vectors, which are mostly the gains of norms, are near 1.
    """

    def __init__(self, config: Config) -> None:
        self.dtype = DTYPES.get(str(config.get("dtype", config.get("torch_dtype"))), FLOAT32)

    def fp8_projections(self, model: nnx.Module) -> Collection[str]:
        """Returns no projections. Dummy weights are drawn unquantised, and the loader quantises them if asked."""
        return ()

    def read(self, model: nnx.Module) -> Iterator[tuple[str, jax.Array]]:
        """Yields each leaf with its name."""
        return dummy_leaves(parameters(model))


def dummy_leaves(leaves: Mapping[str, jax.ShapeDtypeStruct]) -> Iterator[tuple[str, jax.Array]]:
    """Yields random values for each leaf, with its name. Leaves that are not floats are zeros."""
    has_experts = any(".experts." in name for name in leaves)
    for seed, (name, leaf) in enumerate(leaves.items()):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            is_gain = leaf.ndim == 1 and not name.endswith("bias")
            deviation = _MOE_EMBEDDING_DEVIATION if has_experts and name == "embed_tokens.weight" else _DEVIATION
            yield name, made_as(leaf, _repeat, _draw(seed, 1.0 if is_gain else 0.0, deviation))
        else:
            yield name, put(jnp.zeros(leaf.shape, leaf.dtype), leaf.sharding)
