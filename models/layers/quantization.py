"""Quantises weights to FP8: which layers may be quantised, and how their leaves are made.

An FP8 layer's `weight` has its input axis last, and its `weight_scale` holds a float32 scale for each output channel.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.layers.decoder import Decoder
from transom.models.layers.linear import Linear
from transom.models.layers.moe import ExpertLinear
from transom.models.params import FLOAT32, Float32Param, Module, as_shapes, filled, parameters
from transom.models.sharding import made_as, staging_sharding
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.linear.xla import to_fp8

QUANTIZATIONS = ("fp8",)
_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate")  # Linear layers with a few outputs.


def check_quantization(quantization: object) -> None:
    """Raises unless `quantization` is None or one of `QUANTIZATIONS`."""
    if quantization is not None and quantization not in QUANTIZATIONS:
        raise ValueError(f"quantization must be None or one of {', '.join(QUANTIZATIONS)}, got {quantization!r}")


def projections(model: nnx.Module) -> dict[str, Linear | ExpertLinear]:
    """Returns the layers that may be quantised, by path, in a model or in a bare list of decoder layers.

    Routers and other gates, embeddings and the LM head are left out, since they are more sensitive to quantisation.
    """
    if isinstance(model, Decoder):
        return {f"layers.{path}": module for path, module in projections(model.layers).items()}
    if not isinstance(model, nnx.List):
        return {}
    return {
        ".".join(map(str, path)): module
        for path, module in nnx.iter_modules(model)
        if (type(module) is Linear or type(module) is ExpertLinear)  # A router is a subclass of `Linear`.
        and path[-1] not in _GATES
    }


def held_in_fp8(model: nnx.Module) -> set[str]:
    """Returns the paths of the projections that the model holds in FP8."""
    return {path for path, module in projections(model).items() if module.weight_scale is not None}


def quantized_shapes(model: Module) -> Module:
    """Returns a copy of a model of shapes, with all its projections in FP8."""
    if not (paths := projections(model)):
        raise ValueError(f"quantization is for Transom's own families, not for a {type(model).__name__}")
    return in_fp8(model, paths)


def quantized(layers: Module) -> Module:
    """Returns a copy of a list of loaded decoder layers, with all their projections in FP8."""
    shapes = quantized_shapes(as_shapes(layers))
    return filled(shapes, dict(quantizing(parameters(layers).items(), shapes)))


def in_fp8(model: Module, paths: Collection[str]) -> Module:
    """Returns a copy of a model of shapes, in which the projections at `paths` are in FP8 and no others are."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    for path, module in projections(copy).items():
        is_fp8 = module.weight_scale is not None
        old = module.weight.get_value()
        experts = old.shape[: _input_axis(module)]
        matrix = old.shape[len(experts) :]
        if path in paths and not is_fp8:
            inputs, *outputs = matrix
            module.weight = nnx.Param(_on_same_devices(old, (*experts, *outputs, inputs), FP8))
            module.weight_scale = Float32Param(_on_same_devices(old, (*experts, *outputs), FLOAT32))
        elif path not in paths and is_fp8:
            *outputs, inputs = matrix
            module.weight = nnx.Param(_on_same_devices(old, (*experts, inputs, *outputs), copy.dtype))
            del module.weight_scale
    return copy


def quantizing(arrays: Iterable[tuple[str, jax.Array]], model: nnx.Module) -> Iterator[tuple[str, jax.Array]]:
    """Yields named weights, quantised wherever the model of shapes has FP8 and the weight does not.

    Each is quantised as it arrives, so that few unquantised weights exist at a time.
    """
    leaves = parameters(model)
    modules = projections(model)
    for name, array in arrays:
        module = modules.get(name.removesuffix(".weight"))
        if module is not None and leaves[name].dtype == FP8 and array.dtype != FP8:
            for result, leaf in enumerate((name, f"{name}_scale")):
                yield leaf, made_as(leaves[leaf], _quantizer(_input_axis(module), result), array).block_until_ready()
        else:
            yield name, array
        del array  # It is freed before the next weight is read.


@functools.cache
def _quantizer(input_axis: int, result: int) -> Callable[[jax.Array, tuple[int, ...]], jax.Array]:
    """Returns a function that gives a weight's FP8 values (`result` 0) or their scales (`result` 1).

    It is cached because `made_as` compiles once for each function.
    """
    return lambda weight, _: to_fp8(jnp.moveaxis(weight, input_axis, -1))[result]


def _input_axis(module: Linear | ExpertLinear) -> int:
    """Returns the input axis of the module's unquantised weight."""
    return 1 if isinstance(module, ExpertLinear) else 0


def _on_same_devices(leaf: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Returns the description of a new leaf on the devices of `leaf`.

    It is sharded along its first axis or not at all, since a recipe merges pieces along a later one.
    """
    return jax.ShapeDtypeStruct(shape, dtype, sharding=staging_sharding(shape[:1], leaf.sharding))
