"""RMS norm and layer norm."""

import jax
import numpy as np
from flax import nnx

from transom.models.params import parameter
from transom.pallas_kernels.invariant.arithmetic import mean, pinned
from transom.pallas_kernels.norm.api import normalize, rms_norm


class RMSNorm(nnx.Module):
    """RMS norm with a gain of `offset + weight`. Gemma 2 and 3 store their weights with an offset of 1."""

    def __init__(self, width: int, dtype: np.dtype, *, eps: float, offset: float = 0.0) -> None:
        self.weight = parameter((width,), dtype)
        self.eps = eps
        self.offset = offset

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight[...], eps=self.eps, offset=self.offset)


class LayerNorm(nnx.Module):
    """Layer norm with a gain and a bias, computed in float32."""

    def __init__(self, width: int, dtype: np.dtype, *, eps: float) -> None:
        self.weight = parameter((width,), dtype)
        self.bias = parameter((width,), dtype)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - mean(x)
        return pinned((pinned(normalize(centred, self.eps) * self.weight[None]) + self.bias[None]).astype(x.dtype))


Norm = RMSNorm | LayerNorm
