"""The MoE grouped matmul's Mosaic kernel: lowered and interpreted on a CPU, and run on a GPU."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.pallas_kernels.moe.test_grouped_matmul import operands, through
from tests.support.mosaic import EXECUTE
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.moe.sm90 import mosaic_grouped_matmul
from transom.pallas_kernels.moe.sm90_prefill import mosaic_prefill_matmul

CASES = pytest.mark.parametrize(
    ("tokens", "dtype", "sizes"),
    [
        (1, jnp.bfloat16, (640, 128)),
        (7, np.float16, (64, 64)),
        (300, jnp.bfloat16, (256, 128)),
        (1, FP8, (192, 128)),
        (150, FP8, (256, 128)),
    ],
)
PREFILL_CASES = pytest.mark.parametrize(
    ("dtype", "sizes"), [(jnp.bfloat16, (192, 512)), (np.float16, (64, 192)), (FP8, (256, 64))]
)


def assert_close(actual, expected, dtype):
    atol = 0.05 if dtype == FP8 else 2e-3  # Hopper sums FP8 products in fewer bits than float32 has.
    np.testing.assert_allclose(actual, expected, rtol=2**-11 if dtype == np.float16 else 2**-8, atol=atol)


def multiply(tiles, matrices, grouping):
    return mosaic_grouped_matmul(tiles, matrices, grouping.groups, grouping.used)


def multiply_for_prefill(tiles, matrices, grouping):
    return mosaic_prefill_matmul(tiles, matrices, grouping.groups, grouping.used, cores=3)


@pytest.mark.parametrize("execute", EXECUTE)
@PREFILL_CASES
def test_the_prefill_kernel_matches_the_oracle_to_16_bits(execute, dtype, sizes):
    arrays, expected = operands(0, 300, dtype, sizes)
    assert_close(execute(functools.partial(through, multiply_for_prefill), *arrays), expected, dtype)


@PREFILL_CASES
def test_the_prefill_kernel_lowers_for_cuda(dtype, sizes):
    arrays, _ = operands(0, 300, dtype, sizes)
    assert "mosaic_gpu" in through.trace(multiply_for_prefill, *arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("execute", EXECUTE)
@CASES
def test_it_matches_the_oracle_to_16_bits(execute, tokens, dtype, sizes):
    arrays, expected = operands(0, tokens, dtype, sizes)
    assert_close(execute(functools.partial(through, multiply), *arrays), expected, dtype)


@CASES
def test_it_lowers_for_cuda(tokens, dtype, sizes):
    arrays, _ = operands(0, tokens, dtype, sizes)
    assert "mosaic_gpu" in through.trace(multiply, *arrays).lower(lowering_platforms=("cuda",)).as_text()
