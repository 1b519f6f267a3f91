"""Everything in the kernels that depends on the installed version of JAX."""

from typing import Any

import jax

MOSAIC_MIN_JAX = (0, 11, 2)


def has_mosaic() -> bool:
    """Whether this JAX is new enough for the Mosaic GPU kernels."""
    return jax.__version_info__ >= MOSAIC_MIN_JAX


def store_untiled(ref: Any, value: jax.Array) -> None:
    """Stores registers into a plain row-major buffer, bank conflicts and all.

    JAX 0.11 does so by itself. JAX 0.12 must be told, or it searches for a better layout.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def inline_ptx(code: str, ref: Any, number: jax.Array) -> None:
    """Between two barriers, each thread of the warpgroup runs `code` with `ref`'s address as $0 and an int32 as $1."""
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT))
    def run(_: Any, ref: Any, number: Any) -> None:
        operands = [mgpu.utils.memref_ptr(ref), number.registers.item()]
        mgpu.warpgroup_barrier()
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, f"{{{code}}}", "l,r,~{memory}", has_side_effects=True)
        mgpu.warpgroup_barrier()

    run(ref, number)
