"""Compiles the portable kernels for a GPU that is not here, with XLA's CUDA plugin and ptxas.

Run it as `python -m tests.support.cross_compile 8.0 CASE...`. Mosaic prints each kernel's PTX and resources.
"""

import dataclasses
import functools
import os
import sys
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_RESOURCES": "1"}

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

from tests.pallas_kernels.attention.cases import CASES
from tests.pallas_kernels.ssm.delta_oracle import operands
from transom.pallas_kernels import paged_attention
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.moe.api import Grouping, grouped_matmul
from transom.pallas_kernels.ssm.api import scan
from transom.pallas_kernels.ssm.gated_delta import DeltaSpec, GatedDelta
from transom.pallas_kernels.ssm.recurrence import Runs
from transom.pallas_kernels.target import Target

DELTA = DeltaSpec(heads=4, head_dim=128, groups=2, state_size=128, conv_kernel=4)

# The smallest card since Ampere, as XLA describes one.
_CARD = """
platform_name: "CUDA"
device_description_str: "absent GPU"
gpu_device_info {
  cuda_compute_capability { major: %d minor: %d feature_extension: %s }
  core_count: 28 fpus_per_core: 128 clock_rate_ghz: 1.5
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376 shared_memory_per_core: 102400
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 8000000000 memory_bandwidth: 300000000000 l2_cache_size: 3000000
}
"""


def compile_for(capability, function, *arrays):
    """Compiles `function(target, *arrays)` for a card of this compute capability, such as "8.6"."""
    arch = tuple(map(int, capability.split(".")))
    card = _CARD % (*arch, "ACCELERATED_FEATURES" if arch >= (9, 0) else "NONE")
    [device] = topologies.get_topology_desc("absent", "cuda", target_config=card, topology="1x1x1").devices
    target = Target(platform="gpu", device_kind=device.device_kind, compute_capability=capability, core_count=28)
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
    with mock.patch.object(utils, "_infer_arch", return_value=arch):  # Without a GPU, Mosaic assumes Hopper.
        jax.jit(functools.partial(function, target)).lower(*shapes).compile()


def attend(target, *arrays, **keywords):
    return paged_attention(*arrays, **keywords, backend=target)


def experts(target, x, matrices, chosen):
    """Multiplies one token and many, which have blocks of different shapes."""
    groupings = (Grouping.of(some, len(matrices)) for some in (chosen[:1], chosen))
    named = dataclasses.replace(target, backend="portable")  # No first-use check can run without the card.
    return [grouped_matmul(each.gather(x), matrices, each, named) for each in groupings]


def delta(target, arrays, state, runs):
    layer = GatedDelta(spec=DELTA, **arrays)
    return [scan(layer, state, runs, target, longest=longest) for longest in (1, None)]


def call_of(name):
    """Returns the function and the arrays of an attention case, or of one of the other kernels."""
    if name.endswith("experts"):
        dtype = FP8 if name.startswith("fp8") else jax.numpy.bfloat16
        return experts, np.zeros((512, 512), dtype), np.zeros((8, 512, 512), dtype), np.zeros((512, 2), np.int32)
    if name == "delta":
        runs = Runs(*np.zeros((3, 2), np.int32), np.zeros(2, bool))
        return delta, operands(DELTA, 64, np.random.default_rng(0)), DELTA.allocate(2), runs
    arrays, keywords, _ = CASES[name].build()
    return functools.partial(attend, **keywords), *arrays


if __name__ == "__main__":
    for name in sys.argv[2:]:
        compile_for(sys.argv[1], *call_of(name))
