"""`paged_attention` on each backend against the dense oracle, its argument checks, and the choice of its backend."""

import dataclasses
import functools
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pallas_kernels.attention.cases import CASES, FP8, XLA_ONLY_CASES, Case
from transom.pallas_kernels import ScaledPages, paged_attention, target
from transom.pallas_kernels.attention.api import ATTENTION
from transom.pallas_kernels.attention.problem import Problem
from transom.pallas_kernels.kv_write.api import KV_WRITE
from transom.pallas_kernels.target import Target

BACKENDS = ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)]
BACKENDS += [pytest.param("portable", marks=pytest.mark.gpu("portable"))]
attend = functools.partial(paged_attention, return_lse=True)


def check(case, **options):
    arrays, keywords, expected = case.build()
    case.check(jax.jit(functools.partial(attend, **keywords, **options))(*arrays), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(name, backend):
    check(CASES[name], backend=backend)


@pytest.mark.parametrize("name", XLA_ONLY_CASES)
def test_auto_serves_what_mosaic_cannot(name):
    check(XLA_ONLY_CASES[name])


@settings(max_examples=12)
@given(
    rows=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 40)), min_size=1, max_size=5),
    window=st.none() | st.integers(1, 40),
    page_size=st.sampled_from([1, 3, 16]),
    features=st.fixed_dictionaries({"sinks": st.booleans(), "alibi": st.booleans(), "tree_words": st.integers(0, 2)}),
    sink_tokens=st.integers(0, 5),
)
def test_any_ragged_batch_matches_the_oracle(rows, window, page_size, features, sink_tokens):
    stem = sink_tokens if features["tree_words"] else 0
    kv_lens, q_lens = tuple(stem + cached + new for cached, new in rows), tuple(new for _, new in rows)
    features |= {"window": window, "sink_tokens": sink_tokens if window else 0}
    check(Case(kv_lens, q_lens, head_dim=8, page_size=page_size, dtype="float32", padding=1, **features))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_diverged_sequence_does_not_touch_its_neighbours(backend):
    case = Case((40, 40, 40))
    (q, k, v, table, lens), _, expected = case.build()
    k, v = (pool.at[table[1, 0]].set(jnp.nan) for pool in (k, v))
    result = attend(q.at[1].set(jnp.nan), k, v, table, lens, backend=backend)
    case.check(*([part[::2] for part in each] for each in (result, expected)))
    assert np.isnan(result[0][1]).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_table_may_be_an_unaligned_slice(backend):
    case = Case((1000, 3))
    (q, k, v, table, lens), _, expected = case.build()
    assert table.nbytes % 256 == 0  # XLA then passes the slice without copying it.

    @jax.jit
    def unpack_and_attend(q, k, v, packed):
        return attend(q, k, v, packed[2:].reshape(table.shape), packed[:2], backend=backend)

    case.check(unpack_and_attend(q, k, v, jnp.concatenate([lens, table.ravel()])), expected)


@pytest.mark.parametrize(("kv_dtype", "bits"), [(None, jnp.uint16), (FP8, jnp.uint8)])
def test_unsigned_pages_hold_the_bits_of_floats(kv_dtype, bits):
    case = Case((40, 7), kv_dtype=kv_dtype, fixed_scales=bool(kv_dtype))
    (q, k, v, *rest), keywords, expected = case.build()
    case.check(attend(q, k.view(bits), v.view(bits), *rest, **keywords), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_fp8_result_is_scaled_and_saturates(backend):
    arrays, _, (right, _) = Case((40, 7)).build()
    out = paged_attention(*arrays, out_scale=0.002, backend=backend)
    assert out.dtype == FP8
    assert (np.abs(right) > 0.002 * 500).any()
    np.testing.assert_allclose(np.asarray(out).astype(float), (right / 0.002).clip(-448, 448), rtol=0.07, atol=5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_64_bit_mode_changes_nothing(backend):
    with jax.enable_x64():
        check(CASES["everything"], backend=backend)
        check(XLA_ONLY_CASES["tree"])


def test_a_batch_of_no_sequences_gives_zeros():
    pages, none = jnp.ones((4, 1, 4, 8)), np.zeros(0, int)
    options = {"window": 2, "sink_tokens": 1, "alibi_slopes": [1.0]}
    out = paged_attention(jnp.ones((2, 1, 8)), pages, pages, np.zeros((0, 3), int), none, np.zeros(1, int), **options)
    np.testing.assert_array_equal(out, np.zeros((2, 1, 8)))


def test_xla_needs_no_memory_for_the_width_of_the_table():
    def scratch_bytes(max_pages):
        pool = jax.ShapeDtypeStruct((max_pages, 2, 16, 64), jnp.float32)
        args = jnp.ones((4, 8, 64)), pool, pool, jnp.zeros((4, max_pages), int), jnp.ones(4, int)
        return jax.jit(paged_attention).lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(16384) < 1.5 * scratch_bytes(64)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["xla", "mosaic"])
def test_pages_beyond_two_to_the_31_elements(backend):
    case = Case((700, 33), kv_heads=8, head_dim=128)
    (q, k, v, table, lens), _, expected = case.build()
    first = 2**31 // k[0].size + 5
    k, v = (jnp.pad(pool, ((first, 0), (0, 0), (0, 0), (0, 0)), constant_values=jnp.nan) for pool in (k, v))
    assert k.size > 2**31
    case.check(attend(q, k, v, table + first, lens, backend=backend), expected)


def test_a_gradient_is_refused():
    (q, *rest), *_ = Case((5,), dtype="float32").build()
    with pytest.raises(TypeError, match="has no gradient"):
        jax.grad(lambda q: paged_attention(q, *rest).sum())(q)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((2, 64), np.float32)}, "q must be"),
        ({"q": np.ones((2, 3, 64), np.float32)}, "3 query heads are not a multiple of 2"),
        ({"q": np.ones((3, 8, 64), np.float32)}, "3 tokens for 2 sequences"),
        ({"q": np.ones((2, 8, 32), np.float32)}, "k_pages must be"),
        ({"q": np.ones((2, 8, 64), np.int32)}, "q must be float32"),
        ({"v_pages": np.ones((1, 2, 16, 64), np.float32)}, "v_pages is float32"),
        ({"kv_lens": np.ones(3, int)}, "kv_lens must have shape"),
        ({"kv_lens": np.ones(2)}, "kv_lens must hold integers"),
        ({"cu_q_lens": np.ones(2, int)}, "cu_q_lens must have shape"),
        ({"window": 0}, "window must be"),
        ({"soft_cap": 0.0}, "soft_cap must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"backend": "triton"}, "unknown attention backend 'triton'"),
        ({"backend": "mosaic", "q": np.ones((2, 8, 64), np.float32)}, '"mosaic" cannot run'),
        ({"causal": False, "window": 3}, "window needs causal attention"),
        ({"sink_tokens": 4}, "sink_tokens needs a window"),
        ({"sink_q": np.ones((2, 8, 64))}, "sink_q needs sink_tokens"),
        ({"sinks": np.ones(2)}, r"sinks must have shape \(8,\)"),
        ({"tree_mask": np.ones(2, np.uint32)}, r"tree_mask must be uint32\[2, words\]"),
        ({"k_scale": np.ones(2)}, "k_scale must be one number"),
        ({"out_scale": 0}, "out_scale must be positive"),
        (
            dict.fromkeys(("k_pages", "v_pages"), ScaledPages(np.ones((4, 2, 16, 64), np.int8), np.ones(4))),
            r"k_pages.scales must be float32\[4, 2, 16\]",
        ),
    ],
)
def test_bad_arguments_are_named(change, message):
    arrays, *_ = Case((5, 9)).build()
    arguments = dict(zip(("q", "k_pages", "v_pages", "page_table", "kv_lens"), arrays, strict=True))
    with pytest.raises(ValueError, match=message):
        paged_attention(**arguments | change)


HALF = np.dtype("float16")
PROBLEM = Problem(dtype=HALF, kv_dtype=HALF, head_dim=64, page_size=16, kv_heads=1, group=3)


def gpu(capability):
    return types.SimpleNamespace(compute_capability=capability, device_kind="some GPU", platform="gpu")


@pytest.mark.parametrize(
    ("capability", "new_jax", "change", "reason"),
    [
        ("9.0", True, {}, None),
        ("7.5", True, {}, "needs a"),
        ("gfx942", True, {}, "needs a"),
        ("9.0", False, {}, "needs JAX 0.11.2"),
        ("9.0", True, {"dtype": np.dtype("float32")}, "not float32"),
        ("9.0", True, {"kv_dtype": np.dtype("float32")}, "not float32"),
        ("9.0", True, {"head_dim": 384}, "not 384"),
        ("9.0", True, {"page_size": 4}, "not 4"),
        ("9.0", True, {"kv_dtype": np.dtype("int8"), "scaled": True}, "multiples of 32 tokens, not 16"),
        ("9.0", True, {"group": 71}, "not 71"),
    ],
)
def test_the_dispatcher_says_why_once(monkeypatch, caplog, capability, new_jax, change, reason):
    monkeypatch.undo()  # Of `_quiet_fallbacks`.
    monkeypatch.setattr(target, "has_mosaic", lambda: new_jax)
    target.log_fallback.cache_clear()
    problem, device = dataclasses.replace(PROBLEM, **change), gpu(capability)
    [choice] = {Target.of(device).choose(ATTENTION, problem) for _ in range(2)}
    assert choice.backend == ("xla" if reason else "mosaic")
    assert [(record.levelno, reason in record.message) for record in caplog.records] == (
        [(logging.WARNING, True)] if reason else []
    )
    if reason:
        assert reason in choice.reason
        with pytest.raises(ValueError, match=reason):
            Target.of(device, "mosaic").choose(ATTENTION, problem)


def test_heads_of_512_decode_in_the_portable_kernel_and_prefill_in_xla(monkeypatch):
    monkeypatch.setattr(target, "has_mosaic", lambda: True)
    problems = (dataclasses.replace(PROBLEM, head_dim=512, ragged=ragged) for ragged in (False, True))
    assert [Target.of(gpu("9.0")).choose(ATTENTION, problem).backend for problem in problems] == ["portable", "xla"]


@pytest.mark.parametrize(("capability", "backend"), [("8.0", "auto"), ("12.0", "auto"), ("9.0", "portable")])
def test_other_cards_get_the_portable_kernel_and_no_warning(monkeypatch, caplog, capability, backend):
    monkeypatch.undo()  # Of `_quiet_fallbacks`.
    monkeypatch.setattr(target, "has_mosaic", lambda: True)
    card = Target.of(gpu(capability), backend)
    assert [card.choose(operation, PROBLEM).backend for operation in (ATTENTION, KV_WRITE)] == ["portable", "xla"]
    assert not caplog.records
    with pytest.raises(ValueError, match=r'"portable" cannot run: .* not 384'):
        dataclasses.replace(card, backend="portable").choose(ATTENTION, dataclasses.replace(PROBLEM, head_dim=384))
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        Target.of(gpu("8.9"), "mosaic").choose(ATTENTION, PROBLEM)
