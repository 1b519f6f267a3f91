"""The gated delta net, which Qwen3-Next and Qwen3.5 use in place of attention in most of their layers."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.context import ForwardContext, scoped
from transom.models.layers.linear import Linear, project
from transom.models.layers.mamba import Convolution
from transom.models.layers.norm import RMSNorm
from transom.models.params import FLOAT32, Float32Param, parameter
from transom.pallas_kernels.norm.api import normalize
from transom.pallas_kernels.ssm.gated_delta import DeltaSpec, GatedDelta


class DeltaNet(nnx.Module):
    """Projections, a causal convolution, the gated delta rule, a gated RMS norm for each head, and a last projection.

    The first projections yield q, k and v, the norm's gate z, and b and a, from which beta and the decay follow. With
    `by_key_head`, as in Qwen3-Next, they are two layers whose outputs are ordered by key head.
    """

    def __init__(self, spec: DeltaSpec, width: int, dtype: np.dtype, *, eps: float, by_key_head: bool) -> None:
        self.spec = spec
        self.by_key_head = by_key_head
        if by_key_head:
            self.in_proj_qkvz = Linear(width, (spec.channels + spec.inner,), dtype)
            self.in_proj_ba = Linear(width, (2 * spec.heads,), dtype)
        else:
            self.in_proj_qkv = Linear(width, (spec.channels,), dtype)
            self.in_proj_z = Linear(width, (spec.inner,), dtype)
            self.in_proj_b = Linear(width, (spec.heads,), dtype)
            self.in_proj_a = Linear(width, (spec.heads,), dtype)
        self.conv1d = Convolution(spec, dtype, bias=False)
        self.dt_bias, self.A_log = (parameter((spec.heads,), FLOAT32, Float32Param) for _ in range(2))
        self.norm = RMSNorm(spec.head_dim, dtype, eps=eps)
        self.out_proj = Linear(spec.inner, (width,), dtype)

    @scoped("delta_net")
    def __call__(self, x: jax.Array, ctx: ForwardContext, *, norm: RMSNorm, residual: jax.Array) -> jax.Array:
        """Returns `residual + delta_net(norm(x))`. The norm and the residual are passed in so that they can fuse."""
        qkv, z, b, a = self._projected(x, ctx, norm)
        log_decay = -jnp.exp(self.A_log[None]) * jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias[None])
        gates = jnp.stack([log_decay, jax.nn.sigmoid(b.astype(jnp.float32))], axis=1)
        y = ctx.recur(GatedDelta(spec=self.spec, inputs=qkv, gates=gates, conv_weight=self.conv1d.weight[:, 0].T))
        normed = normalize(y.reshape(len(x), self.spec.heads, -1), self.norm.eps) * self.norm.weight[None, None]
        gated = normed.reshape(y.shape) * jax.nn.silu(z.astype(jnp.float32))
        return project(self.out_proj, gated.astype(x.dtype), ctx, residual=residual, row_parallel=True)

    def _projected(self, x: jax.Array, ctx: ForwardContext, norm: RMSNorm) -> list[jax.Array]:
        """Returns q, k and v side by side, z, b and a. Every device has all of the first, for the convolution."""
        if not self.by_key_head:
            layers = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
            qkv, *others = (project(layer, x, ctx, norm=norm) for layer in layers)
            return [ctx.in_whole_heads(qkv, 1), *others]
        spec = self.spec
        qkvz = ctx.in_whole_heads(project(self.in_proj_qkvz, x, ctx, norm=norm), 1).reshape(len(x), spec.groups, -1)
        ba = project(self.in_proj_ba, x, ctx, norm=norm).reshape(len(x), spec.groups, -1)
        ends = np.cumsum([spec.state_size, spec.state_size, spec.inner // spec.groups])
        q, k, v, *others = (each.reshape(len(x), -1) for each in [*jnp.split(qkvz, ends, 2), *jnp.split(ba, 2, 2)])
        return [jnp.concatenate([q, k, v], axis=1), *others]
