"""Gets an engine's weights onto its devices: from a checkpoint, from a loaded model, or from a trainer's update."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from transom.engine.runner.devices import Devices
from transom.models import CausalLM
from transom.models.checkpoint.hub import Source
from transom.models.checkpoint.layouts.detect import stored_in_fp8, tree_recipes
from transom.models.checkpoint.layouts.renaming import Rename, check_rename
from transom.models.checkpoint.load import Checkpoint, ConfigSource, read_side_files
from transom.models.checkpoint.recipes.reading import read_leaves
from transom.models.checkpoint.recipes.recipe import Recipe, needed_tensors
from transom.models.checkpoint.recipes.steps import Array, as_dtype
from transom.models.checkpoint.unused_leaves import check_all_leaves_used, check_not_intercepted
from transom.models.families.registry import Registry
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adapter_leaves, adapter_specs
from transom.models.layers.quantization import check_quantization, held_in_fp8, in_fp8, quantized_shapes, quantizing
from transom.models.params import filled, first_of, parameters, parse_dtype, with_dtype
from transom.models.sharding import put
from transom.pallas_kernels.target import default_device


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model whose weights may not be loaded yet, so that the engine can plan and compile from its shapes."""

    model: CausalLM  # It has shapes in place of the arrays that are still to be made.
    devices: Devices
    load: Callable[[], CausalLM]  # It returns the model with all its arrays.


def pending_bytes(modules: object) -> int:
    """Returns the memory on each device that the leaves which are still shapes will take."""
    pending = (leaf for leaf in jax.tree.leaves(modules) if isinstance(leaf, jax.ShapeDtypeStruct))
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in pending)


def open_model(
    model: Source | CausalLM,
    *,
    tokenizer: Source | None,
    config: ConfigSource | None,
    revision: str | None,
    dtype: str | None,
    quantization: str | None,
    load_format: str,
    registry: Registry | None,
    rename: Rename | None,
    devices: Devices | None,
) -> ModelSource:
    """Opens a checkpoint without reading its weights, or adopts a loaded model. The arguments are those of `LLM`.

    Without `devices`, a loaded model stays where it is, and a checkpoint goes to the default device.
    """
    check_quantization(quantization)
    if not isinstance(model, CausalLM):
        checkpoint = Checkpoint.open(
            model, config=config, revision=revision, load_format=load_format, registry=registry, rename=rename
        )
        devices = devices or Devices(default_device())
        shapes = devices.describe(checkpoint.build(dtype, quantization))
        source = ModelSource(shapes, devices, lambda: checkpoint.fill(shapes))
    elif load_format != "auto" or any(option is not None for option in (config, revision, registry, rename)):
        raise ValueError(
            "config, revision, load_format, registry and rename apply to a checkpoint, not to a loaded model"
        )
    else:
        source = _adopt(model, dtype, quantization, devices)
    if tokenizer is not None:
        files = read_side_files(tokenizer)
        if not files.has_tokenizer:
            raise FileNotFoundError(f"{tokenizer} has no tokenizer.json, nor a vocabulary in another format")
        source.model._side_files = source.model._side_files.with_tokenizer_of(files)
    return source


def _adopt(model: CausalLM, dtype: str | None, quantization: str | None, devices: Devices | None) -> ModelSource:
    """Returns a source for a copy of a loaded model, so that later changes to either leave the other alone.

    The copy shares each buffer that already has the right dtype and sharding.
    """
    arrays = {name: jnp.asarray(_checked_array(name, leaf)) for name, leaf in parameters(model).items()}
    devices = devices or _devices_of(list(arrays.values()))
    own_dtype = model.dtype if isinstance(model, Decoder) else None  # A user's module may mix dtypes on purpose.
    given = with_dtype(devices.describe(model), own_dtype if dtype in (None, "auto") else parse_dtype(dtype))
    check_all_leaves_used(given)
    shapes = devices.describe(quantized_shapes(given)) if quantization else given

    def is_ready(x: jax.Array | None, leaf: jax.ShapeDtypeStruct) -> bool:
        return x is not None and x.dtype == leaf.dtype and x.sharding.is_equivalent_to(leaf.sharding, x.ndim)

    leaves = parameters(shapes)
    ready = {name: arrays[name] for name, leaf in leaves.items() if is_ready(arrays.get(name), leaf)}
    copy = filled(shapes, leaves | ready)
    return ModelSource(copy, devices, lambda: filled(copy, dict(quantizing(_placed(arrays.items(), given), shapes))))


def _devices_of(arrays: list[jax.Array]) -> Devices:
    """Returns the one device or the mesh that the arrays are on."""
    found = set().union(*(array.sharding.device_set for array in arrays))
    if len(found) == 1:
        return Devices(*found)
    for array in arrays:
        if isinstance(array.sharding, NamedSharding) and array.sharding.device_set == found:
            return Devices.of(cast(Mesh, array.sharding.mesh))
    raise ValueError(f"the model is spread over {len(found)} devices that are not one mesh: pass mesh=")


@dataclasses.dataclass(frozen=True)
class AdapterUpdate:
    """New leaves for a model's LoRA adapters alone. The engine keeps its other weights."""

    leaves: Iterator[tuple[str, jax.Array]]

    def __iter__(self) -> Iterator[tuple[str, jax.Array]]:
        return self.leaves


class WeightReader:
    """Reads the trees of live arrays that `update_params` is given, for a model of shapes.

    A trainer passes a tree of the same structure each time, so the reader keeps the last recipes.
    """

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._fp8 = held_in_fp8(model)
        self._specs = adapter_specs(model)
        self._adapter_leaves = adapter_leaves(model).keys()
        self._last: tuple[object, dict[str, Recipe]] = (None, {})  # One attribute, so threads see a matching pair.

    def read(self, tree: object, rename: Rename | None = None) -> Iterable[tuple[str, jax.Array]]:
        """Checks the arrays that `tree` holds now, and returns an iterable that makes the model's leaves from them."""
        check_rename(rename)
        if isinstance(tree, CausalLM):
            check_not_intercepted(tree)  # The recipes' check refuses any leaf that the engine's model lacks.
            self._check_adapters(adapter_specs(tree))
        tensors = parameters(tree)
        if "" in tensors:
            raise ValueError(f"expected a model, its nnx.state or nested dicts of arrays, got {type(tree).__name__}")
        described = [(name, getattr(x, "shape", None), str(getattr(x, "dtype", None))) for name, x in tensors.items()]
        key = (described, list((rename or {}).items()))
        last_key, recipes = self._last
        if key != last_key:
            recipes = self._recipes(tensors, rename)
            self._last = (key, recipes)
        if self._specs:
            self._check_adapters(self._recorded_specs(tree, recipes))
        arrays = {name: _checked_array(name, tensors[name]) for name in needed_tensors(recipes)}
        leaves = read_leaves(recipes, arrays.__getitem__, in_memory=True)
        if recipes.keys() == self._adapter_leaves:
            return AdapterUpdate(leaves)
        return quantizing(leaves, self._model) if self._fp8 else leaves

    def _recorded_specs(self, tree: object, recipes: dict[str, Recipe]) -> dict[str, object]:
        """Returns the settings of the adapters that `recipes` read. Plain arrays are taken to have the engine's."""
        recorded = adapter_specs(tree)
        stored = {path: recipes[f"{path}.lora.a"].pieces[0].tensor.removesuffix(".lora.a") for path in self._specs}
        return {path: recorded.get(stored[path], specs) for path, specs in self._specs.items()}

    def _check_adapters(self, given: dict[str, Any]) -> None:
        """Raises unless adapters have the engine's settings, which are compiled into its programs."""
        if others := [path for path in given | self._specs if given.get(path) != self._specs.get(path)]:
            raise ValueError(
                f"{first_of(others)} differs from the LLM's in its LoRA adapter, rank or alpha: "
                "create the LLM from a model with the same adapters"
            )

    def _recipes(self, tensors: dict[str, object], rename: Rename | None) -> dict[str, Recipe]:
        """Returns the recipes for a tree. Projections that it holds unquantised are read so, and quantised later."""
        given_in_fp8 = stored_in_fp8("the model", self._model, tensors, rename)
        if refused := given_in_fp8 - self._fp8:
            raise ValueError(
                f"{min(refused)} is given in FP8, and the LLM does not hold it so: create one with quantization="
            )
        return tree_recipes("the model", in_fp8(self._model, given_in_fp8), tensors, rename)


def _checked_array(name: str, x: object) -> Array:
    """Returns an array that the engine can keep, and raises if `x` is traced, deleted or not an array."""
    if isinstance(x, jax.core.Tracer):
        raise ValueError(f"{name} is traced: an LLM takes real arrays, and transom.generate works inside jax.jit")
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(f"{name} must be an array, got {type(x).__name__}")
    if isinstance(x, jax.Array) and x.is_deleted():
        raise ValueError(f"{name} has been donated or deleted")
    # On a CPU, JAX may share a NumPy array's memory with an owner who goes on to change it.
    return x.copy() if isinstance(x, np.ndarray) else x


def place_weights(arrays: Iterable[tuple[str, jax.Array]], shapes: object) -> list[jax.Array]:
    """Returns the leaves of a module, with the dtypes and shardings of `shapes`. Buffers that fit are shared.

    It does not wait for the casts, which the device runs after any call that is already launched.
    """
    placed = dict(_placed(arrays, shapes))
    return [placed[name] for name in parameters(shapes)]


def _placed(arrays: Iterable[tuple[str, jax.Array]], shapes: object) -> Iterator[tuple[str, jax.Array]]:
    leaves = parameters(shapes)
    return ((name, as_dtype(put(x, leaves[name].sharding), leaves[name].dtype)) for name, x in arrays)
