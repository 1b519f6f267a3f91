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
from transom.pallas_kernels.linear.lora import Adapter, expand, update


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
        return update(x, self.operands())

    def weight_update(self) -> jax.Array:
        """Returns what merging the adapters adds to the layer's weight, in float32."""
        adapter = self.operands()
        return expand(pinned(adapter.a.astype(jnp.float32) * adapter.scales[None]), adapter)

    @property
    def specs(self) -> tuple[LoRASpec | None, ...]:
        return self.a.lora_specs

    def operands(self) -> Adapter:
        """Returns the arrays of a call, as the kernels take them."""
        sizes = part_sizes(self.b.shape[MERGE_AXIS], len(self.specs))
        return Adapter(self.a[...], self.b[...], scales_of(self.specs), sizes, self.mask, bool(splitting()[0]))
