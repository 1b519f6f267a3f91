"""EAGLE-3's draft: one Llama layer that reads three of a model's hidden states and the token that followed them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.attend import Attend
from transom.models.config import Config
from transom.models.decoder import Decoder
from transom.models.draft_checkpoint import DraftCheckpoint, check_fit
from transom.models.layers import Attention, Embedding, GatedMLP, Linear, RMSNorm, matmul
from transom.models.llama import DEFAULTS, attention_spec

_TAPS = "eagle_aux_hidden_state_layer_ids"


class _Layer(nnx.Module):
    def __init__(self, config: Config, dtype: np.dtype) -> None:
        width = config.size("hidden_size")
        norm = functools.partial(RMSNorm, width, dtype, eps=config.number("rms_norm_eps"))
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = norm(), norm(), norm()
        bias = config.flag("attention_bias")
        self.self_attn = Attention(attention_spec(config), width, dtype, bias=bias, in_size=2 * width)
        self.mlp = GatedMLP(config, dtype, activation_key="hidden_act", bias=config.flag("mlp_bias"))
        self.norm_before_residual = config.flag("norm_before_residual")

    def __call__(self, embedded: jax.Array, x: jax.Array, attend: Attend) -> jax.Array:
        normed = self.hidden_norm(x)
        both = jnp.concatenate([self.input_layernorm(embedded), normed], axis=1)
        x = self.self_attn(both, attend, residual=normed if self.norm_before_residual else x)
        return self.mlp(x, attend, norm=self.post_attention_layernorm, residual=x)


class Eagle3Head(nnx.Module):
    def __init__(self, config: Config, target: Decoder, *, taps: tuple[int, ...], embeds: bool) -> None:
        width, dtype = config.size("hidden_size"), target.dtype
        self.taps, self.vocab_size = taps, target.vocab_size
        self.embed_tokens = Embedding(target.vocab_size, width, dtype) if embeds else None
        self.fc = Linear(len(taps) * target.width, (width,), dtype)
        self.midlayer = _Layer(config, dtype)
        self.norm = RMSNorm(width, dtype, eps=config.number("rms_norm_eps"))
        self.lm_head = Linear(width, (config.size("draft_vocab_size", target.vocab_size),), dtype)
        self.token_ids: jax.Array | None = nnx.data(None)  # Of each logit, if they cover part of the vocabulary.

    def __call__(self, target: Decoder, tokens: jax.Array, x: jax.Array, attend: Attend) -> jax.Array:
        """`x` is `fc` of the model's states at the tokens before `tokens`, or else this method's last result."""
        return self.midlayer((self.embed_tokens or target.embed)(tokens), x, attend)

    def logits(self, x: jax.Array) -> jax.Array:
        """Over the model's whole vocabulary."""
        logits = matmul("ti,io->to", self.norm(x), self.lm_head.weight[...], jnp.float32)
        if self.token_ids is None:
            return logits
        return jnp.full((len(x), self.vocab_size), -jnp.inf, jnp.float32).at[:, self.token_ids].set(logits)


def load_head(checkpoint: DraftCheckpoint, target: Decoder) -> Eagle3Head:
    outer, shapes = checkpoint.config, checkpoint.shapes
    config = outer.with_defaults(**DEFAULTS)
    if inner := outer.section("transformer_layer_config").fields:  # The "speculators" format.
        config = Config({"norm_before_residual": True} | outer.fields | inner, outer.name).with_defaults(**DEFAULTS)
    if config.size("num_hidden_layers", 1) != 1:
        raise config.error("num_hidden_layers", "is not an EAGLE-3 draft's, which has one layer")
    embeds, width = "embed_tokens.weight" in shapes, config.size("hidden_size")
    check_fit(checkpoint.name, "vocabulary", config.size("vocab_size"), target.vocab_size)
    check_fit(checkpoint.name, "width", config.size("target_hidden_size", width), target.width)
    if not embeds and width != target.width:
        raise ValueError(f"{checkpoint.name} lacks the tensor embed_tokens.weight, and the model's has another width")
    head = Eagle3Head(config, target, taps=_read_taps(config, len(target.layers)), embeds=embeds)
    layer = "layers.0." if any(name.startswith("layers.0.") for name in shapes) else "midlayer."
    head = checkpoint.fill(head, lambda leaf: leaf.replace("midlayer.", layer), shapes.keys() - {"d2t", "t2d"})
    if (count := head.lm_head.weight.shape[1]) != target.vocab_size:
        head.token_ids = jnp.asarray(checkpoint.read_ids("d2t", count, target.vocab_size, offsets=True))
    return head


def _read_taps(config: Config, depth: int) -> tuple[int, ...]:
    """The layers whose inputs the draft reads. Within `eagle_config`, the same key counts layers by their outputs."""
    nested = config.section("eagle_config").get(_TAPS)
    given = config.get(_TAPS) or nested or [2, depth // 2, depth - 3]
    shift = int(bool(nested) and not config.get(_TAPS))
    if not (isinstance(given, list) and all(type(layer) is int and 0 <= layer + shift <= depth for layer in given)):
        raise ValueError(f"{config.name}: the draft reads layers {given!r} ({_TAPS}), and the model has {depth}")
    return tuple(sorted(layer + shift for layer in given))
