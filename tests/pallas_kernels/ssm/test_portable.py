"""The delta rule's kernel against the recurrence itself."""

import functools

import jax
import numpy as np
import pytest

from tests.pallas_kernels.ssm.delta_oracle import PUBLISHED, check_runs, operands
from tests.support.mosaic import A100, EXECUTE, first_use_failure
from transom.pallas_kernels.ssm import portable
from transom.pallas_kernels.ssm.api import checked, scan, scan_drafts
from transom.pallas_kernels.ssm.gated_delta import DeltaSpec, GatedDelta
from transom.pallas_kernels.ssm.recurrence import Runs

SMALL = DeltaSpec(heads=4, head_dim=64, groups=2, state_size=32, conv_kernel=4)


def kernel(spec, longest, accepted=None):
    def advance(arrays, state, runs):
        arguments = GatedDelta(spec=spec, **arrays), state, runs, A100
        if accepted is None:
            return scan(*arguments, longest=longest)
        accept, y = scan_drafts(*arguments, longest=longest)
        return accept(np.int32(accepted)), y

    return jax.jit(advance)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize(
    ("counts", "accepted"), [([1, 0, 1, 1], None), ([3, 1, 0], None), ([2, 4, 2], [0, 1, 2]), ([1, 18], None)]
)
def test_runs_continue_their_slots_and_touch_no_other(execute, counts, accepted):
    advance = functools.partial(execute, kernel(SMALL, max(counts) if max(counts) < 8 else None, accepted))
    check_runs(SMALL, advance, counts, np.random.default_rng(1), accepted)


@pytest.mark.parametrize("execute", EXECUTE)
def test_the_first_use_check_passes_the_kernel_and_catches_a_broken_one(execute, monkeypatch):
    spec, real = DeltaSpec(heads=1, head_dim=32, groups=1, state_size=32, conv_kernel=4), portable.portable_delta

    def check(fault):
        def attend(states, tokens, runs, **options):
            return real(states, tokens, fault(runs), **options)

        monkeypatch.setattr(portable, "portable_delta", attend)
        return first_use_failure(execute, monkeypatch, lambda *where: checked(*where, [spec]))

    assert check(lambda runs: runs) is None
    assert "the delta rule in decoding differs" in check(lambda runs: runs._replace(fresh=~runs.fresh))


@pytest.mark.gpu
def test_a_run_that_ends_with_the_last_token_reads_nothing_past_it():
    check_runs(SMALL, kernel(SMALL, None), [5, 500, 7], np.random.default_rng(0), spare=0)


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [1, 4, None])
def test_the_published_sizes(longest):
    rng = np.random.default_rng(0)
    check_runs(PUBLISHED, kernel(PUBLISHED, longest), rng.integers((longest or 70) + 1, size=12), rng)


@pytest.mark.parametrize(("longest", "accepted"), [(1, None), (4, [1, 2]), (None, None)])
@pytest.mark.parametrize("spec", [PUBLISHED, SMALL], ids=["published", "small"])
def test_it_lowers_for_cuda(spec, longest, accepted):
    runs = Runs(*np.zeros((3, 2), np.int32), np.zeros(2, bool))
    traced = kernel(spec, longest, accepted).trace(operands(spec, 8, np.random.default_rng(0)), spec.allocate(2), runs)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == (2 if accepted else 1)
