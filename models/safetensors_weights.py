"""Weights from a Hugging Face folder's safetensors files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from transom.models.causal_lm import CausalLM
from transom.models.files import parse_json_object
from transom.models.hf_layout import MXFP4_SUFFIXES, read_leaves
from transom.models.weights import DTYPES, parameters

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_STORED_DTYPES = {"F32": DTYPES["float32"], "BF16": DTYPES["bfloat16"], "F16": DTYPES["float16"]}
_EMBEDDING, _HEADS = "embed_tokens.weight", ("lm_head.weight", "language_model.lm_head.weight")
# What stands before the names of all tensors but the head. A base model has nothing there.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.", "transformer.", "")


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


class Shards:
    """The tensors of some safetensors files, by their stored names. Only the headers are read at first."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        index = _read_index(folder) if len(names) > 1 else {}
        for path in (folder / name for name in names):
            if not path.is_file():
                raise FileNotFoundError(f"the shard {path} is missing")
            try:
                shard = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ValueError(f"the shard {path} is truncated or corrupt: {error}") from None
            for key in list(shard.keys()):
                # Older checkpoints store RoPE's frequencies, which follow from the config.
                if index.get(key, path.name) == path.name and not key.endswith("rotary_emb.inv_freq"):
                    tensor = shard.get_slice(key)
                    self.paths[key], self.dtypes[key] = path, tensor.get_dtype()
                    self.shapes[key] = tuple(tensor.get_shape())

    def read(self, name: str) -> np.ndarray:
        with safe_open(self.paths[name], framework="numpy") as shard:
            return shard.get_tensor(name)


class SafetensorsWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards = shards = Shards(folder, shard_names(folder))
        sizes = dict.fromkeys(_STORED_DTYPES, 0)
        for key, stored in shards.dtypes.items():
            if stored in sizes:
                sizes[stored] += math.prod(shards.shapes[key])
        self.dtype = _STORED_DTYPES[max(sizes, key=lambda stored: sizes[stored])]

    def read(self, model: CausalLM) -> dict[str, jax.Array]:
        shards, names, leaves = self._shards, model._tensor_names, parameters(model)
        shapes = {key: shape for key, shape in shards.shapes.items() if not names.ignores(key)}
        prefix = max(_PREFIXES, key=lambda each: sum(each + names.stored(leaf) in shapes for leaf in leaves))
        head = next((each for each in _HEADS if each in shapes), _HEADS[0])
        stored = {leaf: head if leaf == _HEADS[0] else prefix + names.stored(leaf) for leaf in leaves}
        if head in shapes and _HEADS[0] not in leaves and (embedding := stored.get(_EMBEDDING)):
            # Tied weights may be saved under either name, or under both.
            if shapes.pop(embedding, None) and not _same_bits(shards.read(embedding), shards.read(head)):
                raise ValueError(f"{self._folder}: tie_word_embeddings is true, but {head} differs from {embedding}")
            stored[_EMBEDDING] = head
        integers = {stored[leaf] for leaf, x in leaves.items() if not jnp.issubdtype(x.dtype, jnp.floating)}
        for key in shapes.keys() - integers:
            allowed = ["U8"] if key.endswith(MXFP4_SUFFIXES) else list(_STORED_DTYPES)
            if shards.dtypes[key] not in allowed:
                raise ValueError(
                    f"{shards.paths[key]}: {key} is stored as {shards.dtypes[key]}, not {', '.join(allowed)}"
                )
        options: dict[str, Any] = {"shapes": shapes, "read": shards.read, "interleaved": names.interleaved_experts}
        return read_leaves(self._folder, model, stored_name=stored.__getitem__, **options)


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))
