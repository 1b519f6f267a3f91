"""The portable grouped matmul: interpreted on a CPU, and run on a GPU."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.pallas_kernels.moe.test_grouped_matmul import operands, through
from tests.support.mosaic import A100, EXECUTE, first_use_failure
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.moe import portable
from transom.pallas_kernels.moe.api import MOE
from transom.pallas_kernels.moe.check import checked
from transom.pallas_kernels.moe.problem import GroupedProblem

CASES = pytest.mark.parametrize(
    ("tokens", "dtype", "sizes"),
    [
        (1, jnp.bfloat16, (768, 128)),
        (7, np.float16, (64, 64)),
        (70, jnp.bfloat16, (192, 192)),
        (300, jnp.bfloat16, (128, 256)),
        (1, FP8, (384, 128)),
        (150, FP8, (128, 128)),
    ],
)


def multiply(tiles, matrices, grouping):
    return portable.portable_grouped_matmul(tiles, matrices, grouping.groups, grouping.used)


@pytest.mark.parametrize("execute", EXECUTE)
@CASES
def test_it_matches_the_oracle(execute, tokens, dtype, sizes):
    arrays, expected = operands(0, tokens, dtype, sizes)
    np.testing.assert_allclose(execute(functools.partial(through, multiply), *arrays), expected, rtol=0, atol=2e-3)


@CASES
def test_it_lowers_for_cuda(tokens, dtype, sizes):
    arrays, _ = operands(0, tokens, dtype, sizes)
    assert "mosaic_gpu" in through.trace(multiply, *arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, FP8])
def test_the_first_use_check_passes_the_kernel_and_catches_a_broken_one(execute, dtype, monkeypatch):
    problem, real = (
        GroupedProblem(tokens=8, dtype=np.dtype(dtype), matrix_shape=(64, 64)),
        portable.portable_grouped_matmul,
    )
    assert A100.choose(MOE, problem).backend == "portable"
    assert first_use_failure(execute, monkeypatch, lambda *where: checked(*where, [problem])) is None
    monkeypatch.setattr(portable, "portable_grouped_matmul", lambda x, w, groups, used: real(x, w, 0 * groups, used))
    assert "the experts' matmul" in first_use_failure(execute, monkeypatch, lambda *where: checked(*where, [problem]))
