"""A bank of LoRA adapters, from which each token of a batch uses one.

A layer's bank is one wide adapter, in which each loaded one has its own columns of A and rows of B. A token's other
columns are masked. So a mixed batch needs no sorting and the same two matmuls, at the price of reading the whole bank.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adaptable, linear_layers
from transom.models.layers.lora.layer import LoRA, LoRASpec, scales_of
from transom.models.params import Module, first_of, parameters

# By the path that the adapter of a layer has in its model, so that the leaves are sharded as that one's would be.
Bank = dict[str, LoRA]


def bank_shapes(model: Decoder, width: int) -> Bank:
    """Returns a bank of shapes for every layer that can be adapted, with room for ranks that add up to `width`."""
    layers = linear_layers(model)
    unscaled = LoRASpec(width, width)  # Each adapter's scale is folded into its A.
    return {
        f"{path}.lora": LoRA(layers[path].in_size, layers[path].out_shape, [unscaled] * len(parts), model.dtype)
        for path, parts in adaptable(model).items()
    }


def bank_entry(
    entry: Bank, specs: Mapping[str, Sequence[LoRASpec | None]], leaves: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Returns an adapter as the leaves of `entry`, a bank of shapes with room for one. It raises if it does not fit.

    `specs` and `leaves` are as `adapter_specs` and `parameters` give them. All this runs in NumPy, so that an adapter
    of a new rank compiles nothing.
    """
    if others := [path for path in specs if f"{path}.lora" not in entry]:
        raise ValueError(f"the adapter is for another model: the LLM's has no layer {first_of(others)}")
    arrays = {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in parameters(entry).items()}
    for path, parts in specs.items():
        a, b = (np.asarray(leaves[f"{path}.lora.{field}"], np.float32) for field in "ab")
        wide_a, wide_b = (arrays[f"{path}.lora.{field}"] for field in "ab")
        rank = len(b)
        if (a.shape[:2], b.shape[1:]) != (wide_a.shape[:2], wide_b.shape[1:]):
            raise ValueError(f"the adapter is for another model: its {path} has other sizes than the LLM's")
        if rank > len(wide_b):
            raise ValueError(f"the adapter of {path} has rank {rank}, which is more than max_lora_rank={len(wide_b)}")
        with np.errstate(over="ignore", invalid="ignore"):
            wide_a[..., :rank] = a * scales_of(parts)
            wide_b[:rank] = b
        # Zero times infinity is NaN, so the mask would not keep such a value from other requests.
        if not (np.isfinite(wide_a[..., :rank]).all() and np.isfinite(wide_b[:rank]).all()):
            raise ValueError(f"the adapter of {path} has a value that is not finite in {wide_a.dtype}")
    return arrays


def with_entry(bank: list[jax.Array], place: jax.Array, entry: list[jax.Array]) -> list[jax.Array]:
    """Returns the leaves of a bank with those of one adapter in a place. In both lists, each A is before its B."""
    axes = [2, 0] * (len(bank) // 2)
    return [
        lax.dynamic_update_slice_in_dim(wide, narrow, place * narrow.shape[axis], axis)
        for wide, narrow, axis in zip(bank, entry, axes, strict=True)
    ]


def with_bank(model: Module, bank: Bank) -> Module:
    """Returns a copy of a model whose layers hold a bank. It must pass through `select_adapters` before it runs."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    layers = linear_layers(copy)
    for name, lora in bank.items():
        layers[name.removesuffix(".lora")].lora_bank = lora
    return copy


def select_adapters(model: Module, uses_own: jax.Array, places: jax.Array, rank: int) -> Module:
    """Returns a copy of a model for one pass, in which each token uses its own choice of adapter.

    The choice is kept in the layers, so it also holds where a user's module calls one of them without a context.

    Args:
        model: With adapters of its own, a bank, both or neither.
        uses_own: `[tokens]`: whether a token uses the model's own adapters.
        places: `[tokens]`: the place in the bank that a token uses, or a negative number for none.
        rank: The width of a place in the bank.
    """
    if not any(layer.adapters for layer in linear_layers(model).values()):
        return model
    copy = jax.tree.map(lambda leaf: leaf, model)
    for layer in linear_layers(copy).values():
        if layer.lora is not None:
            layer.lora.mask = uses_own[:, None]
        if layer.lora_bank is not None:
            layer.lora_bank.mask = places[:, None] == jnp.arange(len(layer.lora_bank.b))[None] // rank
    return copy
