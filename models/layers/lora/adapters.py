"""Puts LoRA adapters on a model: which layers may have one, what PEFT calls them, and how their leaves start."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from transom.models.layers.decoder import Decoder
from transom.models.layers.linear import Linear
from transom.models.layers.lora.layer import LoRA, LoRASpec, scales_of
from transom.models.layers.mtp import MTP_PREFIX
from transom.models.params import FLOAT32, Module, filled, leaf_name, modules_by_path, parameters
from transom.models.sharding import leaf_spec, put, span, tensor_axes
from transom.models.side_files import CONFIG

Targets = str | Sequence[str]
ALL_LINEAR = "all-linear"
_NOT_ADAPTED = ("lm_head", "mixer.out_proj")  # PEFT refuses Mamba's, which transformers may fuse into the scan.


def add_lora(
    model: Module,
    *,
    key: jax.Array,
    rank: int = 16,
    alpha: float | None = None,
    targets: Targets = ALL_LINEAR,
    use_rslora: bool = False,
) -> Module:
    """Returns a copy of a model with LoRA adapters, whose leaves are float32 `nnx.LoRAParam`s.

    The copy shares the model's arrays, and starts with the same logits. As in PEFT, each of `q_proj`, `k_proj`,
    `v_proj`, `gate_proj` and `up_proj` gets its own A, which is uniform within `in_size**-0.5`, and its own B of zeros.

    Args:
        model: From `transom.load`, in any dtype or in FP8, on one device or a mesh.
        key: A JAX random key.
        rank: The rank of each adapter.
        alpha: An adapter's result is scaled by `alpha / rank`. The default is `rank`.
        targets: As PEFT's `target_modules`: a list of the ends of modules' names, such as `["q_proj", "v_proj"]`, or
            a regular expression for whole names. The default is every projection but experts, routers, the LM head
            and Mamba's `out_proj`, none of which can be adapted.
        use_rslora: Scales by `alpha / sqrt(rank)` instead.
    """
    if not isinstance(model, Decoder):
        raise ValueError(f"add_lora is for Transom's own families, not for a {type(model).__name__}")
    if adapters(model):
        raise ValueError("the model has LoRA adapters already: add new ones to its base model")
    if not isinstance(key, jax.Array | np.ndarray):
        raise ValueError(f"key must be a JAX random key, such as jax.random.key(0), got {key!r}")
    spec = _checked_spec(rank, alpha, use_rslora)
    prefix = module_prefix(model)
    _check_targets(targets, [prefix + name for names in adaptable(model).values() for name in names])
    adapted = with_lora(model, lambda name: spec if is_target(targets, prefix + name) else None, FLOAT32)
    adapted._side_files = dataclasses.replace(model._side_files, lora_base=model._side_files.origin)

    arrays = parameters(adapted)
    for index, (path, lora) in enumerate(adapters(adapted).items()):
        bound = lora.a.shape[0] ** -0.5
        a = jax.random.uniform(jax.random.fold_in(key, index), lora.a.shape, FLOAT32, -bound, bound)
        starts = {"a": jnp.where(scales_of(lora.specs)[None] != 0, a, 0), "b": jnp.zeros(lora.b.shape, FLOAT32)}
        for field, x in starts.items():
            name = f"{path}.lora.{field}"
            arrays[name] = _beside(arrays[f"{path}.weight"], name, x)
    return filled(adapted, arrays)


def adaptable(model: Decoder) -> dict[str, list[str]]:
    """Returns the layers that may have adapters, by path, with transformers' name for each of their parts.

    The names lack the `module_prefix`. A layer that transformers merges too, as in BLOOM or Phi, has one part.
    """
    names = model._tensor_names
    return {
        path: [part.removesuffix(".weight") for part in names.parts(names.stored(f"{path}.weight"))]
        for path, module in linear_layers(model).items()
        if type(module) is Linear  # A router is a subclass.
        and not (path.startswith(MTP_PREFIX) or path.endswith(_NOT_ADAPTED))
    }


def module_prefix(model: Decoder) -> str:
    """Returns what precedes the layers' names in the model that transformers builds from the same config."""
    is_multimodal = model._side_files.json(CONFIG).get("text_config") is not None
    return "model.language_model." if is_multimodal else model._tensor_names.prefix


def is_target(targets: Targets, name: str) -> bool:
    """Returns whether PEFT's `target_modules` select the linear layer with this whole name."""
    if isinstance(targets, str):
        return targets.lower() == ALL_LINEAR or re.fullmatch(targets, name) is not None
    return any(name == target or name.endswith(f".{target}") for target in targets)


def adapters(model: nnx.Module) -> dict[str, LoRA]:
    """Returns a model's adapters, by the path of their layer."""
    return {path: module.lora for path, module in linear_layers(model).items() if isinstance(module.lora, LoRA)}


def adapter_leaves(model: nnx.Module) -> dict[str, Any]:
    """Returns those of a model's `parameters` that belong to its adapters."""
    return {
        f"{path}.lora.{field}": x for path, lora in adapters(model).items() for field, x in parameters(lora).items()
    }


def adapter_specs(tree: object) -> dict[str, tuple[LoRASpec | None, ...]]:
    """Returns the settings of the adapters in a model or its `nnx.state`, by the path of their layer."""
    variables = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {
        leaf_name(path).removesuffix(".lora.a"): variable.lora_specs
        for path, variable in variables
        if isinstance(variable, nnx.Variable) and "lora_specs" in variable.get_metadata()
    }


def with_lora(model: Module, spec_of: Callable[[str], LoRASpec | None], dtype: np.dtype) -> Module:
    """Returns a copy of a model with adapters that hold shapes. `spec_of` takes the names that `adaptable` gives."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    layers = linear_layers(copy)
    for path, names in adaptable(copy).items():
        specs = [spec_of(name) for name in names]
        if any(specs):
            layers[path].lora = LoRA(layers[path].in_size, layers[path].out_shape, specs, dtype)
    return copy


def without_lora(model: Module) -> Module:
    """Returns a copy of a model without its adapters, which shares the other leaves."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    for module in linear_layers(copy).values():
        if isinstance(module.lora, LoRA):
            del module.lora
    return copy


def linear_layers(model: nnx.Module) -> dict[str, Linear]:
    """Returns a model's linear layers, by path."""
    return {path: module for path, module in modules_by_path(model).items() if isinstance(module, Linear)}


def _checked_spec(rank: Any, alpha: Any, use_rslora: Any) -> LoRASpec:
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ValueError(f"rank must be a positive whole number, got {rank!r}")
    alpha = rank if alpha is None else alpha
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise ValueError(f"alpha must be a positive number, got {alpha!r}")
    if not isinstance(use_rslora, bool):
        raise ValueError(f"use_rslora must be True or False, got {use_rslora!r}")
    return LoRASpec(int(rank), float(alpha), use_rslora)


def _check_targets(targets: Any, names: list[str]) -> None:
    """Raises unless each of the targets selects one of `names`."""
    is_list = isinstance(targets, list | tuple | set | frozenset) and all(isinstance(each, str) for each in targets)
    if not (isinstance(targets, str) or is_list) or not targets:
        raise ValueError(f"targets must be a list of modules' names or a regular expression, got {targets!r}")
    for each in [[target] for target in targets] if is_list else [targets]:
        try:
            is_found = any(is_target(each, name) for name in names)
        except re.error as error:
            raise ValueError(f"targets: {each!r} is not a valid regular expression: {error}") from None
        if not is_found:
            ends = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise ValueError(
                f"targets: {each!r} selects no layer that can be adapted. A list may name {ends}, "
                f"and a string must match a whole name, such as {names[0]}"
            )


def _beside(weight: Any, name: str, x: jax.Array) -> jax.Array:
    """Puts a new leaf on the devices of its layer's weight, with its tensor-parallel sharding."""
    if isinstance(weight, jax.core.Tracer) or not isinstance(weight, jax.Array) or not weight.committed:
        return x
    if not isinstance(weight.sharding, NamedSharding):
        return put(x, weight.sharding)
    mesh = weight.sharding.mesh
    axes = tensor_axes(mesh)
    return put(x, NamedSharding(mesh, leaf_spec(name, x, axes, span(mesh, axes))))
