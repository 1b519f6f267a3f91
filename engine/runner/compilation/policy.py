"""How much of the machine, and how much tuning, an engine gives to building its programs."""

import math
import os
from typing import Any

import jax

from transom.engine.runner.devices import Devices
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.runner.programs import Blueprint, ProgramName, Programs, Score
from transom.pallas_kernels.formats import FP8

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Worker processes, of about 0.5 GB each. A CPU's steps have no Mosaic kernels, and lower quickly.
_WORKERS = {"gpu": min(_CORES // 2, 8) if _CORES >= 4 else 0}
_BACKGROUND_PLATFORMS = {"gpu"}  # On a CPU, the compiler and the steps would compete for the same cores.
_MAX_COMPILATIONS = min(_CORES, 16)
_CUBLAS_TOKENS = 256  # From this many on, matmuls are bound by arithmetic, which cuBLAS is tuned for.


def worker_count(devices: Devices) -> int:
    """Returns how many processes may lower steps. They see one device, so they cannot lower for a mesh.

    Nor can they for a GPU other than Hopper, which Mosaic assumes in a process that has none.
    """
    is_other_gpu = getattr(devices.local, "compute_capability", "9.0") != "9.0"
    return 0 if devices.mesh is not None or is_other_gpu else _WORKERS.get(devices.platform, 0)


def compiles_in_background(devices: Devices) -> bool:
    """Returns whether programs may be compiled while steps run. Processes would not agree on which ones are ready."""
    return devices.platform in _BACKGROUND_PLATFORMS and not devices.spans_processes


def compiler_options(blueprint: Blueprint, name: ProgramName) -> dict[str, Any]:
    """Returns XLA's options for a program."""
    if blueprint.config.target.platform != "gpu":
        return {}
    # XLA counts the donated KV cache twice, takes a full card to be overfull, and would compute small things again.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
    return options | ({"xla_gpu_enable_triton_gemm": False} if _leaves_to_cublas(blueprint, name) else {})


def _leaves_to_cublas(blueprint: Blueprint, name: ProgramName) -> bool:
    """Returns whether a program's matmuls are all large and plain, so that tuning them would gain nothing.

    XLA would compile and time dozens of Triton kernels for each. Those pay where they fuse a slice or a
    dequantisation, as in the XLA forms of attention, experts and scans. Batch invariance needs one choice throughout.
    """
    plan = blueprint.config.attention
    is_large = isinstance(name, Bucket | Score) and name.tokens >= _CUBLAS_TOKENS
    fuses = any(each.backend == "xla" and each.operation in ("attention", "moe", "scan") for each in plan.kernels)
    fuses |= any(dtype == FP8 for _, dtype in blueprint.leaves)
    return is_large and not (fuses or plan.target.batch_invariant)


def background_compilations(programs: Programs, reserved_bytes: int = 0) -> int:
    """Returns how many programs can be compiled at once, in the memory that is free now.

    XLA times each matmul on operands of its own, so a compilation may need as much as the largest weight. They get
    none of `reserved_bytes`, and at most half of the free memory.
    """
    memory = None if programs.devices.spans_processes else programs.devices.memory_stats()
    if memory is None:
        return _MAX_COMPILATIONS
    weights = jax.tree.leaves(programs.modules)
    largest = max((math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in weights), default=1)
    free = memory["bytes_limit"] - memory["bytes_in_use"]
    spare = max(min(free // 2, free - reserved_bytes), 0)
    return min(spare // largest, _MAX_COMPILATIONS)
