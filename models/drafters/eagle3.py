"""The EAGLE-3 head: Llama layers, usually one, that read the target model's hidden states and the next token."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.context import ForwardContext
from transom.models.drafters.eagle3_config import Eagle3Config
from transom.models.layers.attention import Attention
from transom.models.layers.decoder import Decoder, PreNormLayer
from transom.models.layers.linear import Embedding, Linear, head_logits
from transom.models.layers.mlp import GatedMLP
from transom.models.layers.norm import RMSNorm


class _FirstLayer(nnx.Module):
    """A decoder layer whose attention reads a token's embedding concatenated with a hidden state."""

    def __init__(
        self, attention: Attention, mlp: GatedMLP, norm: Callable[[], RMSNorm], *, norm_before_residual: bool
    ) -> None:
        self.input_layernorm = norm()
        self.hidden_norm = norm()
        self.self_attn = attention
        self.post_attention_layernorm = norm()
        self.mlp = mlp
        self.norm_before_residual = norm_before_residual

    def __call__(self, embedded: jax.Array, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        normed = self.hidden_norm(x)
        both = jnp.concatenate([self.input_layernorm(embedded), normed], axis=1)
        x = self.self_attn(both, ctx, residual=normed if self.norm_before_residual else x)
        return self.mlp(x, ctx, norm=self.post_attention_layernorm, residual=x)


def _build_layer(config: Eagle3Config, index: int, dtype: np.dtype) -> _FirstLayer | PreNormLayer:
    fields = config.layer
    width = fields.size("hidden_size")
    norm = functools.partial(RMSNorm, dtype=dtype, eps=fields.number("rms_norm_eps"))
    attention = Attention(
        config.attention[index],
        width,
        dtype,
        bias=fields.flag("attention_bias"),
        qk_norm=norm if config.qk_norm else None,
        in_size=2 * width if index == 0 else width,
    )
    mlp = GatedMLP(fields, dtype, activation_key="hidden_act", bias=fields.flag("mlp_bias"))
    if index == 0:
        return _FirstLayer(attention, mlp, lambda: norm(width), norm_before_residual=config.norm_before_residual)
    return PreNormLayer(attention, mlp, lambda: norm(width))


class Eagle3Head(nnx.Module):
    """An EAGLE-3 draft head. Where it has no embedding or no LM head, it uses the target model's.

    Args:
        config: Its architecture.
        target: The model that it drafts for.
        embeds: Whether it has an embedding of its own.
        output_size: The number of logits of its own LM head, or None if it has none.
    """

    def __init__(self, config: Eagle3Config, target: Decoder, *, embeds: bool, output_size: int | None) -> None:
        width = config.layer.size("hidden_size")
        dtype = target.dtype
        norm = functools.partial(RMSNorm, dtype=dtype, eps=config.layer.number("rms_norm_eps"))
        self.taps = config.taps
        self.vocab_size = target.vocab_size
        self.target_width = target.width
        self.norm_output = config.norm_output
        self.tied = config.tied
        self.logit_scale = config.logit_scale

        joined_width = len(config.taps) * target.width
        self.input_norm = norm(joined_width) if config.uses_fc and config.norm_before_fc else None
        self.fc_norm = nnx.List([norm(target.width) for _ in config.taps if config.uses_fc and config.fc_norm])
        self.fc = Linear(joined_width, (width,), dtype, bias=config.fc_bias) if config.uses_fc else None
        self.embed_tokens = Embedding(target.vocab_size, width, dtype) if embeds else None
        self.layers = nnx.List([_build_layer(config, index, dtype) for index in range(len(config.attention))])
        self.norm = norm(width)
        self.lm_head = None if output_size is None else Linear(width, (output_size,), dtype)
        self.token_ids: jax.Array | None = nnx.data(None)  # The target's id for each token of a reduced vocabulary.

    def combine(self, target: Decoder, features: jax.Array) -> jax.Array:
        """Projects the target's tapped hidden states, which are concatenated, to one hidden state of the draft."""
        if self.fc is None:
            return target.norm(features)
        if self.input_norm is not None:
            features = self.input_norm(features)
        if len(self.fc_norm):
            states = jnp.split(features, len(self.fc_norm), axis=1)
            features = jnp.concatenate([norm(x) for norm, x in zip(self.fc_norm, states, strict=True)], axis=1)
        return self.fc(features)

    def __call__(self, target: Decoder, tokens: jax.Array, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        """Returns the draft's hidden states at `tokens`.

        `x` holds the hidden state at the position before each token, from `combine` or from this method's last call.
        """
        # A draft is trained on the raw embedding rows, without Gemma's scale or BLOOM's norm.
        embedded = (self.embed_tokens or target.embed_tokens).weight[...][tokens]
        for layer in self.layers:
            x = layer(embedded, x, ctx) if isinstance(layer, _FirstLayer) else layer(x, ctx)
        return self.norm(x) if self.norm_output else x

    def logits(self, target: Decoder, x: jax.Array) -> jax.Array:
        """Returns logits over the target's vocabulary, with minus infinity for tokens that the draft lacks."""
        shared = (self.embed_tokens if self.tied else target.lm_head) or target.embed_tokens
        normed = x if self.norm_output else self.norm(x)
        logits = head_logits(self.lm_head or shared, normed) * self.logit_scale
        if self.token_ids is None:
            return logits
        # A round's drafts share this table, and a gather through it fuses into the sampler.
        places = jnp.arange(len(self.token_ids), dtype=jnp.int32)
        places = jnp.full(self.vocab_size, -1, jnp.int32).at[self.token_ids].set(places)
        if self.lm_head is not None:
            logits = logits.at[:, places].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(places[None] >= 0, logits, -jnp.inf)
