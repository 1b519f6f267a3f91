"""A model's leaves by name, and the interface of whatever supplies them."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

DTYPES = {"float32": np.dtype(jnp.float32), "bfloat16": np.dtype(jnp.bfloat16), "float16": np.dtype(jnp.float16)}
Shapes = Mapping[str, jax.ShapeDtypeStruct]


def parse_dtype(dtype: Any, option: str = "dtype", choices: Mapping[str, np.dtype] = DTYPES) -> np.dtype:
    """Takes a name, or the NumPy or JAX type of that name."""
    for name, known in choices.items():
        if dtype == name if isinstance(dtype, str) else known == dtype:
            return known
    raise ValueError(f"{option} must be one of {', '.join(choices)}, got {dtype!r}")


def parameters(model: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """Keyed by dotted path, such as `layers.0.mlp.down_proj.weight`."""
    return {".".join(map(str, path)): leaf for path, leaf in nnx.iter_graph(model) if isinstance(leaf, nnx.Variable)}


def fill(module: nnx.Module, read: Callable[[Shapes], Mapping[str, jax.Array]]) -> None:
    """Puts arrays in place of a module's shapes."""
    leaves = parameters(module)
    for name, array in read({name: leaf.get_value() for name, leaf in leaves.items()}).items():
        leaves[name].set_value(array)


def leaf_name(path: Any) -> str:
    """The dotted form of a pytree path. In a module or an `nnx.state`, each path ends in `value`."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


class WeightSource(Protocol):
    @property
    def dtype(self) -> np.dtype:
        """The dtype in which most of the weights are stored."""

    def read(self, wanted: Shapes) -> dict[str, jax.Array]:
        """Arrays of the wanted shapes and dtypes, on the default device."""


def check_shapes(where: object, expected: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]]) -> None:
    """Names the first tensor that is missing, unexpected or misshapen."""
    for names, problem in (
        ([name for name in expected if name not in found], "lacks the tensor"),
        ([name for name in found if name not in expected], "holds a tensor that its config has no place for:"),
    ):
        if names:
            raise ValueError(f"{where} {problem} {names[0]}" + (f" (and {len(names) - 1} more)" if names[1:] else ""))
    for name, shape in expected.items():
        if found[name] != shape:
            raise ValueError(f"{where}: {name} has shape {list(found[name])}, but the config needs {list(shape)}")
