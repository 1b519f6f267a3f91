"""The attention layer that most families share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.attend import AttentionSpec
from transom.models.context import ForwardContext, scoped
from transom.models.layers.linear import Linear, project
from transom.models.layers.norm import RMSNorm
from transom.models.params import parameter
from transom.pallas_kernels import QKNorm
from transom.pallas_kernels.invariant.arithmetic import activated, pinned


class Attention(nnx.Module):
    """Multi-head or grouped-query attention (GQA), with one fused projection for queries, keys and values.

    `qkv_proj` yields `[kv_heads, group + 2, head_dim]`: each KV head's queries, then its key and value. So tensor
    parallelism can shard it by KV head. If `gated`, each query is followed by a gate, whose sigmoid multiplies that
    head's result. `out_bias` defaults to `bias`, and `in_size` to `width`.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        width: int,
        dtype: np.dtype,
        *,
        bias: bool = False,
        out_bias: bool | None = None,
        qk_norm: Callable[[int], RMSNorm] | None = None,
        gated: bool = False,
        sinks: bool = False,
        alibi_slopes: tuple[float, ...] | None = None,
        in_size: int | None = None,
    ) -> None:
        self.spec = spec
        self.alibi_slopes = alibi_slopes
        self.gated = gated
        qkv_shape = spec.kv_heads, (2 if gated else 1) * spec.heads // spec.kv_heads + 2, spec.head_dim
        self.qkv_proj = Linear(in_size or width, qkv_shape, dtype, bias=bias)
        self.o_proj = Linear(spec.heads * spec.head_dim, (width,), dtype, bias=bias if out_bias is None else out_bias)
        self.q_norm = qk_norm(spec.head_dim) if qk_norm else None
        self.k_norm = qk_norm(spec.head_dim) if qk_norm else None
        self.sinks = parameter((spec.heads,), dtype) if sinks else None

    @scoped("self_attn")
    def __call__(
        self, x: jax.Array, ctx: ForwardContext, *, norm: RMSNorm | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        """Returns `residual + attention(norm(x))`. The norm and the residual are passed in so that they can fuse."""
        qkv = ctx.in_whole_heads(project(self.qkv_proj, x, ctx, norm=norm), self.spec.kv_heads)
        q = qkv[:, :, :-2].reshape(len(x), self.spec.heads, -1)
        q, gate = jnp.split(q, 2, axis=2) if self.gated else (q, None)
        k, qk_norm = qkv[:, :, -2], self._head_norms()
        if qk_norm is None:
            q, k = self.adjusted(q, k, ctx)
        sinks = None if self.sinks is None else self.sinks[...]
        slopes = None if self.alibi_slopes is None else np.array(self.alibi_slopes, np.float32)
        out = ctx.attend(q, k, qkv[:, :, -1], qk_norm=qk_norm, sinks=sinks, alibi_slopes=slopes, **self.spec.options)
        if gate is not None:
            out = pinned(out * activated(jax.nn.sigmoid, gate))
        return project(self.o_proj, out.reshape(len(x), -1), ctx, residual=residual, row_parallel=True)

    def _head_norms(self) -> QKNorm | None:
        """Returns the norms for `attend` to fuse, if they are plain RMS norms of each head. They replace `adjusted`."""
        q, k = self.q_norm, self.k_norm
        if type(q) is not RMSNorm or type(k) is not RMSNorm or (q.eps, q.offset) != (k.eps, k.offset):
            return None
        by_head = q.weight.shape == k.weight.shape == (self.spec.head_dim,)
        return QKNorm(q.weight[...], k.weight[...], q.eps, q.offset) if by_head else None

    def adjusted(self, q: jax.Array, k: jax.Array, ctx: ForwardContext) -> tuple[jax.Array, jax.Array]:
        """Returns the queries and keys, each `[tokens, heads, head_dim]`, as they are to be rotated."""
        return (q, k) if self.q_norm is None or self.k_norm is None else (self.q_norm(q), self.k_norm(k))
