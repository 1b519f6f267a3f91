"""Weights from a Hugging Face folder's safetensors files."""

import json
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from transom.models.causal_lm import CausalLM
from transom.models.files import parse_json_object
from transom.models.hf_layout import MXFP4_SUFFIXES, read_leaves, recipes_for
from transom.models.published_fp8 import CALIBRATION, STORED_FP8, Fp8Matrices
from transom.models.quantization import projections
from transom.models.weights import DTYPES, parameters
from transom.pallas_kernels.storage import FP8

logger = logging.getLogger("transom")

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
        self._starts: dict[str, int] = {}
        index = _read_index(folder) if len(names) > 1 else {}
        for path in (folder / name for name in names):
            if not path.is_file():
                raise FileNotFoundError(f"the shard {path} is missing")
            try:
                safe_open(path, framework="numpy")  # It checks the header against the file.
            except SafetensorError as error:
                raise ValueError(f"the shard {path} is truncated or corrupt: {error}") from None
            with path.open("rb") as file:
                header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
            header.pop("__metadata__", None)
            for key, tensor in sorted(header.items()):
                # Older checkpoints store RoPE's frequencies, which follow from the config.
                if index.get(key, path.name) == path.name and not key.endswith("rotary_emb.inv_freq"):
                    self.paths[key], self.dtypes[key], self.shapes[key] = path, tensor["dtype"], tuple(tensor["shape"])
                    self._starts[key] = start + tensor["data_offsets"][0]

    def check_dtypes(self, names: Collection[str]) -> None:
        """These tensors have no scales, so they must be wide floats, or MXFP4's bytes."""
        for name in sorted(names):
            allowed = ["U8"] if name.endswith(MXFP4_SUFFIXES) else list(_STORED_DTYPES)
            if self.dtypes[name] not in allowed:
                raise ValueError(
                    f"{self.paths[name]}: {name} is stored as {self.dtypes[name]}, not {', '.join(allowed)}"
                )

    def read(self, name: str) -> np.ndarray:
        """safetensors has no NumPy type for FP8, and each time that it opens a file it parses the whole header."""
        path, shape = self.paths[name], self.shapes[name]
        if (dtype := (_STORED_DTYPES | {STORED_FP8: FP8}).get(self.dtypes[name])) is None:
            with safe_open(path, framework="numpy") as shard:
                return shard.get_tensor(name)
        data = np.fromfile(path, np.uint8, math.prod(shape) * dtype.itemsize, offset=self._starts[name])
        return data.view(dtype).reshape(shape)


class SafetensorsWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards = shards = Shards(folder, shard_names(folder))
        self._fp8 = Fp8Matrices(folder, shards.shapes, shards.dtypes, shards.read)
        sizes = dict.fromkeys(_STORED_DTYPES, 0)
        for key, stored in shards.dtypes.items():
            if stored in sizes:
                sizes[stored] += math.prod(shards.shapes[key])
        self.dtype = _STORED_DTYPES[max(sizes, key=lambda stored: sizes[stored])]

    def fp8_projections(self, model: CausalLM) -> Collection[str]:
        if not self._fp8.scale_names:
            return ()
        recipes = recipes_for(model, self._stored_names(model).__getitem__, self._shards.shapes)
        return {
            path for path in projections(model) if all(map(self._fp8.scaled_by_row, recipes[f"{path}.weight"].parts))
        }

    def read(self, model: CausalLM) -> Iterator[tuple[str, jax.Array]]:
        shards, names, leaves, fp8 = self._shards, model._tensor_names, parameters(model), self._fp8
        stored = self._stored_names(model)
        used = {*stored.values()}
        shapes = {
            key: shape
            for key, shape in shards.shapes.items()
            if key in used or not (names.ignores(key) or CALIBRATION.search(key))
        }
        head = self._head
        if head in shapes and _HEADS[0] not in leaves and (embedding := stored.get(_EMBEDDING)):
            # Tied weights may be saved under either name, or under both.
            if shapes.pop(embedding, None) and not _same_bits(shards.read(embedding), shards.read(head)):
                raise ValueError(
                    f"{self._folder}: tie_word_embeddings is true, but {head} differs from {embedding}: "
                    "set it to false to use both"
                )
            stored[_EMBEDDING] = head
        integers = {stored[leaf] for leaf, x in leaves.items() if not jnp.issubdtype(x.dtype, jnp.floating)}
        shards.check_dtypes(shapes.keys() - integers - fp8.scale_names.keys())
        recipes = recipes_for(model, stored.__getitem__, shapes, interleaved=names.interleaved_experts)
        kept = {part for leaf, x in leaves.items() if x.dtype == FP8 for part in recipes[leaf].parts}
        widened = (fp8.scale_names.keys() & shapes.keys()) - kept
        if widened:
            logger.info("%d FP8 matrices, such as %s, are widened as they are read", len(widened), min(widened))
        for scale in fp8.scale_names.values():
            shapes.pop(scale, None)
        shapes |= {f"{name}_scale": shapes[name][:1] for name in kept}

        def read(name: str) -> np.ndarray | jax.Array:
            if name.endswith("_scale") and (matrix := name.removesuffix("_scale")) in kept:
                return fp8.scales(matrix)[:, 0]
            return fp8.expanded(name) if name in widened else shards.read(name)

        return read_leaves(self._folder, model, recipes, shapes, read)

    @property
    def _head(self) -> str:
        return next((each for each in _HEADS if each in self._shards.shapes), _HEADS[0])

    def _stored_names(self, model: CausalLM) -> dict[str, str]:
        names, found = model._tensor_names, self._shards.shapes
        bare = {leaf: names.stored(leaf) for leaf in parameters(model)}
        prefix = max(_PREFIXES, key=lambda each: sum(each + name in found for name in bare.values()))
        return {leaf: self._head if leaf == _HEADS[0] else names.spelling(prefix + bare[leaf], found) for leaf in bare}


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))
