"""Dense feed-forward layers, and their activations."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.config import Config
from transom.models.context import ForwardContext, scoped
from transom.models.layers.linear import Linear, project
from transom.models.layers.norm import RMSNorm
from transom.pallas_kernels.invariant.arithmetic import pinned

Activation = Callable[[jax.Array], jax.Array]


def squared_relu(x: jax.Array) -> jax.Array:
    return jax.nn.relu(x) ** 2


# None is a lambda, since the compile cache knows a function by its name.
ACTIVATIONS: dict[str, Activation] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": squared_relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def read_activation(config: Config, key: str) -> Activation:
    """Returns the activation function that a config's field names."""
    if str(config.get(key)) not in ACTIVATIONS:
        raise config.error(key, f"is not a supported activation ({', '.join(ACTIVATIONS)})")
    return ACTIVATIONS[config.get(key)]


class MLP(nnx.Module):
    """Two linear layers with an activation between them, which runs in float32."""

    def __init__(self, width: int, inner: int, dtype: np.dtype, activation: Activation, *, bias: bool) -> None:
        self.activation = activation
        self.up_proj = Linear(width, (inner,), dtype, bias=bias)
        self.down_proj = Linear(inner, (width,), dtype, bias=bias)

    @scoped("mlp")
    def __call__(
        self, x: jax.Array, ctx: ForwardContext, *, norm: RMSNorm | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        """Returns `residual + mlp(norm(x))`."""
        inner = self.activation(project(self.up_proj, x, ctx, norm=norm).astype(jnp.float32))
        return project(self.down_proj, pinned(inner.astype(x.dtype)), ctx, residual=residual, row_parallel=True)


class GatedMLP(nnx.Module):
    """A gated MLP, such as SwiGLU. `gate_up_proj` yields `[2, intermediate_size]`: the gate, then what it gates."""

    def __init__(
        self, config: Config, dtype: np.dtype, *, activation_key: str, bias: bool = False, width_factor: int = 1
    ) -> None:
        self.activation = read_activation(config, activation_key)
        width = config.size("hidden_size")
        inner = config.size("intermediate_size") * width_factor
        self.gate_up_proj = Linear(width, (2, inner), dtype, bias=bias)
        self.down_proj = Linear(inner, (width,), dtype, bias=bias)

    @scoped("mlp")
    def __call__(
        self, x: jax.Array, ctx: ForwardContext, *, norm: RMSNorm | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        """Returns `residual + mlp(norm(x))`."""
        inner = project(self.gate_up_proj, x, ctx, norm=norm, gate=self.activation)
        return project(self.down_proj, inner, ctx, residual=residual, row_parallel=True)
