"""Nemotron-H, a hybrid model: each layer is a norm and one of Mamba-2, attention without RoPE, an MLP, or MoE."""

import functools
import math

import jax
import numpy as np
from flax import nnx

from transom.models.attend import AttentionSpec
from transom.models.config import Config
from transom.models.context import ForwardContext
from transom.models.layers.attention import Attention
from transom.models.layers.decoder import Block, Decoder
from transom.models.layers.linear import Linear
from transom.models.layers.mamba import MambaMixer
from transom.models.layers.mlp import MLP, read_activation
from transom.models.layers.moe import GroupedRouter, UngatedExperts
from transom.models.layers.norm import RMSNorm
from transom.models.tensor_names import TensorNames
from transom.pallas_kernels.invariant.arithmetic import pinned
from transom.pallas_kernels.ssm.recurrence import RecurrentSpec

_DEFAULTS = {"layer_norm_epsilon": 1e-5, "max_position_embeddings": 4096, "mlp_hidden_act": "relu2"}
_DEFAULTS |= {"mamba_head_dim": 64, "mamba_num_heads": 128, "ssm_state_size": 128, "n_groups": 8}
_DEFAULTS |= {"conv_kernel": 4, "time_step_limit": [0, math.inf], "use_conv_bias": True}
_DEFAULTS |= {"num_experts_per_tok": 2, "norm_topk_prob": True}
_ALIASES = {  # Each field and another name for it. Where a config has both, transformers takes the other.
    "conv_kernel": "mamba_d_conv",
    "layers_block_type": "layer_types",
    "n_groups": "mamba_n_groups",
    "n_routed_experts": "num_local_experts",
    "time_step_limit": "mamba_dt_limit",
    "use_conv_bias": "mamba_conv_bias",
}
# The letter in `hybrid_override_pattern` for each name in `layers_block_type`.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_NAMES = TensorNames(
    renames=((r"^embed_tokens\.", "embeddings."), (r"^norm\.", "norm_f.")),
    misspelt=((".embeddings.", ".embedding."),),
    unused=(r"^mtp\.",),
)


def _mamba(config: Config, dtype: np.dtype) -> MambaMixer:
    spec = RecurrentSpec(
        heads=config.size("mamba_num_heads"),
        head_dim=config.size("mamba_head_dim"),
        groups=config.size("n_groups"),
        state_size=config.size("ssm_state_size"),
        conv_kernel=config.size("conv_kernel"),
    )
    if spec.heads % spec.groups:
        raise config.error("n_groups", f"does not divide mamba_num_heads = {spec.heads}")
    if config.get("mamba_hidden_act", "silu") not in ("silu", "swish"):
        raise config.error("mamba_hidden_act", "is not supported: it must be silu")
    return MambaMixer(
        spec,
        config.size("hidden_size"),
        dtype,
        bias=config.flag("use_bias"),
        conv_bias=config.flag("use_conv_bias"),
        eps=config.number("layer_norm_epsilon"),
        dt_limits=_dt_limits(config),
    )


def _dt_limits(config: Config) -> tuple[float, float]:
    try:  # transformers writes infinity as {"__float__": "Infinity"}.
        low, high = (float(x["__float__"] if isinstance(x, dict) else x) for x in config.get("time_step_limit"))
    except (KeyError, TypeError, ValueError):
        raise config.error("time_step_limit", "must be two numbers") from None
    return low, high


class ExpertMixer(nnx.Module):
    """An MoE block with a shared expert. With `moe_latent_size`, the routed experts work in a narrower space."""

    def __init__(self, config: Config, dtype: np.dtype) -> None:
        width = config.size("hidden_size")
        latent = config.count("moe_latent_size")
        bias = config.flag("mlp_bias")
        activation = read_activation(config, "mlp_hidden_act")
        self.gate = GroupedRouter(config)
        sizes = config.size("n_routed_experts"), latent or width, config.size("moe_intermediate_size")
        self.experts = UngatedExperts(*sizes, dtype, activation)
        shared_size = config.size("moe_shared_expert_intermediate_size")
        self.shared_experts = MLP(width, shared_size, dtype, activation, bias=bias)
        self.fc1_latent_proj = Linear(width, (latent,), dtype, bias=bias) if latent else None
        self.fc2_latent_proj = Linear(latent, (width,), dtype, bias=bias) if latent else None

    def __call__(self, x: jax.Array, ctx: ForwardContext, *, norm: RMSNorm, residual: jax.Array) -> jax.Array:
        x = norm(x)
        routed = self.experts(self.fc1_latent_proj(x) if self.fc1_latent_proj else x, *self.gate.choose(x), ctx)
        routed = self.fc2_latent_proj(routed) if self.fc2_latent_proj else routed
        return pinned(residual + self.shared_experts(x, ctx, residual=routed))


class NemotronHLayer(nnx.Module):
    """A norm and a single block, with a residual."""

    def __init__(self, mixer: Block, norm: RMSNorm) -> None:
        self.norm = norm
        self.mixer = mixer

    def __call__(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        return self.mixer(x, ctx, norm=self.norm, residual=x)


def _mixer(letter: str, config: Config, dtype: np.dtype) -> Block:
    """Builds the block that a letter of the layer pattern stands for."""
    width = config.size("hidden_size")
    if letter == "*":
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        return Attention(AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=config.size("head_dim")), width, dtype)
    if letter == "-":
        activation = read_activation(config, "mlp_hidden_act")
        return MLP(width, config.size("intermediate_size"), dtype, activation, bias=config.flag("mlp_bias"))
    return _mamba(config, dtype) if letter == "M" else ExpertMixer(config, dtype)


def build_nemotron_h(config: Config, dtype: np.dtype) -> Decoder:
    """Builds Nemotron-H, with the layers that `layers_block_type` or `hybrid_override_pattern` lists."""
    config = config.overridden(**{key: config.get(alias) for key, alias in _ALIASES.items()})
    config = config.with_defaults(**_DEFAULTS, head_dim=config.get("attention_head_dim", 128))
    config = config.unless_null(num_key_value_heads=8)
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    kinds = config.get(key)
    letters = [_LETTERS.get(str(kind), kind) for kind in kinds] if isinstance(kinds, str | list) else []
    if not letters or any(letter not in _LETTERS.values() for letter in letters):
        raise config.error(
            key, "must give each layer's kind: M for Mamba, * for attention, - for an MLP, E for experts"
        )
    norm = functools.partial(RMSNorm, config.size("hidden_size"), dtype, eps=config.number("layer_norm_epsilon"))
    layers = [NemotronHLayer(_mixer(letter, config, dtype), norm()) for letter in letters]
    model = Decoder(config, dtype, layers=layers, norm=norm())
    model._tensor_names = _NAMES
    return model
