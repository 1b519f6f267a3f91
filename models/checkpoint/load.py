"""Loads a model from a checkpoint of any supported kind."""

import dataclasses
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transom.models.causal_lm import CausalLM
from transom.models.checkpoint import hub
from transom.models.checkpoint.layouts.peft_config import ADAPTER_CONFIG
from transom.models.checkpoint.layouts.quantized import is_weight_only, stays_in_fp8
from transom.models.checkpoint.layouts.renaming import Rename, check_rename
from transom.models.checkpoint.readers.orbax_folders import find_tree, latest_step
from transom.models.checkpoint.readers.safetensors import INDEX_FILE, SINGLE_FILE, named_weights, shard_names
from transom.models.checkpoint.sources.dummy import DummyWeights
from transom.models.checkpoint.sources.orbax import OrbaxWeights
from transom.models.checkpoint.sources.peft import PeftAdapter
from transom.models.checkpoint.sources.safetensors import SafetensorsWeights
from transom.models.checkpoint.unsupported import check_config, check_folder, check_windows
from transom.models.checkpoint.writers.orbax import MANIFEST, saved_tree
from transom.models.config import Config
from transom.models.families import qwen3_5
from transom.models.families.registry import FAMILIES, Registry, build_model
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import without_lora
from transom.models.layers.quantization import check_quantization, in_fp8, quantized_shapes, quantizing
from transom.models.params import DTYPES, FLOAT32, WeightSource, filled, parse_dtype
from transom.models.sharding import automatic, check_mesh, put, split_shapes, tensor_axes
from transom.models.side_files import CONFIG, GENERATION_CONFIG, SIDE_FILES, WEIGHTS_FIELD, Origin, SideFiles
from transom.pallas_kernels.target import default_device

logger = logging.getLogger("transom")

LOAD_FORMATS = ("auto", "dummy")
_OVERFLOW_FLOAT16 = ("gemma", "gpt_oss")  # The activations of these families exceed the range of float16.
ConfigSource = hub.Source | Mapping[str, Any]


def load(
    source: hub.Source,
    *,
    dtype: str | None = None,
    quantization: str | None = None,
    config: ConfigSource | None = None,
    revision: str | None = None,
    base_model: hub.Source | None = None,
    load_format: str = "auto",
    registry: Registry | None = None,
    rename: Rename | None = None,
    mesh: Mesh | None = None,
) -> CausalLM:
    """Loads a model onto the default device, or straight into its shards on a mesh.

    Args:
        source: A Hugging Face hub id, a Hugging Face folder, or an orbax folder or `gs://` URI. That
            may be Transom's, Gemma's, MaxText's or Tunix's, and a tree, a step or a manager's root.
            A PEFT adapter gives its base model with the adapter on it, unmerged and in float32.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. The default is float32 on a CPU, and on a
            GPU the checkpoint's 16-bit type, or else bfloat16.
        quantization: `"fp8"` quantises the layers' matrices as they are read. An FP8 checkpoint needs no option.
        config: Replaces the checkpoint's `config.json`: a dict, or a hub id or folder, which also
            supplies the tokenizer and generation config that the checkpoint lacks.
        revision: A branch, tag or commit of a hub id.
        base_model: For a PEFT adapter, the model to put it on, in place of the one that its config names.
        load_format: `"dummy"` draws random weights, and reads only the config and tokenizer.
        registry: Adds model types of your own.
        rename: For another orbax tree, regular expressions and their replacements, applied in order to each
            tensor's dotted path. A replacement of None skips the tensors that match.
        mesh: The weights are sharded over its tensor-parallel axis, which is named `tensor`, `tp` or `model`. Without
            such a name it is the last axis, unless that is `data`, `dp`, `fsdp` or `batch`. Other axes hold replicas.
    """
    check_mesh(mesh)
    check_quantization(quantization)
    checkpoint = Checkpoint.open(
        source,
        config=config,
        revision=revision,
        base_model=base_model,
        load_format=load_format,
        registry=registry,
        rename=rename,
    )
    shapes = checkpoint.build(dtype, quantization, lora_dtype=FLOAT32)
    if mesh is None:
        return checkpoint.fill(shapes)
    with jax.set_mesh(None):
        model = checkpoint.fill(split_shapes(shapes, automatic(mesh), tensor_axes(mesh)))
        return jax.tree.map(lambda x, leaf: put(x, leaf.sharding), model, split_shapes(shapes, mesh, tensor_axes(mesh)))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint whose weights have not been read, so that mistakes are refused before that long wait.

    `open` reads the side files and the tensors' names, `build` makes a model of shapes, and `fill` reads the weights.
    """

    files: SideFiles
    weights: WeightSource
    registry: Registry | None
    quantization: str | None = None  # It applies even if the caller asks for none, as for dummy FP8 weights.
    adapter: PeftAdapter | None = None

    @classmethod
    def open(
        cls,
        source: hub.Source,
        *,
        config: ConfigSource | None = None,
        revision: str | None = None,
        base_model: hub.Source | None = None,
        load_format: str = "auto",
        registry: Registry | None = None,
        rename: Rename | None = None,
    ) -> "Checkpoint":
        """Opens a checkpoint, and downloads it if it is on the hub. The arguments are those of `load`."""
        check_load_format(load_format)
        check_rename(rename)
        dummy = load_format == "dummy"
        folder, files = _locate(source, revision, dummy=dummy)
        if not (folder / ADAPTER_CONFIG).is_file():
            if base_model is not None:
                raise ValueError(f"base_model applies to a PEFT adapter, and {source} has no {ADAPTER_CONFIG}")
            opened = cls._open_model(source, folder, files, config, registry, rename, dummy=dummy)
            is_as_stored = config is None and rename is None and not dummy
            origin = _origin(source, revision) if is_as_stored else None
            return dataclasses.replace(opened, files=dataclasses.replace(opened.files, origin=origin))

        adapter = PeftAdapter(source, folder, dummy=dummy)
        base = adapter.config.base if base_model is None else _origin(base_model, None)
        holds_a_model = hub.is_local(source) and (_has_safetensors(folder) or (folder / MANIFEST).is_file())
        if base_model is not None or not holds_a_model:
            tokenizer = SideFiles().with_tokenizer_of(files)  # Training may have changed it, or its chat template.
            source, folder, files = _locate_base(source, base, dummy=dummy)
            files = tokenizer.completed_by(files)
        opened = cls._open_model(source, folder, files, config, registry, rename, dummy=dummy)
        return dataclasses.replace(opened, files=dataclasses.replace(opened.files, lora_base=base), adapter=adapter)

    @classmethod
    def _open_model(
        cls,
        source: hub.Source,
        folder: Path,
        files: SideFiles,
        config: ConfigSource | None,
        registry: Registry | None,
        rename: Rename | None,
        *,
        dummy: bool,
    ) -> "Checkpoint":
        """Opens the model in a folder from `_locate`, without any adapter."""
        if isinstance(config, Mapping):
            files = files.with_config(config)
        elif config is not None:
            donor = read_side_files(config)
            files = files.completed_by(donor).updated({CONFIG: donor.get(CONFIG)})
        if files.get(CONFIG) is None:
            raise FileNotFoundError(f"{config or source} has no {CONFIG}: pass config= for weights that come without")
        settings = Config(files.json(CONFIG))
        is_fp8 = stays_in_fp8(settings)
        model = build_model(files, DTYPES["float32"], registry)  # Refuses an unsupported model before a long download.
        # A config that `save` wrote describes a model that Transom ran, whatever else transformers would read in it.
        if isinstance(model, Decoder) and (config is not None or not (folder / MANIFEST).is_file()):
            check_config(settings)
        if dummy:
            return cls(files, DummyWeights(settings), registry, "fp8" if is_fp8 else None)
        named = None if (folder / MANIFEST).is_file() else named_weights(settings)
        if not hub.is_local(source):
            # The first file may be an index, which names the others.
            hub.download_missing(source, folder, [named] if named else [], essential=True)
            hub.download_missing(source, folder, shard_names(folder, named), essential=True)
        weights = _open_weights(folder, named, rename, dequantize=is_weight_only(settings))
        if isinstance(weights, SafetensorsWeights) and isinstance(model, Decoder):
            check_windows(settings, model.max_len)
            files = _tied_as_stored(files, model, weights)
        if FAMILIES.get(settings.get("model_type")) is qwen3_5.build_qwen3_5:
            files = _with_stored_mtp_head(files, weights.names)
        return cls(files, weights, registry)

    def build(
        self, dtype: str | np.dtype | None, quantization: str | None = None, *, lora_dtype: np.dtype | None = None
    ) -> CausalLM:
        """Returns the model, with shapes in place of its arrays. Any adapters have `lora_dtype`, or else `dtype`."""
        dtype = parse_dtype(self._default_dtype() if dtype is None or dtype == "auto" else dtype)
        model = build_model(self.files, dtype, self.registry)
        model = quantized_shapes(model) if quantization or self.quantization else self._as_stored(model)
        if self.adapter is None:
            return model
        return self.adapter.attach(model, dtype if lora_dtype is None else lora_dtype)

    def fill(self, model: CausalLM) -> CausalLM:
        """Returns a copy of a model from `build`, with the weights in place of the shapes."""
        base = model if self.adapter is None else without_lora(model)
        arrays = dict(quantizing(self.weights.read(self._as_stored(base)), base))
        if self.adapter is not None:
            arrays.update(self.adapter.read(model))
        return filled(model, arrays)

    def _default_dtype(self) -> str:
        if default_device().platform == "cpu":
            return "float32"
        overflows = str(self.files.json(CONFIG).get("model_type")).startswith(_OVERFLOW_FLOAT16)
        return "float16" if self.weights.dtype == DTYPES["float16"] and not overflows else "bfloat16"

    def _as_stored(self, model: CausalLM) -> CausalLM:
        """Returns the model of shapes with exactly those projections in FP8 that are read so from the checkpoint."""
        return in_fp8(model, self.weights.fp8_projections(in_fp8(model, ())))


def check_load_format(load_format: str) -> None:
    """Raises unless `load_format` is one of `LOAD_FORMATS`."""
    if load_format not in LOAD_FORMATS:
        raise ValueError(f"load_format must be one of {', '.join(LOAD_FORMATS)}, got {load_format!r}")


def open_adapter(source: hub.Source) -> PeftAdapter:
    """Opens the PEFT adapter in a folder or hub repository, and leaves its base model alone."""
    folder = _open_folder(source, [ADAPTER_CONFIG], essential=[ADAPTER_CONFIG])
    if not (folder / ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{source} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    return PeftAdapter(source, folder)


def read_side_files(source: hub.Source) -> SideFiles:
    """Returns the config and tokenizer files of a folder, URI or hub id."""
    return SideFiles.read(_open_folder(source, SIDE_FILES))


def _locate(source: hub.Source, revision: str | None, *, dummy: bool) -> tuple[Path, SideFiles]:
    """Returns the folder of a checkpoint, which for a manager's root is its latest step, and its side files."""
    essential = () if dummy else (GENERATION_CONFIG, ADAPTER_CONFIG)
    folder = _open_folder(source, [*SIDE_FILES, INDEX_FILE, ADAPTER_CONFIG], revision, essential)
    files = SideFiles.read(folder)
    if dummy:
        return folder, files
    check_folder(folder)
    if hub.is_local(source) and not _has_safetensors(folder) and not (folder / ADAPTER_CONFIG).is_file():
        folder = latest_step(folder)
        files = SideFiles.read(folder).completed_by(files)
    return folder, files


def _locate_base(adapter: hub.Source, base: Origin | None, *, dummy: bool) -> tuple[hub.Source, Path, SideFiles]:
    """Returns the source, folder and side files of an adapter's base model."""
    advice = "name another with transom.load's base_model="
    if base is None:
        raise ValueError(f"{adapter} is a PEFT adapter without a base_model_name_or_path: {advice}")
    try:
        folder, files = _locate(base.name, None if hub.is_local(base.name) else base.revision, dummy=dummy)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"the base model of the adapter {adapter} is missing, so {advice}: {error}") from error
    if (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"{base.name}, the base model of {adapter}, has an adapter of its own: {advice}")
    return base.name, folder, files


def _origin(source: hub.Source, revision: str | None) -> Origin:
    """Returns a name for a source that still finds it from another working directory."""
    if hub.is_local(source) and not hub.is_uri(source):
        return Origin(str(Path(source).expanduser().absolute()))
    return Origin(str(source), revision)


def _open_folder(
    source: hub.Source, files: Sequence[str], revision: str | None = None, essential: Sequence[str] = ()
) -> Path:
    if hub.is_uri(source) and revision is None:
        return hub.open_uri(source)
    return hub.fetch(source, files, revision, essential=essential)


def _tied_as_stored(files: SideFiles, model: Decoder, weights: SafetensorsWeights) -> SideFiles:
    """Returns the files with `tie_word_embeddings` corrected, where transformers would overrule the text config."""
    config = files.json(CONFIG)
    multimodal = isinstance(config.get("text_config"), dict)
    if model.lm_head is None and weights.head_differs(model):
        logger.warning("tie_word_embeddings is true, but lm_head differs from the embedding: both are used")
        change = {"tie_word_embeddings": False}
    elif model.lm_head is not None and not weights.has_head and multimodal and config.get("tie_word_embeddings", True):
        change = {"tie_word_embeddings": True}  # In transformers, the outer config's flag decides.
    else:
        return files
    if multimodal:
        config["text_config"] |= change
    return files.with_config(config | change)


def _with_stored_mtp_head(files: SideFiles, tensors: Collection[str]) -> SideFiles:
    """Returns the files with the number of MTP layers that are stored, unless their config turns the head off.

    Most trainers drop the head's tensors and keep its field, and Qwen3-Next has the tensors without the field.
    """
    config = files.json(CONFIG)
    text = config.get("text_config") or config
    stored = {match[1] for name in tensors if (match := re.search(r"(?:^|\.)mtp\.layers\.(\d+)\.", name))}
    if text.get(qwen3_5.MTP_LAYERS) in (0, len(stored)) or not (stored or qwen3_5.MTP_LAYERS in text):
        return files
    text[qwen3_5.MTP_LAYERS] = len(stored)
    return files.with_config(config)


def _has_safetensors(folder: Path) -> bool:
    return (folder / SINGLE_FILE).is_file() or (folder / INDEX_FILE).is_file()


def _open_weights(
    folder: Path, named: str | None, rename: Rename | None, *, dequantize: bool
) -> SafetensorsWeights | OrbaxWeights:
    """Returns the source of a folder's weights: Transom's own format, else safetensors, else any orbax tree."""
    if (folder / MANIFEST).is_file():
        return OrbaxWeights(saved_tree(folder), rename)
    if named and not (folder / named).is_file() and (_has_safetensors(folder) or not find_tree(folder)):
        raise FileNotFoundError(f"{folder} has no {named}, which {WEIGHTS_FIELD} names in {CONFIG}")
    if _has_safetensors(folder) or (named and (folder / named).is_file()):
        if hub.is_uri(folder):
            raise ValueError(f"{folder} holds safetensors, and only orbax is read from a bucket: copy it to a disk")
        if rename is not None:
            raise ValueError(f"rename applies to orbax trees, and {folder} holds safetensors")
        return SafetensorsWeights(folder, named, dequantize=dequantize)
    if tree := find_tree(folder):
        return OrbaxWeights(tree, rename)
    message = f"{folder} has no {SINGLE_FILE}, {INDEX_FILE} or orbax tree"
    if any(folder.glob("*.bin")) or any(folder.glob("*.pt*")):
        message += ": PyTorch pickles can run code and no model is read from them, so convert them to safetensors"
    raise FileNotFoundError(message)
