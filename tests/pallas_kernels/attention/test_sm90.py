"""The Mosaic kernel at chosen tile settings: lowered and interpreted on a CPU, and run on a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.pallas_kernels.attention.cases import CASES, FP8, Case
from tests.support.mosaic import EXECUTE, interpret
from transom.pallas_kernels import ScaledPages, paged_attention
from transom.pallas_kernels.attention import api
from transom.pallas_kernels.attention.schedule import plan_schedule
from transom.pallas_kernels.attention.sm90 import kernel as sm90
from transom.pallas_kernels.attention.tiles import mosaic_tiles
from transom.pallas_kernels.target import Target


@pytest.fixture
def kernel(monkeypatch):
    """Makes `paged_attention` for a card of 8 cores, with some tile settings changed."""

    def make(keywords, **changes):
        monkeypatch.setattr(Target, "sm90_obstacle", None)
        monkeypatch.setattr(api, "tuned_tiles", lambda _, p, device: dataclasses.replace(mosaic_tiles(p, 8), **changes))
        return jax.jit(functools.partial(paged_attention, **keywords, return_lse=True, backend="mosaic"))

    return make


@pytest.mark.parametrize("name", CASES)
def test_lowers_for_cuda(kernel, name):
    arrays, keywords, _ = CASES[name].build()
    assert "mosaic_gpu" in kernel(keywords).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


def test_lowers_in_64_bit_mode(kernel):
    arrays, keywords, _ = CASES["everything"].build()
    with jax.enable_x64():
        assert "mosaic_gpu" in kernel(keywords).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_interpreted_matches_the_oracle(kernel, name):
    """The interpreter refuses a page id outside the pool, so this also shows that no dead page is loaded."""
    arrays, keywords, expected = CASES[name].build()
    CASES[name].check(interpret(kernel(keywords), *arrays), expected)


@pytest.mark.parametrize("execute", EXECUTE)
def test_each_call_uses_its_own_number_of_splits(kernel, execute):
    case = Case((63, 64, 65, 400), kv_heads=1)
    arrays, keywords, expected = case.build()
    for splits in (2, 5, 3, 4, 1):
        case.check(execute(kernel(keywords, size=64, stages=2, splits=splits), *arrays), expected)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize(("q_lens", "warpgroups"), [(None, 1), ((20, 3), 2)])
def test_the_splits_may_run_in_any_order(kernel, execute, monkeypatch, q_lens, warpgroups):
    def backwards(*args):
        schedule = plan_schedule(*args)
        return schedule._replace(items=jax.tree.map(jnp.flip, schedule.items))

    if execute is interpret and warpgroups > 1:
        pytest.skip("the race detector does not know that the counter orders these thread blocks")
    case = Case((300, 130), q_lens, kv_heads=1)
    arrays, keywords, expected = case.build()
    settings = {"size": 64, "stages": 2, "splits": 6, "warpgroups": warpgroups}
    in_order = execute(kernel(keywords, **settings), *arrays)
    monkeypatch.setattr(sm90, "plan_schedule", backwards)
    untraced = functools.partial(sm90.mosaic_attention.__wrapped__)
    monkeypatch.setattr(sm90, "mosaic_attention", jax.jit(untraced, static_argnames=("options", "tiles")))
    result = execute(kernel(keywords, **settings), *arrays)
    case.check(result, expected)
    np.testing.assert_array_equal(result[0], in_order[0])


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_warpgroups_share_more_tiles_than_there_are_stages(kernel, execute, kv_dtype):
    case = Case((330, 3), (40, 3), kv_heads=1, page_size=64, kv_dtype=kv_dtype, tree_words=2)
    arrays, keywords, expected = case.build()
    case.check(execute(kernel(keywords, size=64, stages=2, splits=1, warpgroups=2), *arrays), expected)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("kv_dtype", ["bfloat16", FP8, "int8"])
def test_a_sink_counts_once_however_many_splits_are_empty(kernel, execute, kv_dtype):
    pages = jnp.ones((1, 1, 32, 64), kv_dtype)
    pages = pages if kv_dtype == "bfloat16" else ScaledPages(pages * 4, jnp.full((1, 1, 32), 0.25))
    arrays = jnp.zeros((1, 1, 64), jnp.bfloat16), pages, pages, jnp.array([[0]]), jnp.array([20])
    for splits in (1, 2, 4, 8):
        out, _ = execute(kernel({"window": 3, "sinks": np.zeros(1)}, splits=splits), *arrays)
        np.testing.assert_allclose(out.astype(jnp.float32), 0.75, atol=0.004)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("q_lens", [None, (1, 2)])
@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2.0**-30), ("bfloat16", 2.0**30), ("float16", 2.0**-9)])
def test_fp8_scales_keep_the_range_of_the_queries_dtype(kernel, execute, q_lens, dtype, size):
    case = Case((9, 600), q_lens, kv_heads=1, page_size=32, kv_dtype=FP8, dtype=dtype, scale=0.02)
    (q, k, v, *rows), keywords, (out, lse) = case.build()
    k, v = (ScaledPages(pages.values, pages.scales * size) for pages in (k, v))
    case.check(execute(kernel(keywords), q / size, k, v, *rows), (out * size, lse))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kv_dtype", [FP8, "int8"])
def test_every_8_bit_number_is_dequantised_exactly(kernel, dtype, kv_dtype):
    """A sequence has one key. Its result is that key's value, and its log-sum-exp one of that key's elements."""
    numbers = np.nan_to_num(np.arange(256, dtype=np.uint8).view(kv_dtype).astype(np.float32))
    vectors = np.stack([np.roll(numbers, shift)[:64] for shift in range(256)])
    pages = jnp.array(np.repeat(vectors[:, None, None], 16, axis=2), kv_dtype)
    q = jnp.tile(jnp.eye(8, 64, dtype=dtype), (256, 1, 1))
    out, lse = kernel({"scale": 1.0})(q, pages, pages, jnp.arange(256)[:, None], jnp.ones(256, int))
    np.testing.assert_array_equal(np.asarray(out, np.float32), np.repeat(vectors[:, None], 8, axis=1))
    np.testing.assert_allclose(lse, vectors[:, :8], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_scale_need_not_be_positive(kernel, execute, scale):
    case = Case((9, 150), kv_heads=1, scale=scale)
    arrays, keywords, expected = case.build()
    case.check(execute(kernel(keywords), *arrays), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("pages", [{"page_size": 16}, {"page_size": 128}, {"page_size": 32, "kv_dtype": "int8"}])
def test_repeated_runs_of_a_full_card_agree_to_the_bit(kernel, pages):
    case = Case(tuple(range(1, 1200, 9)), kv_heads=4, group=2, head_dim=128, window=900, **pages)
    arrays, keywords, expected = case.build()
    attend = kernel(keywords, size=64, stages=3, splits=1)
    first = attend(*arrays)
    case.check(first, expected)
    assert all((attend(*arrays)[0] == first[0]).all() for _ in range(50))


@pytest.mark.gpu
def test_a_merge_never_reads_the_splits_of_an_earlier_call(kernel):
    """There are more thread blocks than cores, and calls with different data reuse the same memory."""
    case = Case((9000, 5, 0, 2500), kv_heads=4, group=2)
    (one, keywords, expected), (other, _, _) = case.build(), case.build(seed=1)
    attend = kernel(keywords, size=64, splits=128)
    first = attend(*one)
    case.check(first, expected)
    for _ in range(100):
        jax.block_until_ready(attend(*other))
        assert (attend(*one)[0] == first[0]).all()
