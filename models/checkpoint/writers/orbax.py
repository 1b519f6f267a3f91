"""Transom's own checkpoint format: an orbax tree, the side files, and a manifest with a version."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from flax import traverse_util

from transom.models.causal_lm import CausalLM, dtype_of
from transom.models.checkpoint.layouts.peft_config import ADAPTER_CONFIG
from transom.models.checkpoint.readers.orbax_tensors import root_cause
from transom.models.checkpoint.writers.contents import Contents
from transom.models.checkpoint.writers.peft import peft_contents
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adapters, without_lora
from transom.models.params import parameters
from transom.models.side_files import CONFIG, DTYPE_FIELDS, parse_json_object

# Version 2 adds the files of a PEFT adapter. A model without one is written as version 1, which every release reads.
_PLAIN_VERSION = 1
_ADAPTED_VERSION = 2
MANIFEST = "transom.json"
WEIGHTS = "weights"


def orbax_contents(model: CausalLM) -> Contents:
    """Returns the files of a model in Transom's format."""
    adapter = peft_contents(model) if isinstance(model, Decoder) and adapters(model) else None
    arrays = parameters(without_lora(model) if adapter else model)
    size = sum(array.size * array.dtype.itemsize for array in arrays.values())
    files = model._side_files
    config = files.json(CONFIG)
    if dtypes := {key: dtype_of(model).name for key in DTYPE_FIELDS if key in config}:
        files = files.with_config(config | dtypes)
    manifest = {"format_version": _ADAPTED_VERSION if adapter else _PLAIN_VERSION}
    files = files.updated({MANIFEST: (json.dumps(manifest) + "\n").encode()})
    if adapter:
        files = files.updated(dict(adapter.files.contents))
        size += adapter.weight_bytes

    def write_weights(folder: Path) -> None:
        write_tree(folder / WEIGHTS, arrays)
        if adapter:
            adapter.write_weights(folder)

    return Contents(files, size, write_weights)


def write_tree(path: Path, arrays: Mapping[str, jax.Array]) -> None:
    """Writes arrays, given by dotted path, as an orbax tree of nested dicts."""
    import orbax.checkpoint as ocp  # It takes a second to import, and loading does not need it.

    tree = traverse_util.unflatten_dict(dict(arrays), sep=".")
    # orbax cannot be stopped midway: its writers would carry on into a folder that is being removed.
    # In a thread of its own it finishes first, and only then does a Ctrl-C reach the caller.
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer, ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(checkpointer.save, path.absolute(), tree).result()
        except ValueError as error:  # This is how tensorstore reports a failed write.
            raise OSError(f"the weights could not be written under {path.parents[1]}: {root_cause(error)}") from error


def saved_tree(folder: Path) -> Path:
    """Returns the path of a saved checkpoint's weights, and raises if this release cannot read its format."""
    version = parse_json_object((folder / MANIFEST).read_bytes(), folder / MANIFEST).get("format_version")
    if version not in (_PLAIN_VERSION, _ADAPTED_VERSION):
        raise ValueError(
            f"{folder} has format version {version!r}, and this Transom reads up to {_ADAPTED_VERSION}: upgrade it"
        )
    if version == _ADAPTED_VERSION and not (folder / ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{folder} was saved with LoRA adapters, and their {ADAPTER_CONFIG} is missing")
    return folder / WEIGHTS
