"""The LoRA adapter of one linear layer, which is applied unmerged."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.context import scoped
from transom.models.params import parameter
from transom.models.sharding import splitting
from transom.models.tensor_names import MERGE_AXIS, part_sizes
from transom.pallas_kernels.invariant.arithmetic import pinned
from transom.pallas_kernels.linear import xla
from transom.pallas_kernels.linear.problem import Projection


@dataclasses.dataclass(frozen=True)
class LoRASpec:
    """The settings of one projection's adapter, which adds `scale * x @ A @ B` to its result."""

    rank: int
    alpha: float
    use_rslora: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.use_rslora else self.rank)


def scales_of(specs: Sequence[LoRASpec | None]) -> np.ndarray:
    """Returns the factor of each column of a layer's `a`, as `[parts, rank]`. It is 0 for padding."""
    scales = np.zeros((len(specs), max(spec.rank for spec in specs if spec)), np.float32)
    for row, spec in zip(scales, specs, strict=True):
        if spec:
            row[: spec.rank] = spec.scale
    return scales


class LoRA(nnx.Module):
    """The adapters of a linear layer's parts, such as the queries, keys and values of `qkv_proj`, in two matmuls.

    Each part has its own A and B, as in PEFT. `a` is `[in, parts, rank]`. `b` is `[rank, *out]`, with its outputs
    arranged as the weight's are. `rank` is the largest of the parts' ranks. The entries beyond a part's own rank, and
    those of a part whose spec is None, are padding: they have no effect and no gradient.
    """

    mask: jax.Array | None = None  # `[tokens, rank or 1]`: the columns that each token uses. See `select_adapters`.

    def __init__(
        self, in_size: int, out_shape: tuple[int, ...], specs: Sequence[LoRASpec | None], dtype: np.dtype
    ) -> None:
        rank = max(spec.rank for spec in specs if spec)
        # As metadata, the specs travel with an `nnx.state`, whose arrays alone would not tell their scale.
        self.a = parameter((in_size, len(specs), rank), dtype, nnx.LoRAParam, lora_specs=tuple(specs))
        self.b = parameter((rank, *out_shape), dtype, nnx.LoRAParam)

    @scoped("lora")
    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns what the adapters add to the layer's result. The matrices are rounded to the dtype of `x`."""
        a = pinned(self.a[...].astype(x.dtype))
        low_rank = xla.matmul("ti,io->to", x, a.reshape(len(a), -1), jnp.float32)
        if self.mask is not None:
            low_rank = jnp.where(self.mask[:, None], low_rank.reshape(len(x), *a.shape[1:]), 0).reshape(low_rank.shape)
        return self._expand(low_rank, x.dtype)

    def weight_update(self) -> jax.Array:
        """Returns what merging the adapters adds to the layer's weight, in float32."""
        a = self.a[...].astype(jnp.float32)
        return self._expand(a.reshape(len(a), -1), a.dtype)

    @property
    def specs(self) -> tuple[LoRASpec | None, ...]:
        return self.a.lora_specs

    def _expand(self, low_rank: jax.Array, dtype: np.dtype) -> jax.Array:
        """Multiplies float32 `[tokens, parts * rank]` by the scales, and each part's columns by that part's B."""
        scaled = pinned((low_rank * scales_of(self.specs).reshape(1, -1)).astype(dtype))
        b = pinned(self.b[...].astype(dtype))
        parts = len(self.specs)
        if parts > 1:  # With the Bs on the diagonal of one matrix, one matmul yields the merged order.
            is_own = np.eye(parts, dtype=bool).repeat(part_sizes(b.shape[MERGE_AXIS], parts), axis=1)
            b = jnp.where(is_own.reshape(parts, *[1] * (b.ndim - 2), -1, 1), b[None], 0).reshape(-1, *b.shape[1:])
        update = xla.linear(Projection(scaled, b), sharded=bool(splitting()[0]))
        if self.mask is None:
            return update
        # A token that uses no column is safe even from a B that training has made infinite.
        return jnp.where(self.mask.any(axis=1).reshape(-1, *[1] * (update.ndim - 1)), update, 0)
