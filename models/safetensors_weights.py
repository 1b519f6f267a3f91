"""Weights from a Hugging Face folder's safetensors files."""

import math
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from transom.models.files import parse_json_object
from transom.models.hf_layout import read_leaves
from transom.models.weights import DTYPES, Shapes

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


def _full_name(name: str) -> str:
    """Transom's leaves lack the prefix, and so do the tensors of a base model."""
    return name if name == _HEAD or name.startswith("model.") else f"model.{name}"


class SafetensorsWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards = shards = Shards(folder, shard_names(folder))
        self._keys = {_full_name(key): key for key in shards.shapes}
        sizes = dict.fromkeys(_STORED_DTYPES, 0)
        for key, stored in shards.dtypes.items():
            if stored not in sizes:
                raise ValueError(f"{shards.paths[key]}: {key} is stored as {stored}, not {', '.join(sizes)}")
            sizes[stored] += math.prod(shards.shapes[key])
        self.dtype = _STORED_DTYPES[max(sizes, key=lambda stored: sizes[stored])]

    def read(self, wanted: Shapes) -> dict[str, jax.Array]:
        if _HEAD in self._keys and _HEAD not in wanted:
            self._fold_tied_head()
        shapes = {name: self._shards.shapes[key] for name, key in self._keys.items()}
        return read_leaves(self._folder, wanted, stored_name=_full_name, shapes=shapes, read=self._tensor)

    def _tensor(self, name: str) -> np.ndarray:
        return self._shards.read(self._keys[name])

    def _fold_tied_head(self) -> None:
        """Tied weights may be saved under either name, or under both."""
        if _EMBEDDING in self._keys and self._tensor(_EMBEDDING).tobytes() != self._tensor(_HEAD).tobytes():
            raise ValueError(f"{self._folder}: tie_word_embeddings is true, but {_HEAD} differs from {_EMBEDDING}")
        self._keys[_EMBEDDING] = self._keys.pop(_HEAD)
