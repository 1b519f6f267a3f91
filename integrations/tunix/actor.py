"""Describes a live Tunix model as a Transom model: its Hugging Face config, and the adapters that Qwix gave it."""

import importlib.metadata
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax import nnx

from transom.models.checkpoint.layouts.qwix import tunix_weight_names
from transom.models.families.registry import build_model
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import with_lora
from transom.models.layers.lora.layer import LoRASpec
from transom.models.params import parameters
from transom.models.side_files import SideFiles

Fields = dict[str, Any]
# In these releases, a family's RoPE has the default base of its `apply_rope`, whatever its config says.
_FIXED_ROPE_BASE = {"0.1.7": ("llama", "qwen3", "qwen3_moe"), "0.1.8": ("llama",)}
_DEFAULT_ROPE_BASE = 1_000_000


def actor_shapes(actor: Any, dtype: np.dtype, max_len: int) -> Decoder:
    """Returns a model of shapes that computes what `actor` does, once it has the actor's weights."""
    config: Fields = _config_of(actor) | {"max_position_embeddings": max_len}
    model = build_model(SideFiles().with_config(config), dtype)
    assert isinstance(model, Decoder)
    shapes = {name: x.shape for name, x in parameters(nnx.state(actor, nnx.Param)).items()}
    weights = tunix_weight_names(config["model_type"].removesuffix("_text"), model, shapes)
    return with_lora(model, lambda name: _adapter_of(actor, weights[name], shapes), dtype)


def _adapter_of(actor: Any, weight: str, shapes: Mapping[str, tuple[int, ...]]) -> LoRASpec | None:
    """Returns the settings of the adapter on a weight. Only Qwix's rules know its alpha."""
    if f"{weight}_lora_a" not in shapes:
        return None
    provider = getattr(actor, "_qwix_provider", None)
    if provider is None:
        raise ValueError("the actor has LoRA adapters whose alpha is unknown: add them with Qwix 0.1.10 or newer")
    module = weight.rpartition(".")[0].replace(".", "/")
    rules = [rule for rule in provider._rules if re.fullmatch(rule.module_path, module)]
    rule = rules[0]
    if rule.op_names and any((other.rank, other.alpha) != (rule.rank, rule.alpha) for other in rules):
        raise ValueError(
            f"{module} matches LoRA rules that differ in rank or alpha, and only op_names tells them apart"
        )
    return LoRASpec(rule.rank, float(rule.alpha))


def _config_of(actor: Any) -> Fields:
    model_class = getattr(actor, "_unquantized_type", type(actor))  # Qwix makes a subclass.
    describe = _FAMILIES.get(model_class.__module__)
    if describe is None:
        raise ValueError(
            f"the actor is a {model_class.__module__}.{model_class.__name__}: "
            "TransomRollout needs Tunix's own Llama, Qwen2, Qwen3, Qwen3.5, Gemma 2, Gemma 3 or Gemma 4"
        )
    version = importlib.metadata.version("google-tunix")
    if version not in _FIXED_ROPE_BASE:
        raise ValueError(
            f"TransomRollout knows the models of Tunix {' and '.join(_FIXED_ROPE_BASE)}, not of {version}: "
            "a release may compute something else from the same config"
        )
    config = actor.config
    fields = {
        "num_hidden_layers": len(actor.layers),
        "hidden_size": config.embed_dim,
        "intermediate_size": config.hidden_dim,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
    } | describe(actor)
    if fields["model_type"] in _FIXED_ROPE_BASE[version]:
        fields["rope_theta"] = _DEFAULT_ROPE_BASE
    return fields


def _like_llama(config: Any, model_type: str, *, tied: bool) -> Fields:
    return {
        "model_type": model_type,
        "vocab_size": config.vocab_size,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": tied,
    }


def _llama(actor: Any) -> Fields:
    return _like_llama(actor.config, "llama", tied=actor.config.weight_tying)


def _qwen2(actor: Any) -> Fields:
    return _like_llama(actor.config, "qwen2", tied=actor.config.use_tied_embedding)


def _qwen3(actor: Any) -> Fields:
    config = actor.config
    if config.num_experts is None:
        return _like_llama(config, "qwen3", tied=config.use_tied_embedding)
    return _like_llama(config, "qwen3_moe", tied=config.use_tied_embedding) | {
        "num_experts": config.num_experts,
        "num_experts_per_tok": config.num_experts_per_tok,
        "moe_intermediate_size": config.hidden_dim,
        "norm_topk_prob": True,
    }


def _qwen3_5(actor: Any) -> Fields:
    config = actor.config
    if not (config.use_norm_offset and config.attn_output_gate):
        raise ValueError("the actor's config turns off use_norm_offset or attn_output_gate, which Qwen3.5 always has")
    fields = {name: getattr(config, name) for name in dir(config) if name.startswith(("linear_", "partial_rotary_"))}
    fields["layer_types"] = [kind.name.lower() for kind in config.layer_types]
    return _like_llama(config, "qwen3_5_text", tied=config.use_tied_embedding) | fields


def _like_gemma(actor: Any, model_type: str) -> Fields:
    is_sliding = [layer.attn.attn_type.name == "LOCAL_SLIDING" for layer in actor.layers]
    return {
        "model_type": model_type,
        "vocab_size": actor.config.num_embed,
        "rms_norm_eps": 1e-6,
        "sliding_window": actor.config.sliding_window_size,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
    }


def _gemma2(actor: Any) -> Fields:
    config = actor.config
    if not (config.use_post_attn_norm and config.use_post_ffw_norm):
        raise ValueError("the actor is a first-generation Gemma, which Transom does not have")
    return _like_gemma(actor, "gemma2") | {
        "query_pre_attn_scalar": config.head_dim,
        "rope_theta": 10_000,
        "attn_logit_softcapping": config.attn_logits_soft_cap,
        "final_logit_softcapping": config.final_logit_softcap,
    }


def _two_ropes(config: Any, rope_type: str, sliding: Fields, full: Fields) -> Fields:
    sliding = sliding | {"rope_theta": config.local_base_frequency, "factor": config.local_scale_factor}
    full = full | {"rope_theta": config.global_base_frequency, "factor": config.global_scale_factor}
    kind = {"rope_type": rope_type}
    return {"rope_parameters": {"sliding_attention": kind | sliding, "full_attention": kind | full}}


def _gemma3(actor: Any) -> Fields:
    scalar = round(actor.layers[0].attn.query_pre_attn_scalar ** -2)
    return (
        _like_gemma(actor, "gemma3_text")
        | _two_ropes(actor.config, "linear", {}, {})
        | {"query_pre_attn_scalar": scalar}
    )


def _gemma4(actor: Any) -> Fields:
    config = actor.config
    if config.enable_moe:
        raise ValueError("Tunix's Gemma 4 feeds its experts' router from another norm than Transom and transformers do")
    num_shared = sum(index != origin for index, origin in enumerate(actor.kv_cache_sharing_patterns))
    rotated = (
        {"partial_rotary_factor": each} for each in (config.local_rope_proportion, config.global_rope_proportion)
    )
    return (
        _like_gemma(actor, "gemma4_text")
        | _two_ropes(config, "proportional", *rotated)
        | {
            "final_logit_softcapping": config.final_logit_softcap,
            "global_head_dim": config.global_key_size,
            "num_global_key_value_heads": config.num_global_kv_heads,
            "attention_k_eq_v": config.k_eq_v_global,
            "num_kv_shared_layers": num_shared,
            "use_double_wide_mlp": config.override_kv_shared_ffw_hidden is not None,
            "hidden_size_per_layer_input": config.per_layer_input_dim,
            "vocab_size_per_layer_input": config.num_embed,
        }
    )


_FAMILIES: dict[str, Callable[[Any], Fields]] = {
    "tunix.models.llama3.model": _llama,
    "tunix.models.qwen2.model": _qwen2,
    "tunix.models.qwen3.model": _qwen3,
    "tunix.models.qwen3p5.model": _qwen3_5,
    "tunix.models.gemma.model": _gemma2,
    "tunix.models.gemma3.model": _gemma3,
    "tunix.models.gemma4.model": _gemma4,
}
