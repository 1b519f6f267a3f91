"""The delta rule's chunked kernel against the recurrence itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.pallas_kernels.ssm.delta_oracle import PUBLISHED, check_runs, operands
from tests.support.mosaic import EXECUTE
from transom.pallas_kernels.ssm.api import scan
from transom.pallas_kernels.ssm.gated_delta import DeltaSpec, GatedDelta
from transom.pallas_kernels.ssm.recurrence import Runs
from transom.pallas_kernels.target import Target

HOPPER = Target(platform="gpu", device_kind="H100", compute_capability="9.0", core_count=132)
SMALL = DeltaSpec(heads=2, head_dim=64, groups=1, state_size=64, conv_kernel=4)


@functools.partial(jax.jit, static_argnums=0)
def advance(spec, arrays, state, runs):
    return scan(GatedDelta(spec=spec, **arrays), state, runs, HOPPER, longest=None)


def check(spec, run, counts, **options):
    check_runs(spec, functools.partial(run, spec), counts, np.random.default_rng(1), dtype=jnp.bfloat16, **options)


@pytest.mark.parametrize("execute", EXECUTE)
def test_runs_of_chunks_and_a_rest_continue_their_slots_and_touch_no_other(execute):
    check(SMALL, functools.partial(execute, advance), [1, 0, 195, 2, 64])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "counts", "spare"),
    [(PUBLISHED, [1, 300, 63, 129], 1), (SMALL, [70, 1, 64] * 10, 1), (SMALL, [3, 5], 1), (SMALL, [64, 1984], 0)],
    ids=["published", "more runs than lanes", "no chunk", "to the last token"],
)
def test_other_sizes(spec, counts, spare):
    check(spec, advance, counts, spare=spare)


def test_it_lowers_for_cuda():
    runs = Runs(*np.zeros((3, 2), np.int32), np.zeros(2, bool))
    arrays = operands(PUBLISHED, 128, np.random.default_rng(0), jnp.bfloat16)
    text = advance.trace(PUBLISHED, arrays, PUBLISHED.allocate(2), runs).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2
