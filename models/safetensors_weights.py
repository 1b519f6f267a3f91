"""Weights from a Hugging Face folder, rearranged into Transom's leaves one at a time."""

import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm

from transom.models.files import parse_json_object
from transom.models.weights import DTYPES, Shapes, check_shapes

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_STORED_DTYPES = {"F32": DTYPES["float32"], "BF16": DTYPES["bfloat16"], "F16": DTYPES["float16"]}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _read_index(folder: Path) -> dict[str, str]:
    """The shard of each tensor. It is empty for a single file, which wins over an index as in transformers."""
    if (folder / SINGLE_FILE).is_file() or not (folder / INDEX_FILE).is_file():
        return {}
    index = parse_json_object((folder / INDEX_FILE).read_bytes(), folder / INDEX_FILE).get("weight_map")
    if not index or not isinstance(index, dict):
        raise ValueError(f"{folder / INDEX_FILE} has no weight_map")
    for shard in index.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ValueError(f"{folder / INDEX_FILE} names {shard!r}, which is not a file in its folder")
    return index


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. Other safetensors files in the folder are ignored."""
    return sorted(set(_read_index(folder).values())) or [SINGLE_FILE]


def _parts(leaf: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the Hugging Face tensors that make up a leaf."""
    name = leaf if leaf == _HEAD else f"model.{leaf}"
    if not _is_linear(leaf):
        return {name: shape}
    inputs, outputs = (shape[:1], shape[1:]) if leaf.endswith(".weight") else ((), shape)
    if ".qkv_proj." in name:
        kv_size = outputs[0] * outputs[2]
        sizes = {"q_proj": kv_size * (outputs[1] - 2), "k_proj": kv_size, "v_proj": kv_size}
        return {name.replace("qkv_proj", part): (size, *inputs) for part, size in sizes.items()}
    if ".gate_up_proj." in name:
        return {name.replace("gate_up_proj", part): (outputs[1], *inputs) for part in ("gate_proj", "up_proj")}
    return {name: (*outputs, *inputs)}


def _is_linear(leaf: str) -> bool:
    return leaf == _HEAD or leaf.split(".")[-2].endswith("_proj")


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "linear"))
def _assemble(parts: list[jax.Array], *, shape: tuple[int, ...], dtype: np.dtype, linear: bool) -> jax.Array:
    """Merged parts are joined along the leaf's second to last axis."""
    parts = [(part.T if linear else part).astype(dtype) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return jnp.concatenate([part.reshape(*shape[:-2], -1, shape[-1]) for part in parts], axis=-2)


class SafetensorsWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}  # The shard of each tensor, and its name there.
        self._shapes: dict[str, tuple[int, ...]] = {}
        sizes = dict.fromkeys(_STORED_DTYPES, 0)
        index = _read_index(folder)
        for path in (folder / name for name in shard_names(folder)):
            if not path.is_file():
                raise FileNotFoundError(f"the shard {path} is missing")
            try:
                shard = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ValueError(f"the shard {path} is truncated or corrupt: {error}") from None
            for key in list(shard.keys()):
                # Older checkpoints store RoPE's frequencies, which follow from the config.
                if index.get(key, path.name) != path.name or key.endswith("rotary_emb.inv_freq"):
                    continue
                tensor = shard.get_slice(key)
                if tensor.get_dtype() not in sizes:
                    raise ValueError(f"{path}: {key} is stored as {tensor.get_dtype()}, not {', '.join(sizes)}")
                # A base model is saved without the prefix.
                name = key if key == _HEAD or key.startswith("model.") else f"model.{key}"
                self._places[name] = (path, key)
                self._shapes[name] = tuple(tensor.get_shape())
                sizes[tensor.get_dtype()] += math.prod(self._shapes[name])
        self.dtype = _STORED_DTYPES[max(sizes, key=lambda stored: sizes[stored])]

    def read(self, wanted: Shapes) -> dict[str, jax.Array]:
        if _HEAD in self._places and _HEAD not in wanted:
            self._fold_tied_head()
        parts = {name: _parts(name, leaf.shape) for name, leaf in wanted.items()}
        check_shapes(self._folder, {k: v for shapes in parts.values() for k, v in shapes.items()}, self._shapes)
        arrays = {}
        for name, leaf in tqdm(wanted.items(), desc="Loading weights", unit="tensor", leave=False, disable=None):
            tensors = [self._tensor(part) for part in parts[name]]
            # Waiting keeps the host from reading further ahead than one leaf.
            array = _assemble(tensors, shape=leaf.shape, dtype=leaf.dtype, linear=_is_linear(name))
            arrays[name] = array.block_until_ready()
        return arrays

    def _tensor(self, name: str) -> np.ndarray:
        path, key = self._places[name]
        with safe_open(path, framework="numpy") as shard:
            return shard.get_tensor(key)

    def _fold_tied_head(self) -> None:
        """Tied weights may be saved under either name, or under both."""
        if _EMBEDDING in self._places and self._tensor(_EMBEDDING).tobytes() != self._tensor(_HEAD).tobytes():
            raise ValueError(f"{self._folder}: tie_word_embeddings is true, but {_HEAD} differs from {_EMBEDDING}")
        self._places[_EMBEDDING] = self._places.pop(_HEAD)
        self._shapes[_EMBEDDING] = self._shapes.pop(_HEAD)
