"""The configs of the published models whose shapes the benchmarks fill with random weights."""

from typing import Any

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
}


def _config(model_type: str, *sizes: int, tied: bool, positions: int = 131072, **fields: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "architectures": [_ARCHITECTURES[model_type]],
        **dict(zip(_SIZES, sizes, strict=True)),
        "max_position_embeddings": positions,
        "tie_word_embeddings": tied,
        **fields,
    }


_GEMMA = {"tied": True, "sliding_window": 1024}
_QWEN_MOE = {"tied": False, "positions": 40960, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN_MOE |= {"moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_5 = {"tied": False, "positions": 262144, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_QWEN3_5 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}}
_QWEN3_5 |= {"mamba_ssm_dtype": "float32"}  # As published. vLLM reads it, and our states are always float32.
_QWEN3_5_MOE = _QWEN3_5 | {"num_experts": 256, "num_experts_per_tok": 8}
_QWEN3_5_MOE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_GPT_OSS = {"tied": False, "num_local_experts": 32, "num_experts_per_tok": 4}
_NEMOTRON_H = {"tied": False, "positions": 8192}
_NEMOTRON_H |= {"hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-"}

SHAPES = {
    "smollm2-135m": _config("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True, positions=8192),
    "llama-3.2-1b": _config("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "llama-3.1-8b": _config("llama", 32, 4096, 14336, 32, 8, 128, 128256, tied=False),
    "qwen3-1.7b": _config("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, tied=True, positions=40960),
    "qwen3-30b-a3b": _config("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, **_QWEN_MOE),
    "qwen3.5-9b": _config("qwen3_5_text", 32, 4096, 12288, 16, 4, 256, 248320, **_QWEN3_5),
    "qwen3.5-35b-a3b": _config("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 256, 248320, **_QWEN3_5_MOE),
    "gemma-3-4b": _config("gemma3_text", 34, 2560, 10240, 8, 4, 256, 262208, query_pre_attn_scalar=256, **_GEMMA),
    "gemma-3-27b": _config("gemma3_text", 62, 5376, 21504, 32, 16, 128, 262208, query_pre_attn_scalar=168, **_GEMMA),
    "gpt-oss-20b": _config("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088, **_GPT_OSS),
    "nemotron-h-8b": _config("nemotron_h", 52, 4096, 21504, 32, 8, 128, 131072, **_NEMOTRON_H),
}
LLAMA_SHAPES = [name for name, config in SHAPES.items() if config["model_type"] == "llama"]


def config_of(shape: str) -> dict[str, Any]:
    return dict(SHAPES[shape])


def as_published(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config as its checkpoints have it. Qwen3.5's are multimodal, and vLLM loads no other form of them."""
    if not config["model_type"].startswith("qwen3_5"):
        return config
    [architecture] = config["architectures"]
    return {
        "model_type": config["model_type"].removesuffix("_text"),
        "architectures": [architecture.replace("CausalLM", "ConditionalGeneration")],
        "text_config": {name: value for name, value in config.items() if name != "architectures"},
        "dtype": config["dtype"],
    }
