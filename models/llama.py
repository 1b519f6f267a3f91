"""Llama 1 to 3, and the models that share its architecture, such as SmolLM2."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from transom.models.causal_lm import CausalLM
from transom.models.config import Config
from transom.models.layers import Attend, Attention, AttentionSpec, GatedMLP, RMSNorm
from transom.models.rope import read_rope

DEFAULTS = {"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}


def attention_spec(config: Config, index: int) -> AttentionSpec:
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters").with_defaults(
        rope_theta=config.get("rope_theta"),
        partial_rotary_factor=config.get("partial_rotary_factor"),
        original_max_position_embeddings=config.get("max_position_embeddings"),
    )
    kv_heads = config.size("num_key_value_heads", heads)
    return AttentionSpec(
        layer=index, heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=read_rope(settings, head_dim)
    )


class LlamaLayer(nnx.Module):
    def __init__(self, config: Config, dtype: np.dtype, index: int, norm: Callable[[], RMSNorm]) -> None:
        spec, width = attention_spec(config, index), config.size("hidden_size")
        self.input_layernorm = norm()
        self.self_attn = Attention(spec, width, dtype, bias=config.flag("attention_bias"))
        self.post_attention_layernorm = norm()
        self.mlp = GatedMLP(config, dtype, activation_key="hidden_act", bias=config.flag("mlp_bias"))

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x), attend)
        return x + self.mlp(self.post_attention_layernorm(x))


def build_llama(config: Config, dtype: np.dtype) -> CausalLM:
    config = config.with_defaults(**DEFAULTS)
    norm = functools.partial(RMSNorm, config.size("hidden_size"), dtype, eps=config.number("rms_norm_eps"))
    layers = [LlamaLayer(config, dtype, index, norm) for index in range(config.size("num_hidden_layers"))]
    return CausalLM(config, dtype, layers=layers, norm=norm())
