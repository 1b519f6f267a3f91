"""Gemma 4's text model: two head sizes, layers that share keys and values, per-layer embeddings, and MoE."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx
from jax import lax

from transom.models.attend import Attend, AttentionSpec
from transom.models.config import Config
from transom.models.context import ForwardContext, scoped
from transom.models.families import gemma, llama
from transom.models.layers.decoder import FULL, SLIDING, Decoder, layer_kinds
from transom.models.layers.linear import Embedding, Linear, project
from transom.models.layers.mlp import GatedMLP, read_activation
from transom.models.layers.moe import GatedExperts, Router, expert_counts
from transom.models.layers.norm import RMSNorm
from transom.models.params import parameter
from transom.models.tensor_names import TensorNames
from transom.pallas_kernels.invariant.arithmetic import activated, pinned, softmax
from transom.pallas_kernels.norm.api import normalize

_DEFAULTS = gemma.DEFAULTS | {"sliding_window": 512, "vocab_size": 262_144, "hidden_size_per_layer_input": 256}
_DEFAULTS["rope_parameters"] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_UNIFIED_DEFAULTS = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144}
_Norm = Callable[..., RMSNorm]


class Gemma4Attention(nnx.Module):
    """Attention with norms on its queries, keys and values.

    Its fused projection is `qkv_proj`, or `qk_proj` if the values come from the keys' projection, or `q_proj` if the
    layer reads an earlier layer's keys and values.
    """

    def __init__(self, spec: AttentionSpec, config: Config, dtype: np.dtype, norm: _Norm) -> None:
        width = config.size("hidden_size")
        bias = config.flag("attention_bias")
        values_from_keys = config.flag("attention_k_eq_v") and spec.window is None
        self.spec = spec
        if spec.shares is not None:
            self.parts = "q"
        else:
            self.parts = "qk" if values_from_keys else "qkv"
        shape = spec.kv_heads, spec.heads // spec.kv_heads + len(self.parts) - 1, spec.head_dim
        setattr(self, f"{self.parts}_proj", Linear(width, shape, dtype, bias=bias))
        self.o_proj = Linear(spec.heads * spec.head_dim, (width,), dtype, bias=bias)
        self.q_norm = norm(spec.head_dim)
        self.k_norm = norm(spec.head_dim) if spec.shares is None else None

    @scoped("self_attn")
    def __call__(self, x: jax.Array, ctx: ForwardContext, *, norm: RMSNorm) -> jax.Array:
        projected = project(getattr(self, f"{self.parts}_proj"), x, ctx, norm=norm)
        qkv = ctx.in_whole_heads(projected, self.spec.kv_heads)
        group = self.spec.heads // self.spec.kv_heads
        q = self.q_norm(qkv[:, :, :group].reshape(len(x), self.spec.heads, -1))
        kv = []
        if self.k_norm is not None:
            kv = [self.k_norm(qkv[:, :, group]), pinned(normalize(qkv[:, :, -1], self.k_norm.eps).astype(x.dtype))]
        return project(self.o_proj, ctx.attend(q, *kv, **self.spec.options).reshape(len(x), -1), ctx, row_parallel=True)


class Gemma4Router(nnx.Module):
    """An MoE router that normalises and scales its input, and has a learned scale for each expert's weight."""

    def __init__(self, config: Config, dtype: np.dtype) -> None:
        count, self.top_k = expert_counts(config, "num_experts", "top_k_experts")
        width = config.size("hidden_size")
        self.eps = config.number("rms_norm_eps")
        self.proj = Router(width, (count,), dtype)
        self.scale = parameter((width,), dtype)
        self.per_expert_scale = parameter((count,), dtype)

    @scoped("routing")
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each token's experts and their weights, both `[tokens, top_k]`."""
        scaled = pinned(normalize(x, self.eps) * self.scale[None]) * x.shape[1] ** -0.5
        logits, chosen = lax.top_k(self.proj(pinned(scaled.astype(x.dtype))), self.top_k)
        return chosen, pinned(softmax(logits) * self.per_expert_scale[chosen])


class Gemma4Layer(gemma.GemmaLayer):
    """A Gemma layer that may also have experts beside its dense MLP, and an input from the per-layer embedding."""

    def __init__(self, spec: AttentionSpec, config: Config, dtype: np.dtype, norm: _Norm) -> None:
        width = config.size("hidden_size")
        is_wide = config.flag("use_double_wide_mlp") and spec.shares is not None
        mlp = GatedMLP(config, dtype, activation_key="hidden_activation", width_factor=2 if is_wide else 1)
        super().__init__(Gemma4Attention(spec, config, dtype, norm), mlp, lambda: norm(width))
        self.layer_scalar = parameter((1,), dtype)
        if size := config.count("hidden_size_per_layer_input"):
            self.per_layer_input_gate = Linear(width, (size,), dtype)
            self.per_layer_projection = Linear(size, (width,), dtype)
            self.post_per_layer_input_norm = norm(width)
        self.router = Gemma4Router(config, dtype) if config.flag("enable_moe_block") else None
        if self.router is not None:
            sizes = config.size("num_experts"), width, config.size("moe_intermediate_size")
            self.experts = GatedExperts(*sizes, dtype, read_activation(config, "hidden_activation"))
            self.pre_feedforward_layernorm_2 = norm(width)
            self.post_feedforward_layernorm_1 = norm(width)
            self.post_feedforward_layernorm_2 = norm(width)

    def feed_forward(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        dense = super().feed_forward(x, ctx)
        if self.router is None:
            return dense
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x), ctx)
        return pinned(self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse))

    def __call__(self, x: jax.Array, ctx: ForwardContext, per_layer_input: jax.Array | None = None) -> jax.Array:
        x = super().__call__(x, ctx)
        if per_layer_input is not None:
            gated = pinned(activated(self.mlp.activation, self.per_layer_input_gate(x)) * per_layer_input)
            x = pinned(x + self.post_per_layer_input_norm(self.per_layer_projection(gated)))
        return pinned(x * self.layer_scalar[None])


class Gemma4(Decoder):
    """Gemma 4's text model. If the config has `hidden_size_per_layer_input`, each layer gets an embedding too."""

    def __init__(self, config: Config, dtype: np.dtype) -> None:
        unified = _UNIFIED_DEFAULTS if str(config.get("model_type")).startswith("gemma4_unified") else {}
        config = gemma.text_config(config, default_depth=30).with_defaults(**_DEFAULTS | unified)
        config = config.overridden(rope_parameters=config.get("rope_scaling"))  # To transformers they are one field.
        if config.get("use_bidirectional_attention") == "all":
            raise config.error("use_bidirectional_attention", "marks an encoder, which cannot generate")
        width = config.size("hidden_size")
        cap = config.number_or_none("final_logit_softcapping")
        norm = functools.partial(RMSNorm, dtype=dtype, eps=config.number("rms_norm_eps"))
        specs = _attention_specs(config)
        layers = [Gemma4Layer(spec, config, dtype, norm) for spec in specs]
        super().__init__(config, dtype, layers=layers, norm=norm(width), embedding_scale=width**0.5, logit_cap=cap)
        self.per_layer_size = size = config.count("hidden_size_per_layer_input")
        if size:
            rows = config.size("vocab_size_per_layer_input", 262_144)
            self.embed_tokens_per_layer = Embedding(rows, len(layers) * size, dtype, scale=size**0.5)
            self.per_layer_model_projection = Linear(width, (len(layers), size), dtype)
            self.per_layer_projection_norm = norm(size)
        # A checkpoint may hold key and value weights for the layers that share another's, which nothing reads.
        sharing = [index for index, spec in enumerate(specs) if spec.shares is not None]
        leftovers = (rf"(^|\.)layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in sharing)
        self._tensor_names = TensorNames(unused=(gemma.OTHER_MODALITIES, *leftovers), fused_experts=True)

    def hidden_states(self, tokens: jax.Array, attend: Attend) -> list[jax.Array]:
        ctx = ForwardContext.of(attend)
        states = [self.embed(tokens)]
        inputs = None  # [tokens, layers, per_layer_size]
        if self.per_layer_size:
            projected = pinned(self.per_layer_model_projection(states[0]) * self.width**-0.5)
            projected = self.per_layer_projection_norm(projected)
            inputs = pinned(projected + self.embed_tokens_per_layer(tokens).reshape(projected.shape))
            inputs = pinned(inputs * 0.5**0.5)
        for index, layer in enumerate(self.layers):
            with jax.named_scope(f"layer_{index}"):
                states.append(ctx.run_layer(layer, states[-1], ctx, None if inputs is None else inputs[:, index]))
        return states


def _attention_specs(config: Config) -> list[AttentionSpec]:
    """Returns each layer's spec. The last `num_kv_shared_layers` read the KV of the last other layer of their kind."""
    kinds = layer_kinds(config, lambda index: (index + 1) % 6 != 0)
    kinds = [*kinds[:-1], FULL]  # transformers makes the last layer full, whatever the config says.
    storing = kinds[: max(len(kinds) - config.count("num_kv_shared_layers"), 0)]
    last_storing = {kind: index for index, kind in enumerate(storing)}
    if set(kinds) != set(last_storing):
        raise config.error("num_kv_shared_layers", "leaves a kind of layer without keys and values")
    specs = []
    for index, kind in enumerate(kinds):
        own = _layer_config(config, index, kind).with_defaults(**config.fields)
        sized = config.overridden(num_key_value_heads=own.size("num_key_value_heads"), head_dim=own.size("head_dim"))
        settings = gemma.rope_of_kind(config, kind)
        shares = None if index < len(storing) else last_storing[kind]
        specs.append(llama.attention_spec(sized, kind, scale=1.0, rope_settings=settings, shares=shares))
    return specs


def _layer_config(config: Config, index: int, kind: str) -> Config:
    """Returns the sizes that are special to a layer: from `per_layer_config`, or else the fields for full layers."""
    if config.get("per_layer_config") is not None:
        layers = config.section("per_layer_config")
        keys = (key for key in map(str, layers.fields) if key.lstrip("0") == str(index).lstrip("0"))  # Such as "05".
        own = layers.section(next(keys, ""))
        if others := set(own.fields) - {"head_dim", "num_key_value_heads"}:
            raise own.error(min(others), "cannot differ between layers")
        return own
    kv_heads = config.get("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
    fields = {"head_dim": config.size("global_head_dim", 512), "num_key_value_heads": kv_heads}
    return Config(fields if kind == FULL else {}, config.name)
