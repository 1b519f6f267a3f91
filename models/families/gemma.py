"""Gemma 2 and 3: sliding-window and full attention layers, with a norm on either side of each block."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import nnx

from transom.models.config import Config
from transom.models.context import ForwardContext
from transom.models.families import llama
from transom.models.layers.attention import Attention
from transom.models.layers.decoder import FULL, SLIDING, Block, Decoder, layer_kinds
from transom.models.layers.mlp import GatedMLP
from transom.models.layers.norm import RMSNorm
from transom.models.layers.rope import flat_settings, merged_settings
from transom.models.tensor_names import TensorNames
from transom.pallas_kernels.invariant.arithmetic import pinned

DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
# transformers has left these out of a `text_config` where they equal its defaults.
_NESTED_SIZES = {"hidden_size": 2304, "intermediate_size": 9216}
OTHER_MODALITIES = r"(^|\.)(vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."


class GemmaLayer(nnx.Module):
    """A transformer layer with a norm before and after both its attention and its MLP."""

    def __init__(self, attention: Block, mlp: GatedMLP, norm: Callable[[], RMSNorm]) -> None:
        self.input_layernorm = norm()
        self.self_attn = attention
        self.post_attention_layernorm = norm()
        self.pre_feedforward_layernorm = norm()
        self.mlp = mlp
        self.post_feedforward_layernorm = norm()

    def feed_forward(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        return self.mlp(x, ctx, norm=self.pre_feedforward_layernorm)

    def __call__(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        x = pinned(x + self.post_attention_layernorm(self.self_attn(x, ctx, norm=self.input_layernorm)))
        return pinned(x + self.post_feedforward_layernorm(self.feed_forward(x, ctx)))


def text_config(config: Config, default_depth: int) -> Config:
    """Returns the text model's section of a multimodal config, and any other config as it is."""
    if config.get("text_config") is None:
        return config
    text = config.section("text_config").with_defaults(**_NESTED_SIZES, num_hidden_layers=default_depth)
    return text.with_defaults(tie_word_embeddings=config.get("tie_word_embeddings"))


def rope_of_kind(config: Config, kind: str) -> Config:
    """Returns the RoPE settings of sliding or of full layers, from a config that nests them by kind."""
    nested = config.section("rope_parameters")
    if set(nested.fields) - {FULL, SLIDING}:
        raise config.error("rope_parameters", f"must be keyed by {FULL} and {SLIDING}")
    outer = ("partial_rotary_factor", "max_position_embeddings")
    return nested.section(kind).with_defaults(**{key: config.get(key) for key in outer})


def _build(
    config: Config,
    dtype: np.dtype,
    kinds: Sequence[str],
    rope_settings: Callable[[str], Config],
    *,
    soft_cap: float | None = None,
    qk_norm: bool = False,
) -> Decoder:
    """Builds a Gemma with a layer for each of `kinds`. `rope_settings` returns the RoPE settings of a kind."""
    if config.flag("use_bidirectional_attention"):
        raise config.error("use_bidirectional_attention", "marks an encoder, which cannot generate")
    width = config.size("hidden_size")
    norm = functools.partial(RMSNorm, dtype=dtype, eps=config.number("rms_norm_eps"), offset=1.0)

    def layer(kind: str) -> GemmaLayer:
        scale = config.number("query_pre_attn_scalar") ** -0.5
        spec = llama.attention_spec(config, kind, scale=scale, rope_settings=rope_settings(kind), soft_cap=soft_cap)
        attention = Attention(spec, width, dtype, bias=config.flag("attention_bias"), qk_norm=norm if qk_norm else None)
        return GemmaLayer(attention, GatedMLP(config, dtype, activation_key="hidden_activation"), lambda: norm(width))

    layers = [layer(kind) for kind in kinds]
    cap = config.number_or_none("final_logit_softcapping")
    model = Decoder(config, dtype, layers=layers, norm=norm(width), embedding_scale=width**0.5, logit_cap=cap)
    model._tensor_names = TensorNames(unused=(OTHER_MODALITIES,))
    return model


def build_gemma2(config: Config, dtype: np.dtype) -> Decoder:
    """Builds Gemma 2, which alternates sliding and full layers, and soft-caps its attention scores and its logits."""
    config = config.with_defaults(**DEFAULTS | {"max_position_embeddings": 8192}, rope_theta=1e4, vocab_size=256_000)
    config = config.unless_null(attn_logit_softcapping=50, final_logit_softcapping=30)
    kinds = layer_kinds(config, lambda index: index % 2 == 0)
    cap = config.number_or_none("attn_logit_softcapping")
    return _build(config, dtype, kinds, lambda _: flat_settings(config), soft_cap=cap)


def build_gemma3(config: Config, dtype: np.dtype) -> Decoder:
    """Builds Gemma 3's text model. It does not apply `attn_logit_softcapping`, although its config may have that."""
    config = text_config(config, default_depth=26)
    config = config.with_defaults(**DEFAULTS, rope_local_base_freq=1e4, rope_theta=1e6, vocab_size=262_208)

    def rope_settings(kind: str) -> Config:
        """Reads settings that are nested by kind, or else flat ones, whose `rope_scaling` is for full layers only."""
        settings = rope_of_kind(config, kind)
        if kind == SLIDING:
            return settings.with_defaults(rope_theta=config.get("rope_local_base_freq"))
        settings = merged_settings(settings, config.section("rope_scaling"))
        return settings.with_defaults(rope_theta=config.get("rope_theta"))

    kinds = layer_kinds(config, lambda index: (index + 1) % config.size("sliding_window_pattern", 6) != 0)
    return _build(config, dtype, kinds, rope_settings, qk_norm=True)
