"""A LoRA adapter from a folder or hub repository that PEFT wrote."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transom.models.causal_lm import CausalLM
from transom.models.checkpoint import hub
from transom.models.checkpoint.layouts.peft import ADAPTER_FILE, WRAPPER, peft_recipes
from transom.models.checkpoint.layouts.peft_config import ADAPTER_CONFIG, PeftConfig
from transom.models.checkpoint.readers.safetensors import Shards
from transom.models.checkpoint.recipes.reading import DeviceProgram, read_leaves
from transom.models.checkpoint.recipes.recipe import Recipe, needed_tensors
from transom.models.checkpoint.sources.dummy import dummy_leaves
from transom.models.checkpoint.sources.safetensors import PREFIXES
from transom.models.config import Config
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adaptable, adapter_leaves, adapters, module_prefix, with_lora
from transom.models.params import check_shapes, first_of
from transom.models.side_files import parse_json_object

_MATRIX = re.compile(r"\.lora_[AB]\.weight$")


class PeftAdapter:
    """An opened adapter. `attach` gives a model its shapes, and `read` yields its leaves.

    Attributes:
        config: Its `adapter_config.json`.
    """

    def __init__(self, source: hub.Source, folder: Path, *, dummy: bool = False) -> None:
        """Opens the adapter in `folder`, which `hub.fetch` gave for `source`. With `dummy`, its values are random."""
        path = folder / ADAPTER_CONFIG
        self.config = PeftConfig(Config(parse_json_object(path.read_bytes(), path), str(path)))
        self._folder = folder
        self._shards = None if dummy else _open_shards(source, folder)

    def attach(self, model: CausalLM, dtype: np.dtype) -> Decoder:
        """Returns a copy of a model of shapes with these adapters, and raises unless the tensors fit them."""
        if not isinstance(model, Decoder):
            raise ValueError(f"PEFT adapters are for Transom's own families, not for a {type(model).__name__}")
        prefix = self._prefix(model)
        adapted = with_lora(model, lambda name: self.config.spec_of(prefix + name), dtype)
        if self._shards is not None:
            self._check(adapted, self._shards)
        if not adapters(adapted):
            raise ValueError(f"{self._folder}: target_modules selects no layer that can be adapted")
        return adapted

    def read(self, model: CausalLM) -> Iterator[tuple[str, jax.Array]]:
        """Yields the leaves of the adapters of a model from `attach`, with the dtypes and shardings that it has."""
        assert isinstance(model, Decoder)
        if self._shards is None:
            return dummy_leaves(adapter_leaves(model))
        return read_leaves(self._recipes(model), self._shards.read)

    def read_on_host(self, model: Decoder) -> dict[str, Any]:
        """Returns the same leaves as NumPy arrays of their stored dtype, without compiling anything."""
        assert self._shards is not None
        leaves = {}
        for name, recipe in self._recipes(model).items():
            stored: list[Any] = [(self._shards.read(piece.tensor),) for piece in recipe.pieces]
            leaves[name] = DeviceProgram.of(recipe)(stored, recipe.leaf.shape).reshape(recipe.leaf.shape)
        return leaves

    def _recipes(self, model: Decoder) -> dict[str, Recipe]:
        return peft_recipes(model, self._prefix(model))

    def _prefix(self, model: Decoder) -> str:
        """Returns what preceded the layers' names in the model that PEFT wrapped, which depends on its class."""
        stored = {} if self._shards is None else self._shards.shapes
        names = [name for parts in adaptable(model).values() for name in parts]

        def count(prefix: str) -> int:
            return sum(f"{WRAPPER}{prefix}{name}.lora_A.weight" in stored for name in names)

        return max((module_prefix(model), *PREFIXES), key=count)

    def _check(self, model: Decoder, shards: Shards) -> None:
        """Raises unless the tensors are those that the config describes, apart from any on modules that never run."""
        shapes = {name: shape for name, shape in shards.shapes.items() if not model._tensor_names.ignores(name)}
        prefix = WRAPPER + self._prefix(model)
        modules = {prefix + name for parts in adaptable(model).values() for name in parts}
        if others := [name for name in shapes if _MATRIX.sub("", name) not in modules]:
            raise ValueError(
                f"{self._folder} holds {first_of(others)}, which is not a LoRA matrix of a layer that can be adapted. "
                "Embeddings, the LM head, routers and experts cannot be, nor can layers that the base model lacks"
            )
        check_shapes(self._folder, needed_tensors(self._recipes(model)), shapes)
        shards.check_dtypes(shapes)


def _open_shards(source: hub.Source, folder: Path) -> Shards:
    if hub.is_uri(folder):
        raise ValueError(f"{folder} holds an adapter, and only orbax is read from a bucket: copy it to a disk")
    hub.download_missing(source, folder, [ADAPTER_FILE], essential=True)
    if not (folder / ADAPTER_FILE).is_file():
        raise FileNotFoundError(
            f"{source} has {ADAPTER_CONFIG} but no {ADAPTER_FILE}. An adapter_model.bin is a PyTorch pickle, "
            "which can run code and is not read"
        )
    return Shards(folder, [ADAPTER_FILE])
