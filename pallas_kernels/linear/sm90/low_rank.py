"""How a fused linear kernel fetches its share of a LoRA adapter."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.linear.sm90.tiles import Buffer, ProjectionPlan
from transom.pallas_kernels.mosaic.layouts import Ref, swizzling


class LowRankMemory(NamedTuple):
    """The shared memory for an adapter. `low_rank_buffers` has the shapes."""

    values: Ref
    b: Ref
    filled: Ref  # Their barrier.


def low_rank_memory(buffers: Mapping[str, Buffer]) -> LowRankMemory | None:
    """Requests that memory, if a kernel's buffers include it. wgmma needs one swizzle for both of its operands."""
    if "low_rank_b" not in buffers:
        return None
    (parts, rank, columns), dtype = buffers["low_rank_b"]
    transforms = swizzling(math.gcd(rank, columns), dtype)
    values, b = (plgpu.SMEM(*buffers[name], transforms=transforms) for name in ("low_rank_values", "low_rank_b"))
    return LowRankMemory(values, b, plgpu.Barrier(num_arrivals=2 * parts))


def fetch_low_rank(
    values: Ref, b: Ref, memory: LowRankMemory, starts: Sequence[jax.Array], plan: ProjectionPlan
) -> None:
    """Starts to copy the columns of B from each of `starts`, and the shrunk tokens of the part that owns them."""
    shape = plan.low_rank
    assert shape is not None
    *bounds, period = itertools.accumulate(shape.widths)
    for index, start in enumerate(starts):
        part = sum((lax.rem(start, period) >= bound).astype(jnp.int32) for bound in bounds)
        own_values = values.at[:, pl.ds(part * shape.rank, shape.rank)]
        plgpu.copy_gmem_to_smem(own_values, memory.values.at[index, : values.shape[0]], memory.filled)
        plgpu.copy_gmem_to_smem(b.at[:, pl.ds(start, memory.b.shape[2])], memory.b.at[index], memory.filled)
