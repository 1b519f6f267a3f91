"""Saves a model in any format, so that the checkpoint appears whole or not at all."""

import ctypes
import os
import shutil
import uuid
from pathlib import Path

import jax

from transom.models.causal_lm import CausalLM
from transom.models.checkpoint.layouts.peft import ADAPTER_FILE
from transom.models.checkpoint.layouts.peft_config import ADAPTER_CONFIG
from transom.models.checkpoint.readers.safetensors import INDEX_FILE, SINGLE_FILE
from transom.models.checkpoint.unused_leaves import check_all_leaves_used
from transom.models.checkpoint.writers.contents import Contents
from transom.models.checkpoint.writers.huggingface import huggingface_contents
from transom.models.checkpoint.writers.orbax import MANIFEST, WEIGHTS, orbax_contents
from transom.models.checkpoint.writers.peft import peft_contents
from transom.models.checkpoint.writers.safetensors import SHARD_PATTERN, is_ours
from transom.models.families.registry import build_model
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import without_lora
from transom.models.layers.quantization import held_in_fp8, in_fp8
from transom.models.params import check_shapes, modules_by_path, parameters, parse_dtype
from transom.models.side_files import SIDE_FILES, entry_names, matches

FORMATS = ("orbax", "huggingface", "peft")
_SAFETENSORS = (SINGLE_FILE, SHARD_PATTERN, ADAPTER_FILE)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def save(
    model: CausalLM,
    path: str | os.PathLike[str],
    *,
    format: str = "orbax",
    dtype: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes `model` with its config and tokenizer to a new folder, which appears whole or not at all.

    Args:
        model: From `transom.load`, on one device or a mesh. The orbax format also takes a module of your own.
        path: A new or empty folder.
        format: `"orbax"` is Transom's own, and keeps LoRA adapters unmerged. `"huggingface"` is safetensors that
            transformers loads, with the adapters merged. `"peft"` is the adapters alone.
        dtype: For `"huggingface"`, the dtype in which to write the weights. The default is the model's, or float32
            if it has adapters.
        overwrite: Whether to replace a checkpoint that Transom wrote at `path`. It stays whole until the new one is.
    """
    if not isinstance(model, CausalLM):
        raise TypeError(f"save takes a CausalLM, such as one from transom.load, got {type(model).__name__}")
    folder = check_destination(path, overwrite=overwrite)
    contents = checked_contents(model, format, dtype)
    staging = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        staging.mkdir(parents=True)
        free = shutil.disk_usage(staging).free
        if 0 < free < contents.weight_bytes:  # Some network file systems always report 0.
            raise OSError(f"{folder.parent} has {free:,} bytes free, and the weights take {contents.weight_bytes:,}")
        contents.write_weights(staging)
        contents.files.write(staging)
        for written in (*staging.rglob("*"), staging):
            flush(written)
        if overwrite and check_destination(folder, overwrite=True).exists():
            _exchange(staging, folder)
        else:
            staging.rename(folder)  # Fails if someone has filled the folder meanwhile.
        flush(folder.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def checked_contents(model: CausalLM, format: str, dtype: str | None = None) -> Contents:
    """Returns what `save` would write, and raises if the format cannot hold the model, which may hold shapes."""
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    if dtype is not None and format != "huggingface":
        raise ValueError(f"dtype applies to the huggingface format, and {format} keeps the model's dtypes")
    if any(isinstance(x, jax.Array) and not x.is_fully_addressable for x in jax.tree.leaves(model)):
        raise ValueError("the model spans several processes: save nnx.state(model) with orbax, which load also reads")
    check_all_leaves_used(model)
    if not isinstance(model, Decoder):
        if format != "orbax":
            raise ValueError(f"the {format} format is for Transom's own families, not for a {type(model).__name__}")
        return orbax_contents(model)
    described = in_fp8(build_model(model._side_files, model.dtype), held_in_fp8(model))
    base = without_lora(model)
    check_shapes("the model", _shapes(described), _shapes(base))
    if format == "orbax":
        return orbax_contents(model)
    _check_same_modules(base, described)
    if format == "peft":
        return peft_contents(model)
    return huggingface_contents(model, None if dtype is None else parse_dtype(dtype))


def _shapes(model: CausalLM) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in parameters(model).items()}


def _check_same_modules(model: CausalLM, described: CausalLM) -> None:
    """Raises if a user has put code of their own in the model, which transformers would not run."""
    expected = modules_by_path(described)
    for path, module in modules_by_path(model).items():
        if type(module) is not type(expected.get(path)):
            raise ValueError(
                f"{path or 'the model'} is a {type(module).__name__}, which the config does not describe, "
                "so transformers would compute something else"
            )


def check_destination(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Returns the folder that `save` would write, and raises if writing it would destroy anything."""
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URI: checkpoints are saved to local folders")
    folder = Path(path).expanduser().resolve()
    if not folder.exists():
        return folder
    if not folder.is_dir():
        raise FileExistsError(f"{path} already exists and is a file")
    if folder == Path.cwd() or folder.is_mount():
        raise FileExistsError(f"{path} is the working directory or a mount point: save to a new folder inside it")
    names = entry_names(folder)
    exported = [name for name in names if matches(name, _SAFETENSORS) and is_ours(folder / name)]
    if names and MANIFEST not in names and not exported:
        raise FileExistsError(f"{path} already exists and is not a Transom checkpoint: choose another folder")
    if names and not overwrite:
        raise FileExistsError(f"{path} already exists: choose another folder, or ask to overwrite it")
    written = [*SIDE_FILES, *exported, *((MANIFEST, WEIGHTS) if MANIFEST in names else (INDEX_FILE,))]
    if ADAPTER_FILE in exported:
        written.append(ADAPTER_CONFIG)
    if others := [name for name in names if not matches(name, written)]:
        raise FileExistsError(f"{path} also holds {others[0]}, which overwriting would delete")
    return folder


def flush(path: Path) -> None:
    """Waits until a file or folder has reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(new: Path, old: Path) -> None:
    """Swaps two folders, atomically where the system can, and otherwise by way of a third name."""
    if exchange_atomically(new, old):
        return
    aside = new.with_name(new.name.replace(".partial-", ".previous-"))
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if aside.exists():
            aside.rename(new if old.exists() else old)


def exchange_atomically(a: Path, b: Path) -> bool:
    """Swaps two paths with Linux's `renameat2`, and returns whether that worked.

    Python does not wrap the call, and some file systems refuse it.
    """
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0
