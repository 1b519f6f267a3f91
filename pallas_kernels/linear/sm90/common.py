"""What the fused linear kernels share: their operands, and the sum across a cluster."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.linear.sm90.tiles import ProjectionTiles
from transom.pallas_kernels.mosaic.layouts import Index, Ref, load_untiled

CLUSTER_AXIS = "split"


class ProjectionRefs(NamedTuple):
    """The fields of a `Projection` in global memory, as a kernel sees them. An operand that is absent is None."""

    x: Ref
    weight: Ref
    scales: Ref
    bias: Ref
    gain: Ref
    residual: Ref
    low_rank: Ref


def cluster_rank(tiles: ProjectionTiles) -> Index:
    """Returns this thread block's number within its cluster."""
    return lax.axis_index(CLUSTER_AXIS) if tiles.splits > 1 else 0


def send_partial_sums(values: Sequence[jax.Array], targets: Sequence[Ref], barrier: Ref, receiver: int) -> None:
    """Stores each value into its target in the shared memory of block `receiver`, and arrives at its barrier."""
    index = cast(jax.Array, receiver)  # Pallas takes a static index too, though it is not annotated so.
    for value, target in zip(values, targets, strict=True):
        plgpu.async_store_smem(value, target, barrier, cluster_idx=index, cluster_dim=CLUSTER_AXIS, optimized=False)


def add_partial_sums(received: Sequence[Sequence[Ref]], barrier: Ref) -> list[jax.Array]:
    """Waits for every block's `send_partial_sums`, and returns the total of each list of buffers in `received`."""
    plgpu.barrier_wait(barrier)
    return [functools.reduce(jnp.add, (load_untiled(ref, plgpu.Layout.WGMMA) for ref in terms)) for terms in received]
