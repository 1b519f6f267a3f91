"""Hugging Face's tensors, `[out, in]` and unmerged, as Transom's leaves."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from transom.models.weights import Shapes, check_shapes


def read_leaves(
    where: object,
    wanted: Shapes,
    *,
    stored_name: Callable[[str], str],
    shapes: Mapping[str, tuple[int, ...]],
    read: Callable[[str], np.ndarray],
) -> dict[str, jax.Array]:
    """Checks the `shapes` of a checkpoint's tensors, and then rearranges them one leaf at a time."""
    parts = {name: _parts(stored_name(name), leaf.shape, _is_linear(name)) for name, leaf in wanted.items()}
    check_shapes(where, {name: shape for each in parts.values() for name, shape in each.items()}, shapes)
    arrays = {}
    for name, leaf in tqdm(wanted.items(), desc="Loading weights", unit="tensor", leave=False, disable=None):
        array = _assemble(list(map(read, parts[name])), shape=leaf.shape, dtype=leaf.dtype, linear=_is_linear(name))
        arrays[name] = array.block_until_ready()  # Keeps the host from reading further ahead than one leaf.
    return arrays


def _parts(name: str, shape: tuple[int, ...], linear: bool) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the tensors that make up a leaf."""
    if not linear:
        return {name: shape}
    inputs, outputs = (shape[:1], shape[1:]) if name.endswith(".weight") else ((), shape)
    if ".qkv_proj." in name:
        kv_size = outputs[0] * outputs[2]
        sizes = {"q_proj": kv_size * (outputs[1] - 2), "k_proj": kv_size, "v_proj": kv_size}
        return {name.replace("qkv_proj", part): (size, *inputs) for part, size in sizes.items()}
    if ".gate_up_proj." in name:
        return {name.replace("gate_up_proj", part): (outputs[1], *inputs) for part in ("gate_proj", "up_proj")}
    return {name: (*outputs, *inputs)}


def _is_linear(leaf: str) -> bool:
    owner = leaf.split(".")[-2]
    return owner in ("lm_head", "fc", "linear") or owner.endswith("_proj")


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "linear"))
def _assemble(parts: list[jax.Array], *, shape: tuple[int, ...], dtype: np.dtype, linear: bool) -> jax.Array:
    """Merged parts are joined along the leaf's second to last axis."""
    parts = [(part.T if linear else part).astype(dtype) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return jnp.concatenate([part.reshape(*shape[:-2], -1, shape[-1]) for part in parts], axis=-2)
