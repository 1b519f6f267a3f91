"""Runs inline PTX in a Mosaic kernel, for the instructions that Pallas cannot express."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from transom.pallas_kernels.mosaic.layouts import Layout, Ref

_Value: TypeAlias = "ir.Value[Any]"


def inline_ptx(code: str, ref: Ref, number: jax.Array) -> jax.Array:
    """Runs `code` in each thread of the warpgroup, and returns the int32 that all leave in the register `result`.

    The code finds `ref`'s address in the register `address`, and the int32 `number` in `number`.
    """
    splat = plgpu.Layout.WG_SPLAT
    return_type = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), splat)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), splat), return_type=return_type)
    def run(_: object, memref: _Value, scalar: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        named = ".reg .u64 address; .reg .u32 number, result; mov.u64 address, $1; mov.u32 number, $2;"
        result: Any = llvm.inline_asm(
            ir.IntegerType.get_signless(32),
            [mgpu.utils.memref_ptr(memref), scalar.registers.item()],
            f"{{{named} {code} mov.u32 $0, result;}}",
            "=r,l,r,~{memory}",
            has_side_effects=True,
        )
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return run(ref, number)


def ptx_function(
    code: Callable[..., Iterable[str]],
    out: plgpu.ShapeDtypeStruct,
    tile: Ref,
    transforms: tuple[Any, ...],
    *arrays: tuple[jax.Array, Layout],
) -> jax.Array:
    """Returns the float32 array that some PTX computes from a tile in shared memory and arrays in registers.

    Args:
        code: Yields the PTX. It is given the names of a thread's 32-bit registers: a list for the result, and then
            a list for each of `arrays`. The register named `tile` holds the tile's address.
        out: The result's shape and its layout, which must have no vectors.
        tile: The buffer in shared memory.
        transforms: The tile's tiling and swizzle.
        arrays: The other inputs, each with the layout in which `code` expects it.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), *(layout for _, layout in arrays)), return_type=out)
    def run(_: object, memref: _Value, *inputs: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()

        def words(register: _Value) -> list[_Value]:
            count = mgpu.bitwidth(register.type) // 32
            cast = vector.bitcast(ir.VectorType.get((count,), i32), register)
            return [vector.extract(cast, [], [n]) for n in range(count)]

        layout = out.layout.to_mgpu()
        results = np.empty(layout.registers_shape(out.shape), object)
        input_words = [[word for register in array.registers.flat for word in words(register)] for array in inputs]
        # Inline assembly numbers its results first, and then its operands.
        names = (f"${n}" for n in itertools.count())
        lines = code(*([next(names) for _ in registers] for registers in (list(results.flat), *input_words)))
        operands = [*itertools.chain(*input_words), llvm.ptrtoint(i32, mgpu.utils.memref_ptr(memref))]
        returned: Any = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * results.size),
            operands,
            f"{{.reg .b32 tile; mov.b32 tile, {next(names)}; {' '.join(lines)}}}",
            "=&f," * results.size + "r," * len(operands) + "~{memory}",
            has_side_effects=True,
        )
        for n in range(results.size):
            results.flat[n] = vector.broadcast(ir.VectorType.get((1,), f32), llvm.extractvalue(f32, returned, [n]))
        return mgpu.FragmentedArray(_registers=results, _layout=layout, _is_signed=None)

    return run(tile, *(array for array, _ in arrays))
