"""Describes a model's LoRA adapters as a PEFT folder."""

import json
from pathlib import Path

from transom.models.checkpoint.layouts.peft import ADAPTER_FILE, peft_recipes
from transom.models.checkpoint.layouts.peft_config import ADAPTER_CONFIG, config_fields
from transom.models.checkpoint.recipes.writing import tensor_specs, to_host, write_leaves
from transom.models.checkpoint.writers.contents import Contents
from transom.models.checkpoint.writers.safetensors import check_dtypes, total_bytes, write_files
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adaptable, adapter_leaves, adapter_specs, module_prefix
from transom.models.params import as_shapes
from transom.models.side_files import SideFiles


def peft_contents(model: Decoder) -> Contents:
    """Returns the files of a model's adapters, with its tokenizer.

    There is no `config.json`, since transformers would then look for the base weights in the same folder.
    """
    arrays = adapter_leaves(model)
    if not arrays:
        raise ValueError("the peft format holds LoRA adapters, and the model has none: see transom.add_lora")
    check_dtypes(arrays)
    prefix = module_prefix(model)
    names = adaptable(model)
    modules = {
        prefix + name: spec
        for path, specs in adapter_specs(model).items()
        for name, spec in zip(names[path], specs, strict=True)
        if spec
    }
    config = json.dumps(config_fields(modules, model._side_files.lora_base), indent=2) + "\n"
    files = SideFiles().with_tokenizer_of(model._side_files).updated({ADAPTER_CONFIG: config.encode()})
    recipes = peft_recipes(as_shapes(model), prefix)
    tensors = tensor_specs(recipes)

    def write_weights(folder: Path) -> None:
        write_files(folder, {ADAPTER_FILE: tensors}, write_leaves(recipes, lambda name: to_host(arrays[name])))

    return Contents(files, total_bytes(tensors), write_weights)
