"""Layers that the families share. They act on a flat token axis.

A layer is built with shapes in place of arrays, and a loader fills them in.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from transom.models.config import Config
from transom.pallas_kernels import Rope

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """What one layer asks of whoever attends for it."""

    layer: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads are not a multiple of {self.kv_heads} key/value heads")


# (spec, q, k, v) -> an array like q. q is [tokens, heads, head_dim]; k and v have kv_heads.
# It knows the positions and applies RoPE, which can then be fused with the page write.
Attend = Callable[[AttentionSpec, jax.Array, jax.Array, jax.Array], jax.Array]


def _parameter(shape: tuple[int, ...], dtype: np.dtype) -> nnx.Param[jax.Array]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype))  # type: ignore[arg-type]


def matmul(spec: str, x: jax.Array, weight: jax.Array, out_dtype: jax.typing.DTypeLike) -> jax.Array:
    """An einsum whose first axis is tokens. Float32 operands keep their precision on a GPU too."""
    if x.dtype == jnp.float32:
        return jnp.einsum(spec, x, weight, precision=lax.Precision.HIGHEST)
    if jax.default_backend() != "cpu":
        return jnp.einsum(spec, x, weight, preferred_element_type=out_dtype)
    # XLA's fast 16-bit matmul on a CPU needs a float32 result and at least two rows.
    rows = jnp.pad(x, ((0, int(len(x) == 1)), (0, 0)))
    return jnp.einsum(spec, rows, weight, preferred_element_type=jnp.float32)[: len(x)].astype(out_dtype)


class Linear(nnx.Module):
    """`weight` is `[in, *out]`, the transpose of Hugging Face's: CPUs multiply that much faster."""

    def __init__(self, in_size: int, out_shape: tuple[int, ...], dtype: np.dtype, *, bias: bool = False) -> None:
        self.weight = _parameter((in_size, *out_shape), dtype)
        self.bias = _parameter(out_shape, dtype) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.weight[...]
        y = matmul("ti,io->to", x, weight.reshape(len(weight), -1), x.dtype).reshape(len(x), *weight.shape[1:])
        return y if self.bias is None else y + self.bias[None]


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, width: int, dtype: np.dtype, *, scale: float = 1.0) -> None:
        self.weight = _parameter((vocab_size, width), dtype)
        self.scale = scale

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """An id outside the vocabulary gives NaN rather than another token's row."""
        return self.weight[...].at[tokens].get(mode="fill", wrap_negative_indices=False) * self.scale


class RMSNorm(nnx.Module):
    """The gain is `offset + weight`."""

    def __init__(self, width: int, dtype: np.dtype, *, eps: float, offset: float = 0.0) -> None:
        self.weight = _parameter((width,), dtype)
        self.eps = eps
        self.offset = offset

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.eps)
        return (y * jnp.broadcast_to(self.weight[...].astype(jnp.float32) + self.offset, y.shape)).astype(x.dtype)


class Attention(nnx.Module):
    """`qkv_proj` yields `[kv_heads, group + 2, head_dim]`: each KV head's queries, then its key and value."""

    def __init__(
        self,
        spec: AttentionSpec,
        width: int,
        dtype: np.dtype,
        *,
        bias: bool,
        qk_norm: Callable[[int], RMSNorm] | None = None,
        in_size: int | None = None,
    ) -> None:
        self.spec = spec
        qkv_shape = spec.kv_heads, spec.heads // spec.kv_heads + 2, spec.head_dim
        self.qkv_proj = Linear(in_size or width, qkv_shape, dtype, bias=bias)
        self.o_proj = Linear(spec.heads * spec.head_dim, (width,), dtype, bias=bias)
        self.q_norm = qk_norm(spec.head_dim) if qk_norm else None
        self.k_norm = qk_norm(spec.head_dim) if qk_norm else None

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        qkv = self.qkv_proj(x)
        q, k, v = qkv[:, :, :-2].reshape(len(x), self.spec.heads, -1), qkv[:, :, -2], qkv[:, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        out = attend(self.spec, q, k, v)
        return self.o_proj(out.reshape(len(x), -1))


class GatedMLP(nnx.Module):
    """`gate_up_proj` yields `[2, intermediate_size]`: the gate, then what it gates."""

    def __init__(self, config: Config, dtype: np.dtype, *, activation_key: str, bias: bool = False) -> None:
        self.activation = str(config.get(activation_key))
        if self.activation not in _ACTIVATIONS:
            raise config.error(activation_key, f"is not a supported activation ({', '.join(_ACTIVATIONS)})")
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.gate_up_proj = Linear(width, (2, inner), dtype, bias=bias)
        self.down_proj = Linear(inner, (width,), dtype, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate_up = self.gate_up_proj(x).astype(jnp.float32)
        return self.down_proj((_ACTIVATIONS[self.activation](gate_up[:, 0]) * gate_up[:, 1]).astype(x.dtype))
