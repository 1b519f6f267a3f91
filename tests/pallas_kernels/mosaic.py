"""The ways to execute a Mosaic kernel. Importing this skips the tests of a JAX that is too old for it."""

import jax
import pytest

from transom.pallas_kernels.jax_versions import has_mosaic

if not has_mosaic():
    pytest.skip("the Mosaic kernels need a newer JAX", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu


def interpret(attend, *arrays):
    if jax.__version_info__ < (0, 12):
        pytest.skip("this JAX cannot interpret a wgmma whose left operand is in registers")
    # The interpreter only prints a race, and keeps its verdict in a private module.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    # It runs thread blocks in order, so it can do without the flags on which they wait for each other.
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")):
        result = jax.block_until_ready(attend(*arrays))
    assert not gpu_callbacks.get_races().races_found
    return result


def run(attend, *arrays):
    return attend(*arrays)


EXECUTE = [interpret, pytest.param(run, marks=pytest.mark.gpu)]
