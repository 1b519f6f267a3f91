"""Describes a model as a Hugging Face checkpoint, which transformers and vLLM load."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transom.models.checkpoint.layouts.huggingface import recipes_for
from transom.models.checkpoint.recipes.recipe import Recipe
from transom.models.checkpoint.recipes.writing import run_on_host, tensor_specs, to_host, write_leaves
from transom.models.checkpoint.unsupported import check_config, check_windows
from transom.models.checkpoint.writers.contents import Contents
from transom.models.checkpoint.writers.safetensors import check_dtypes, total_bytes, write_model
from transom.models.config import Config
from transom.models.families import gemma
from transom.models.layers.decoder import Decoder
from transom.models.layers.linear import Linear
from transom.models.layers.lora.adapters import adapters, without_lora
from transom.models.layers.lora.layer import LoRA
from transom.models.layers.moe import ExpertLinear
from transom.models.layers.quantization import held_in_fp8, projections
from transom.models.params import FLOAT32, as_shapes, modules_by_path, parameters, with_dtype
from transom.models.side_files import CONFIG

# transformers' class for each model type that is written. vLLM and others choose their model by it.
ARCHITECTURES = {
    "bloom": "BloomForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "ministral": "MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
    "olmo3": "Olmo3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
_HEAD = "lm_head"
_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FP8_SCHEME = {"type": "float", "num_bits": 8, "symmetric": True}


def huggingface_contents(model: Decoder, dtype: np.dtype | None) -> Contents:
    """Returns the files of a model with its adapters merged, and raises if they cannot be faithful to it.

    Without `dtype`, a model with adapters is written in float32, since 16 bits would round a small update away.
    """
    arrays = parameters(model)
    to_merge = {f"{path}.weight": lora for path, lora in adapters(model).items()}
    _check_fp8(model)
    shapes = with_dtype(as_shapes(without_lora(model)), FLOAT32 if dtype is None and to_merge else dtype)
    check_dtypes(parameters(shapes))
    recipes = _recipes(shapes)
    specs = tensor_specs(recipes)

    def read(name: str) -> np.ndarray:
        leaf = to_host(arrays[name])
        if name in to_merge:
            [leaf] = run_on_host(_merged, leaf, jax.tree.map(to_host, to_merge[name]))
        return leaf

    def write_weights(folder: Path) -> None:
        write_model(folder, specs, write_leaves(recipes, read))

    return Contents(model._side_files.with_config(_config(shapes)), total_bytes(specs), write_weights)


@jax.jit
def _merged(weight: jax.Array, lora: LoRA) -> jax.Array:
    return weight.astype(FLOAT32) + lora.weight_update()


def _check_fp8(model: Decoder) -> None:
    if adapted := held_in_fp8(model) & adapters(model).keys():
        raise ValueError(
            f"{min(adapted)} is in FP8, which would round its adapter away: save the adapters with "
            'format="peft", or merge them into a model that is loaded without quantization='
        )
    if model._tensor_names.inputs_first and held_in_fp8(model):
        raise ValueError("transformers has no FP8 form of GPT-2: save the unquantised model, or use the orbax format")
    layers = projections(model)
    if experts := [path for path in held_in_fp8(model) if isinstance(layers[path], ExpertLinear)]:
        raise ValueError(
            f"{min(experts)} is in FP8, and FP8 experts are not exported: "
            "save the unquantised model, or use the orbax format"
        )


def _recipes(model: Decoder) -> dict[str, Recipe]:
    names = model._tensor_names
    recipes = recipes_for(model, names.whole, (), names, fused=names.fused_experts)
    for path in held_in_fp8(model):  # compressed-tensors stores the scales as a column.
        scales = recipes[f"{path}.weight_scale"]
        columns = tuple(dataclasses.replace(piece, shape=(*piece.shape, 1)) for piece in scales.pieces)
        recipes[f"{path}.weight_scale"] = dataclasses.replace(scales, pieces=columns)
    return recipes


def _config(model: Decoder) -> dict[str, Any]:
    """Returns a config that describes exactly the tensors that are written."""
    config = model._side_files.json(CONFIG)
    if config["model_type"] not in ARCHITECTURES:
        config = _text_config(config, model)
    config.pop("auto_map", None)  # The code that it names is not saved.
    check_config(Config(config))
    check_windows(Config(config), model.max_len)
    config["architectures"] = [ARCHITECTURES[config["model_type"]]]
    config["tie_word_embeddings"] = model.lm_head is None
    config["dtype"] = model.dtype.name
    if "torch_dtype" in config:
        config["torch_dtype"] = model.dtype.name
    if held_in_fp8(model):
        config["quantization_config"] = _fp8_config(model)
    return dict(sorted(config.items()))


def _text_config(config: Mapping[str, Any], model: Decoder) -> dict[str, Any]:
    """Returns the config of a multimodal checkpoint's text model, which is all of it that Transom holds."""
    family = config["model_type"]
    text = config.get("text_config") or {}
    if family.startswith("gemma"):
        text = text | gemma.text_config(Config(config), len(model.layers)).fields
    tokens = {key: config[key] for key in _TOKEN_FIELDS if config.get(key) is not None}
    model_type = text.get("model_type", "mistral") if family == "mistral3" else f"{family}_text"
    return text | tokens | {"model_type": model_type}


def _fp8_config(model: Decoder) -> dict[str, Any]:
    """Describes Transom's W8A8 as compressed-tensors does, where it is the preset `FP8_DYNAMIC`."""
    unquantized = {
        part.removesuffix(".weight")
        for path, module in modules_by_path(model).items()
        if isinstance(module, Linear) and module.weight_scale is None
        for part in model._tensor_names.parts(model._tensor_names.whole(f"{path}.weight"))
    }
    group = {
        "targets": ["Linear"],
        "weights": _FP8_SCHEME | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8_SCHEME | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted({_HEAD, *unquantized}),
    }
