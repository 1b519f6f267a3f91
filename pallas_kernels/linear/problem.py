"""The operands of a linear layer, and the static description by which its implementation is chosen."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from transom.pallas_kernels.formats import FP8

Gate = Callable[[jax.Array], jax.Array]


class LowRank(NamedTuple):
    """A LoRA adapter as the fused kernels take it. They add `values @ b` to the product, before the norm's factor."""

    values: jax.Array  # [tokens, parts * rank], with at least 8 rows: the tokens times the norm's gain, times A.
    b: jax.Array  # [rank, out]
    used: jax.Array  # [64] float32: 0 for a token that must get nothing, even if `b` is not finite.


class LowRankShape(NamedTuple):
    """The static facts of a `LowRank`."""

    rank: int  # A multiple of 16.
    widths: tuple[int, ...]  # The parts take turns along the weight's columns, each with this many.


class Projection(NamedTuple):
    """The arrays of `residual + gate(norm(x) @ weight + bias)`."""

    x: jax.Array  # [tokens, in]
    weight: jax.Array  # [in, out], or in FP8 [out, in]. With a gate, `out` is the gate and then the up projection.
    scales: jax.Array | None = None  # [out]: the scale of each output channel of an FP8 weight.
    bias: jax.Array | None = None  # [out]
    gain: jax.Array | None = None  # [in]: the weight of an RMS norm that is applied to `x` first.
    residual: jax.Array | None = None  # Like the result.
    low_rank: LowRank | None = None  # Only for the fused kernels.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearProblem:
    """The static facts of `residual + gate(norm(x) @ weight + bias)`."""

    tokens: int
    in_size: int
    out_shape: tuple[int, ...]  # Of the result, for one token.
    dtype: np.dtype
    weight_dtype: np.dtype
    normed: bool
    biased: bool
    eps: float
    offset: float  # Added to the norm's gain.
    gate: Gate | None
    row_parallel: bool  # Tensor parallelism splits its inputs, and not its outputs. It then has no norm and no gate.
    low_rank: tuple[LowRankShape, ...] = ()  # Its adapters.

    @classmethod
    def of(
        cls, operands: Projection, *, eps: float, offset: float, gate: Gate | None, row_parallel: bool
    ) -> "LinearProblem":
        weight = operands.weight
        out_shape = weight.shape[:-1] if weight.dtype == FP8 else weight.shape[1:]
        return cls(
            tokens=len(operands.x),
            in_size=operands.x.shape[1],
            out_shape=out_shape[1:] if gate else out_shape,
            dtype=operands.x.dtype,
            weight_dtype=weight.dtype,
            normed=operands.gain is not None,
            biased=operands.bias is not None,
            eps=eps,
            offset=offset,
            gate=gate,
            row_parallel=row_parallel,
        )

    def share(self, devices: int) -> "LinearProblem":
        """Returns what each device computes under tensor parallelism."""
        if self.row_parallel:
            return dataclasses.replace(self, in_size=-(-self.in_size // devices))
        return dataclasses.replace(self, out_shape=(-(-self.out_size // devices),))

    @property
    def out_size(self) -> int:
        return math.prod(self.out_shape)
