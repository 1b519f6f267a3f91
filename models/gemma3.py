"""Gemma 3's text model: sliding and full layers, each kind with its own RoPE."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from transom.models.causal_lm import CausalLM
from transom.models.config import Config
from transom.models.layers import Attend, Attention, AttentionSpec, GatedMLP, RMSNorm
from transom.models.rope import read_rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "rope_local_base_freq": 1e4,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
    "vocab_size": 262_208,
}


class Gemma3Layer(nnx.Module):
    def __init__(self, config: Config, dtype: np.dtype, index: int, kind: str, norm: Callable[[int], RMSNorm]) -> None:
        width = config.size("hidden_size")
        # attn_logit_softcapping may be in the config, but Gemma 3 does not apply it.
        spec = AttentionSpec(
            layer=index,
            heads=config.size("num_attention_heads"),
            kv_heads=config.size("num_key_value_heads"),
            head_dim=config.size("head_dim"),
            rope=read_rope(_rope_settings(config, kind), config.size("head_dim")),
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            window=config.size("sliding_window") if kind == _SLIDING else None,
        )
        self.input_layernorm = norm(width)
        self.self_attn = Attention(spec, width, dtype, bias=config.flag("attention_bias"), qk_norm=norm)
        self.post_attention_layernorm = norm(width)
        self.pre_feedforward_layernorm = norm(width)
        self.mlp = GatedMLP(config, dtype, activation_key="hidden_activation")
        self.post_feedforward_layernorm = norm(width)

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), attend))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


def _rope_settings(config: Config, kind: str) -> Config:
    """Newer configs nest the settings by layer kind. In older ones, `rope_scaling` is for full layers only."""
    nested = config.section("rope_parameters")
    if set(nested.fields) - {_FULL, _SLIDING}:
        raise config.error("rope_parameters", f"must be keyed by {_FULL} and {_SLIDING}")
    if kind == _SLIDING:
        return nested.section(kind).with_defaults(rope_theta=config.get("rope_local_base_freq"))
    settings = config.section("rope_scaling") if config.get("rope_scaling") else nested.section(kind)
    return settings.with_defaults(rope_theta=nested.section(kind).get("rope_theta", config.get("rope_theta")))


def build_gemma3(config: Config, dtype: np.dtype) -> CausalLM:
    config = config.with_defaults(**_DEFAULTS)
    if config.flag("use_bidirectional_attention"):
        raise config.error("use_bidirectional_attention", "marks an encoder, which cannot generate")
    width, depth = config.size("hidden_size"), config.size("num_hidden_layers")
    kinds = config.get("layer_types") or [
        _SLIDING if (index + 1) % config.size("sliding_window_pattern") else _FULL for index in range(depth)
    ]
    if not isinstance(kinds, list) or len(kinds) != depth or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise config.error("layer_types", f"must list {_FULL} or {_SLIDING} for each of {depth} layers")
    norm = functools.partial(RMSNorm, dtype=dtype, eps=config.number("rms_norm_eps"), offset=1.0)
    layers = [Gemma3Layer(config, dtype, index, kind, norm) for index, kind in enumerate(kinds)]
    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None
    return CausalLM(config, dtype, layers=layers, norm=norm(width), embedding_scale=width**0.5, logit_cap=cap)
