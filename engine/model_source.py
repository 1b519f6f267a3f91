"""The model that an `LLM` is given, and what follows from its shapes alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transom.models import CausalLM
from transom.models.decoder import Decoder
from transom.models.hub import Source
from transom.models.loading import Checkpoint, ConfigSource, read_side_files
from transom.models.registry import Registry
from transom.models.weights import Shapes, check_shapes, filled, parameters, parse_dtype, with_dtype
from transom.pallas_kernels import dispatch


@dataclasses.dataclass(frozen=True)
class ModelSource:
    model: CausalLM  # With shapes in place of the arrays that are still to be made.
    device: Any
    load: Callable[[], CausalLM]

    @property
    def pending_bytes(self) -> int:
        pending = (leaf for leaf in jax.tree.leaves(self.model) if isinstance(leaf, jax.ShapeDtypeStruct))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in pending)


def open_model(
    model: Source | CausalLM,
    *,
    tokenizer: Source | None,
    config: ConfigSource | None,
    revision: str | None,
    dtype: str | None,
    load_format: str,
    registry: Registry | None,
) -> ModelSource:
    if not isinstance(model, CausalLM):
        checkpoint = Checkpoint.open(
            model, config=config, revision=revision, load_format=load_format, registry=registry
        )
        shapes = checkpoint.build(dtype)
        source = ModelSource(shapes, dispatch.default_device(), lambda: checkpoint.fill(shapes))
    elif (config, revision, load_format, registry) != (None, None, "auto", None):
        raise ValueError("config, revision, load_format and registry apply to a checkpoint, not to a loaded model")
    else:
        source = _adopt(model, dtype)
    if tokenizer is not None:
        files = read_side_files(tokenizer)
        if files.get("tokenizer.json") is None:
            raise FileNotFoundError(f"{tokenizer} has no tokenizer.json")
        source.model.side_files = source.model.side_files.with_tokenizer_of(files)
    return source


def _adopt(model: CausalLM, dtype: str | None) -> ModelSource:
    """A copy of the module over the same buffers, so that later changes to either leave the other alone."""
    shapes = weight_shapes(model)
    arrays = [jnp.asarray(leaf) for leaf in read_weights(model, shapes)]
    devices = set().union(*(array.devices() for array in arrays))
    if len(devices) != 1:
        raise ValueError(f"the model is spread over {len(devices)} devices, and LLM runs on one")
    [device], structure = devices, jax.tree.structure(model)
    default = model.dtype if isinstance(model, Decoder) else None  # Another module may mix dtypes on purpose.
    cast = with_dtype(filled(model, shapes), default if dtype in (None, "auto") else parse_dtype(dtype))
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(cast)]
    planned = [x if x.dtype == new.dtype else new for x, new in zip(arrays, jax.tree.leaves(cast), strict=True)]
    copy = jax.tree.unflatten(structure, planned)
    return ModelSource(
        copy, device, lambda: jax.tree.unflatten(jax.tree.structure(copy), place_weights(arrays, dtypes, device))
    )


def weight_shapes(model: CausalLM) -> Shapes:
    """By name, in the order of the model's leaves."""
    return {name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in parameters(model).items()}


def read_weights(tree: Any, shapes: Shapes) -> list[Any]:
    """The arrays that a model, a state or nested dicts hold now, checked against `shapes` and in their order."""
    leaves = parameters(tree)
    if "" in leaves:
        raise ValueError(f"expected a model, its nnx.state or nested dicts of arrays, got {type(tree).__name__}")
    expected, found = ({name: tuple(getattr(x, "shape", ())) for name, x in each.items()} for each in (shapes, leaves))
    check_shapes("the model", expected, found)
    for name, leaf in leaves.items():
        if isinstance(leaf, jax.core.Tracer):
            raise ValueError(f"{name} is traced: an LLM takes real arrays, and transom.generate works inside jax.jit")
        floats = jnp.issubdtype(shapes[name].dtype, np.floating)
        if not (isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, np.floating) == floats):
            kind = "floats" if floats else shapes[name].dtype
            raise ValueError(
                f"{name} must be an array of {kind}, got {getattr(leaf, 'dtype', '')} {type(leaf).__name__}"
            )
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(f"{name} has been donated or deleted")
    # On a CPU, JAX may share a NumPy array's memory with an owner who goes on to change it.
    return [leaves[name].copy() if isinstance(leaves[name], np.ndarray) else leaves[name] for name in shapes]


def place_weights(leaves: list[Any], dtypes: list[np.dtype], device: Any) -> list[jax.Array]:
    """Always placed alike, so that new weights compile no new step. Buffers are shared where they can be."""

    def place(leaf: Any, dtype: np.dtype) -> jax.Array:
        x = jax.device_put(leaf, device)
        if not jax.typeof(x).sharding.mesh.empty:  # An explicit mesh stays in the type of an array that has left it.
            x = x.addressable_data(0)
        return x if x.dtype == dtype and not getattr(x, "weak_type", False) else x.astype(dtype)

    return jax.block_until_ready(list(map(place, leaves, dtypes)))
