"""The model that an `LLM` is given, and what follows from its shapes alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from transom.models import CausalLM
from transom.models.hub import Source
from transom.models.loading import Checkpoint, ConfigSource, read_side_files
from transom.models.weights import check_shapes, leaf_name, parse_dtype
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
) -> ModelSource:
    if not isinstance(model, CausalLM):
        checkpoint = Checkpoint.open(model, config=config, revision=revision, load_format=load_format)
        shapes = checkpoint.build(dtype)
        source = ModelSource(shapes, dispatch.default_device(), lambda: checkpoint.fill(shapes))
    elif config is not None or revision is not None or load_format != "auto":
        raise ValueError("config, revision and load_format apply to a checkpoint, not to a loaded model")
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
    wanted = parse_dtype(model.dtype if dtype in (None, "auto") else dtype)
    arrays = [jax.numpy.asarray(leaf) for leaf in read_weights(model, weight_shapes(model))]
    devices = set().union(*(array.devices() for array in arrays))
    if len(devices) != 1:
        raise ValueError(f"the model is spread over {len(devices)} devices, and LLM runs on one")
    [device] = devices
    planned = [x if x.dtype == wanted else jax.ShapeDtypeStruct(x.shape, wanted) for x in arrays]
    copy = jax.tree.unflatten(jax.tree.structure(model), planned)
    return ModelSource(
        copy, device, lambda: jax.tree.unflatten(jax.tree.structure(copy), place_weights(arrays, wanted, device))
    )


def weight_shapes(model: CausalLM) -> dict[str, tuple[int, ...]]:
    """By name, in the order of the model's leaves."""
    return {leaf_name(path): tuple(leaf.shape) for path, leaf in jax.tree.leaves_with_path(model)}


def read_weights(tree: Any, shapes: dict[str, tuple[int, ...]]) -> list[Any]:
    """The arrays that a model, a state or nested dicts hold now, checked against `shapes` and in their order."""
    leaves = {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    if "" in leaves:
        raise ValueError(f"expected a model, its nnx.state or nested dicts of arrays, got {type(tree).__name__}")
    check_shapes("the model", shapes, {name: tuple(getattr(leaf, "shape", ())) for name, leaf in leaves.items()})
    for name, leaf in leaves.items():
        if isinstance(leaf, jax.core.Tracer):
            raise ValueError(f"{name} is traced: an LLM takes real arrays, and transom.generate works inside jax.jit")
        if not (isinstance(leaf, jax.Array | np.ndarray) and jax.numpy.issubdtype(leaf.dtype, np.floating)):
            raise ValueError(
                f"{name} must be an array of floats, got {getattr(leaf, 'dtype', '')} {type(leaf).__name__}"
            )
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(f"{name} has been donated or deleted")
    # On a CPU, JAX may share a NumPy array's memory with an owner who goes on to change it.
    return [leaves[name].copy() if isinstance(leaves[name], np.ndarray) else leaves[name] for name in shapes]


def place_weights(leaves: list[Any], dtype: np.dtype, device: Any) -> list[jax.Array]:
    """One type and placement, so that new weights compile no new step. Buffers are shared where they can be."""

    def place(leaf: Any) -> jax.Array:
        x = jax.device_put(leaf, device)
        if not jax.typeof(x).sharding.mesh.empty:  # An explicit mesh stays in the type of an array that has left it.
            x = x.addressable_data(0)
        return x if x.dtype == dtype and not x.weak_type else x.astype(dtype)

    return jax.block_until_ready(list(map(place, leaves)))
