"""The Mamba-2 mixer, which hybrid models use in place of attention in most of their layers."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.context import ForwardContext, scoped
from transom.models.layers.linear import Linear, project
from transom.models.layers.norm import RMSNorm
from transom.models.params import FLOAT32, Float32Param, parameter
from transom.pallas_kernels.norm.api import normalize
from transom.pallas_kernels.ssm.mamba2 import Mamba
from transom.pallas_kernels.ssm.recurrence import RecurrentSpec


class Convolution(nnx.Module):
    """The weights of the depthwise causal convolution, in PyTorch's layout."""

    def __init__(self, spec: RecurrentSpec, dtype: np.dtype, *, bias: bool) -> None:
        self.weight = parameter((spec.channels, 1, spec.conv_kernel), dtype)
        self.bias = parameter((spec.channels,), dtype) if bias else None


class MambaMixer(nnx.Module):
    """A projection, a causal convolution, the selective scan, a gated RMS norm and a second projection.

    The forward context runs the convolution and the scan, since it holds each sequence's recurrent state.
    `dt_limits` clamp the time steps.
    """

    def __init__(
        self,
        spec: RecurrentSpec,
        width: int,
        dtype: np.dtype,
        *,
        bias: bool,
        conv_bias: bool,
        eps: float,
        dt_limits: tuple[float, float],
    ) -> None:
        self.spec = spec
        self.dt_limits = dt_limits
        self.in_proj = Linear(width, (spec.inner + spec.channels + spec.heads,), dtype, bias=bias)
        self.conv1d = Convolution(spec, dtype, bias=conv_bias)
        self.dt_bias, self.A_log, self.D = (parameter((spec.heads,), FLOAT32, Float32Param) for _ in range(3))
        self.norm = RMSNorm(spec.inner, dtype, eps=eps)
        self.out_proj = Linear(spec.inner, (width,), dtype, bias=bias)

    @scoped("mamba")
    def __call__(self, x: jax.Array, ctx: ForwardContext, *, norm: RMSNorm, residual: jax.Array) -> jax.Array:
        """Returns `residual + mamba(norm(x))`."""
        spec = self.spec
        projected = ctx.in_whole_heads(project(self.in_proj, x, ctx, norm=norm), 1)  # For the whole convolution.
        gate, inputs, dt = jnp.split(projected, [spec.inner, spec.inner + spec.channels], axis=1)
        mamba = Mamba(
            spec=spec,
            inputs=inputs,
            gates=jnp.clip(jax.nn.softplus(dt + self.dt_bias[None]), *self.dt_limits),
            conv_weight=self.conv1d.weight[:, 0].T,
            bias=None if self.conv1d.bias is None else self.conv1d.bias[...],
            A=-jnp.exp(self.A_log[...]),
            D=self.D[...],
        )
        gated = ctx.recur(mamba) * jax.nn.silu(gate.astype(jnp.float32))
        normed = normalize(gated.reshape(len(x), spec.groups, -1), self.norm.eps).reshape(gated.shape)  # By group.
        return project(
            self.out_proj, (normed * self.norm.weight[None]).astype(x.dtype), ctx, residual=residual, row_parallel=True
        )
