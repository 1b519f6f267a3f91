"""The portable kernel, lowered and interpreted on a CPU and run on any recent GPU, and its check on first use."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.pallas_kernels.attention.cases import CASES, FP8, Case
from tests.support.mosaic import interpret, run
from transom.pallas_kernels import first_use, paged_attention
from transom.pallas_kernels.attention import api
from transom.pallas_kernels.attention.check import checked
from transom.pallas_kernels.attention.portable import kernel as portable
from transom.pallas_kernels.attention.problem import Problem
from transom.pallas_kernels.attention.tiles import candidate_tiles, portable_tiles
from transom.pallas_kernels.target import Target

A100 = Target(platform="gpu", device_kind="A100", compute_capability="8.0", core_count=4)
EXECUTE = [interpret, pytest.param(run, marks=pytest.mark.gpu("portable"))]
LAYER = {"dtype": np.dtype(jnp.bfloat16), "kv_dtype": np.dtype(jnp.bfloat16), "head_dim": 64, "page_size": 32}
LAYER |= {"kv_heads": 1, "group": 2}


@pytest.fixture
def kernel(monkeypatch):
    """Makes `paged_attention` for a small Ampere card, with some tile settings changed."""

    def make(keywords, **changes):
        monkeypatch.setattr(api, "tuned_tiles", lambda _, p, t: dataclasses.replace(portable_tiles(p, t), **changes))
        return jax.jit(functools.partial(paged_attention, **keywords, return_lse=True, backend=A100))

    return make


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_interpreted_matches_the_oracle(kernel, name):
    arrays, keywords, expected = CASES[name].build()
    CASES[name].check(interpret(kernel(keywords), *arrays), expected)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("changes", [{"size": 32, "rows": 32, "splits": 64}, {"size": 128, "rows": 64, "splits": 1}])
def test_other_tiles(kernel, execute, changes):
    case = Case((400, 3, 0, 40), (9, 3, 0, 20), kv_heads=1, group=3, sinks=True, padding=2)
    arrays, keywords, expected = case.build()
    case.check(execute(kernel(keywords, **changes), *arrays), expected)


@pytest.mark.parametrize("execute", EXECUTE)
def test_heads_of_512(kernel, execute):
    case = Case((70, 9), (3, 1), kv_heads=1, group=8, head_dim=512, tree_words=1)
    arrays, keywords, expected = case.build()
    case.check(execute(kernel(keywords), *arrays), expected)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("kv_dtype", [FP8, "int8"])
def test_every_8_bit_number_is_dequantised_exactly(kernel, execute, kv_dtype):
    numbers = np.nan_to_num(np.arange(256, dtype=np.uint8).view(kv_dtype).astype(np.float32))
    pages = jnp.array(np.broadcast_to(numbers, (1, 1, 16, 256)), kv_dtype)
    out, _ = execute(kernel({}), jnp.zeros((1, 1, 256), jnp.float16), pages, pages, jnp.array([[0]]), jnp.array([1]))
    np.testing.assert_array_equal(np.float32(out[0, 0]), numbers)


def test_the_tuner_has_candidates_with_the_default_first():
    problem = Problem(**LAYER, seqs=4, max_keys=4096)
    first, *others = candidate_tiles("portable", problem, A100)
    assert first == portable_tiles(problem, A100)
    assert {tiles.size for tiles in others} == {32, 64, 128}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Returns a function that runs the check as a new process would, with `attend` as the kernel."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def in_new_process(attend, **layer):
        first_use._verdict.cache_clear()
        problem = Problem(**LAYER | layer)
        with mock.patch.object(portable, "portable_attention", attend):
            return checked(A100, jax.devices()[0], [problem]).choose(api.ATTENTION, problem)

    return in_new_process


def right_kernel(operands, real=portable.portable_attention, **settings):
    execute = interpret if jax.default_backend() == "cpu" else run
    return execute(functools.partial(real, **settings), operands)


needs_interpreter = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="this JAX's interpreter is too old")


@needs_interpreter
@pytest.mark.parametrize("layer", [{}, {"kv_dtype": np.dtype(np.int8), "scaled": True}, {"kv_dtype": np.dtype(FP8)}])
def test_a_right_kernel_passes_and_is_not_checked_again(check, layer):
    assert check(right_kernel, **layer).backend == "portable"
    assert check(mock.Mock(side_effect=AssertionError), **layer).backend == "portable"


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["skips", "page_table", "alibi_slopes"])
def test_a_broken_kernel_is_caught_and_remembered(check, fault):
    def broken(operands, **settings):
        return right_kernel(
            operands._replace(**{fault: jax.tree.map(jnp.zeros_like, getattr(operands, fault))}), **settings
        )

    with mock.patch("transom.pallas_kernels.target.log_fallback") as log:
        choice = check(broken)
    assert choice.backend == "xla"
    assert "failed its check on A100" in choice.reason
    log.assert_called_once_with(choice.reason, costly=True)
    assert check(right_kernel) == choice


@needs_interpreter
def test_a_kernel_that_raises_is_tried_again_by_the_next_process(check):
    assert "RuntimeError: out of memory" in check(mock.Mock(side_effect=RuntimeError("out of memory"))).reason
    assert check(right_kernel).backend == "portable"
