"""Launches a fused linear kernel, with a grid over the output columns and clusters over the contracted axis."""

import functools
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.linear.problem import Projection
from transom.pallas_kernels.linear.sm90.common import CLUSTER_AXIS, ProjectionRefs
from transom.pallas_kernels.linear.sm90.gemv import gemv_kernel, gemv_memory
from transom.pallas_kernels.linear.sm90.small_batch import batch_kernel, batch_memory
from transom.pallas_kernels.linear.sm90.tiles import ProjectionPlan


@functools.partial(jax.jit, static_argnames="plan")
def mosaic_projection(operands: Projection, plan: ProjectionPlan) -> jax.Array:
    """Returns `residual + gate(norm(x) @ weight + bias)`. Pallas cannot batch a cluster, so `jax.vmap` gets a loop."""
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        return jax.custom_batching.sequential_vmap(functools.partial(_launch, plan))(operands)


def _launch(plan: ProjectionPlan, operands: Projection) -> jax.Array:
    tiles = plan.tiles
    num_tokens, in_size = operands.x.shape
    out_size = operands.weight.size // (in_size * plan.parts)
    kernel, memory = (gemv_kernel, gemv_memory) if plan.is_gemv else (batch_kernel, batch_memory)
    cluster: dict[str, Any] = {"cluster": (tiles.splits,), "cluster_names": (CLUSTER_AXIS,)} if tiles.splits > 1 else {}
    return plgpu.kernel(
        functools.partial(kernel, plan=plan),
        out_type=jax.ShapeDtypeStruct((num_tokens, out_size), operands.x.dtype),
        scratch_types=[memory(operands, plan)],
        grid=(out_size // tiles.columns,),
        grid_names=("block",),
        kernel_name="transom_projection",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        **cluster,
    )(ProjectionRefs(*operands))
