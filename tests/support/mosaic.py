"""Executes Mosaic kernels, in the interpreter or on a GPU. Importing this skips a test module on JAX 0.10."""

import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from transom.pallas_kernels.target import Target, has_mosaic

if not has_mosaic():
    pytest.skip("the Mosaic kernels need a newer JAX", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels import first_use
from transom.pallas_kernels.attention.sm90 import mma_ptx, split_kv

A100 = Target(platform="gpu", device_kind="A100", compute_capability="8.0", core_count=108)


def _by_warp(tile):
    """Divides a tile's keys among the four warps. Like the PTX, it reads FP8's NaN as a number."""
    values = tile[...].astype(jnp.float32).reshape(4, -1, tile.shape[1])
    return jnp.nan_to_num(values, nan=480) if tile.dtype.itemsize == 1 else values


# The interpreter can run neither PTX nor `mma`, nor reshape a ref, so only a GPU checks the real ones.
_WARP_MATMULS = {
    "load_by_key": lambda numbers: numbers[...].reshape(4, -1),
    "multiply_keys": lambda q, tile: jnp.einsum("rd,wkd->wrk", q.astype(jnp.float32), _by_warp(tile)),
    "add_values": lambda acc, weights, tile, dtype: acc + weights.astype(dtype).astype(jnp.float32) @ _by_warp(tile),
}


class _Counters:
    """Stands in for the atomic counters of split-KV, on the host. A counter is known by its indices."""

    def __init__(self):
        self.arrivals = {}

    def open_counter(self, counter):
        def on_host(*place):
            self.arrivals.setdefault(tuple(map(int, place)), 0)

        io_callback(on_host, None, *jax.tree.leaves(counter.transforms))

    def arrive(self, counter, num_splits):
        def on_host(num_splits, *place):
            key = tuple(map(int, place))
            self.arrivals[key] += 1
            return np.bool_(self.arrivals[key] == num_splits and self.arrivals.pop(key))

        return io_callback(on_host, jax.ShapeDtypeStruct((), bool), num_splits, *jax.tree.leaves(counter.transforms))


_COUNTERS = _Counters()  # One for all calls, since a kernel is traced only once.


def _skip_without_interpreter():
    if jax.__version_info__ < (0, 12):
        pytest.skip("this JAX cannot interpret a wgmma whose left operand is in registers")
    if jax.default_backend() != "cpu":
        pytest.skip("the interpreter runs on a CPU, and JAX has a GPU here")


def interpret(attend, *arrays):
    """Calls `attend` with its kernels interpreted on the CPU, and fails on a data race."""
    _skip_without_interpreter()
    # The interpreter only prints a race, and keeps its verdict in a private module.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    counters = mock.patch.multiple(split_kv, open_counter=_COUNTERS.open_counter, arrive=_COUNTERS.arrive)
    _COUNTERS.arrivals.clear()
    params = plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")
    mma = mock.patch.object(plgpu, "mma", lambda acc, a, b: acc + jnp.dot(a, b, preferred_element_type=acc.dtype))
    in_turn = mock.patch.multiple(plgpu, griddepcontrol_wait=tuple, griddepcontrol_launch_dependents=tuple)
    with plgpu.force_gpu_interpret_mode(params), mock.patch.multiple(mma_ptx, **_WARP_MATMULS), mma, counters, in_turn:
        result = jax.block_until_ready(attend(*arrays))
    assert not gpu_callbacks.get_races().races_found
    assert not _COUNTERS.arrivals, "a counter outlived its kernel"
    return result


def run(attend, *arrays):
    return attend(*arrays)


EXECUTE = [interpret, pytest.param(run, marks=pytest.mark.gpu)]


def first_use_failure(execute, monkeypatch, check):
    """Returns how `check(target, device)` fails on a new machine whose kernels run through `execute`, or None."""
    compare = first_use._compare
    first_use._verdict.cache_clear()
    if execute is interpret:
        _skip_without_interpreter()
    with monkeypatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("XDG_CACHE_HOME", folder)
        patch.setattr(first_use, "_compare", lambda *arguments: execute(compare, *arguments))
        return check(A100, jax.devices()[0]).portable_failure
