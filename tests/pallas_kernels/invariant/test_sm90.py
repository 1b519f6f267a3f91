"""Hopper's batch-invariant kernels: against float64 in the interpreter and on a GPU, and bit for bit on a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.pallas_kernels.attention.cases import CASES
from tests.support.mosaic import EXECUTE
from transom.pallas_kernels import paged_attention
from transom.pallas_kernels.invariant.sm90_matmul import mosaic_invariant_matmul
from transom.pallas_kernels.moe.api import Grouping, grouped_matmul
from transom.pallas_kernels.norm.sm90 import mosaic_rms_norm
from transom.pallas_kernels.target import Target
from transom.pallas_kernels.training_attention.api import Operands, training_attention

HOPPER = Target(platform="gpu", device_kind="H100", compute_capability="9.0", core_count=132, batch_invariant=True)
BFLOAT16, FLOAT32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(BFLOAT16)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize(
    ("tokens", "sizes", "transposed", "dtype"),
    [(3, (1024, 128), False, BFLOAT16), (140, (128, 320), True, FLOAT32), (64, (64, 192), False, BFLOAT16)],
)
def test_the_matmul_matches_the_oracle(execute, tokens, sizes, transposed, dtype):
    x, weight = normal(tokens, sizes[0]), normal(*sizes)
    multiply = functools.partial(mosaic_invariant_matmul, transposed=transposed, dtype=dtype, cores=3)
    result = execute(multiply, x, weight.T if transposed else weight)
    assert result.dtype == dtype
    expected = np.float64(x) @ np.float64(weight)
    np.testing.assert_allclose(np.float64(result), expected, rtol=2**-8 if dtype == BFLOAT16 else 0, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(4096, 1536), (2048, 6144), (1024, 15360)])
def test_no_number_of_tokens_changes_a_bit_of_the_matmul(sizes):
    x, weight = normal(4100, sizes[0]), jnp.asarray(normal(*sizes))
    multiply = functools.partial(mosaic_invariant_matmul, transposed=False, dtype=FLOAT32, cores=132)
    whole = np.asarray(multiply(x, weight))
    np.testing.assert_allclose(whole[-9:], np.float64(x[-9:]) @ np.float64(weight), atol=0.01)
    for count in (1, 64, 200):
        np.testing.assert_array_equal(multiply(x[-count:], weight), whole[-count:])


@pytest.mark.gpu
def test_both_kernels_give_an_expert_the_same_bits():
    x, matrices = normal(600, 1024), normal(4, 1024, 512)
    chosen = np.arange(600)[:, None] % 4

    @jax.jit
    def multiply(x, matrices, chosen):
        grouping = Grouping.of(chosen, 4)
        return grouping.scatter(grouped_matmul(grouping.gather(x), matrices, grouping, HOPPER))

    whole = multiply(x, matrices, chosen)
    for count in (1, 100):
        np.testing.assert_array_equal(multiply(x[:count], matrices, chosen[:count]), whole[:count])


@pytest.mark.parametrize("execute", EXECUTE)
def test_the_norm_matches_the_oracle(execute):
    x, gain = normal(3, 640), normal(640)
    result = execute(functools.partial(mosaic_rms_norm, eps=0.5, offset=1.0), x, gain)
    x, gain = np.float64(x), np.float64(gain)
    expected = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 0.5) * (gain + 1)
    np.testing.assert_allclose(np.float64(result), expected, rtol=2**-8)


@pytest.mark.parametrize("execute", EXECUTE)
def test_attention_at_absolute_positions_matches_the_oracle(execute):
    case = dataclasses.replace(CASES["window-and-cap"], page_size=16)
    arrays, keywords, expected = case.build()
    offsets = 16 * np.arange(1, len(case.kv_lens) + 1, dtype=np.int32)
    attend = functools.partial(paged_attention, return_lse=True, position_offsets=offsets, backend=HOPPER, **keywords)
    case.check(execute(jax.jit(attend), *arrays), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "window", "page_size"), [(128, None, 64), (256, 300, 16), (64, 300, 48)])
def test_decoding_behind_dropped_pages_has_the_bits_of_a_packed_row(head_dim, window, page_size):
    length, dropped = 960, 0 if window is None else 3 * page_size
    q, k, v = normal(length, 8, head_dim), normal(length, 2, head_dim), -normal(length + 1, 2, head_dim)[1:]
    row = [np.concatenate([np.full_like(x[:13], np.nan), x])[None] for x in (q, k, v)]
    positions = np.r_[:13, :length].astype(np.int32)[None]
    expected = jax.jit(functools.partial(training_attention, target=HOPPER, window=window))(Operands(*row, positions))
    assert np.isfinite(expected[0, 13:]).all()

    pages = [x[dropped:].reshape(-1, page_size, 2, head_dim).swapaxes(1, 2) for x in (k, v)]
    tokens = np.arange(460, length)  # Each is the last of a sequence of its own.
    table = np.tile(np.arange(len(pages[0])), (len(tokens), 1))
    attend = jax.jit(functools.partial(paged_attention, window=window, backend=HOPPER))
    decoded = attend(q[tokens], *pages, table, tokens + 1 - dropped, position_offsets=np.full(len(tokens), dropped))
    np.testing.assert_array_equal(decoded, expected[0, 13 + tokens])
