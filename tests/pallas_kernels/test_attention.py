import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pallas_kernels.cases import DECODE_CASES, XLA_ONLY_CASES, Case
from transom.pallas_kernels import dispatch, paged_attention

BACKENDS = ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", DECODE_CASES)
def test_decode_matches_the_oracle(name, backend):
    case = DECODE_CASES[name]
    arrays, expected = case.build()
    case.check(paged_attention(*arrays, **case.options, backend=backend), expected)


@pytest.mark.parametrize("name", XLA_ONLY_CASES)
def test_auto_serves_what_mosaic_cannot(name):
    case = XLA_ONLY_CASES[name]
    arrays, expected = case.build()
    case.check(paged_attention(*arrays, **case.options), expected)


@settings(max_examples=12)
@given(
    rows=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 40)), min_size=1, max_size=5),
    window=st.none() | st.integers(1, 40),
    page_size=st.sampled_from([1, 3, 16]),
)
def test_any_ragged_batch_matches_the_oracle(rows, window, page_size):
    kv_lens, q_lens = tuple(cached + new for cached, new in rows), tuple(new for _, new in rows)
    case = Case(kv_lens, q_lens, head_dim=8, page_size=page_size, dtype="float32", window=window, padding=1)
    arrays, expected = case.build()
    case.check(paged_attention(*arrays, window=window), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_diverged_sequence_does_not_touch_its_neighbours(backend):
    case = Case((40, 40, 40))
    (q, k, v, table, lens), expected = case.build()
    k, v = (pool.at[table[1, 0]].set(jnp.nan) for pool in (k, v))
    out = paged_attention(q.at[1].set(jnp.nan), k, v, table, lens, backend=backend)
    case.check(out[::2], expected[::2])
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_table_may_be_an_unaligned_slice(backend):
    case = Case((1000, 3))
    (q, k, v, table, lens), expected = case.build()
    assert table.nbytes % 256 == 0  # XLA then passes the slice without copying it.

    @jax.jit
    def attend(q, k, v, packed):
        return paged_attention(q, k, v, packed[2:].reshape(table.shape), packed[:2], backend=backend)

    case.check(attend(q, k, v, jnp.concatenate([lens, table.ravel()])), expected)


def test_uint16_pages_hold_bfloat16():
    case = Case((40, 7))
    (q, k, v, *rest), expected = case.build()
    case.check(paged_attention(q, k.view(jnp.uint16), v.view(jnp.uint16), *rest), expected)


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
    (q, k, v, table, lens), expected = case.build()
    first = 2**31 // k[0].size + 5
    k, v = (jnp.pad(pool, ((first, 0), (0, 0), (0, 0), (0, 0)), constant_values=jnp.nan) for pool in (k, v))
    assert k.size > 2**31
    case.check(paged_attention(q, k, v, table + first, lens, backend=backend), expected)


def test_a_gradient_is_refused():
    (q, *rest), _ = Case((5,), dtype="float32").build()
    with pytest.raises(TypeError, match="has no gradient"):
        jax.grad(lambda q: paged_attention(q, *rest).sum())(q)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((2, 64), np.float32)}, "q must be"),
        ({"q": np.ones((2, 3, 64), np.float32)}, "3 query heads are not a multiple of 2"),
        ({"q": np.ones((3, 8, 64), np.float32)}, "3 queries for 2 sequences"),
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
        ({"backend": "mosaic", "cu_q_lens": np.arange(3)}, '"mosaic" cannot run'),
    ],
)
def test_bad_arguments_are_named(change, message):
    arrays, _ = Case((5, 9)).build()
    arguments = dict(zip(("q", "k_pages", "v_pages", "page_table", "kv_lens"), arrays, strict=True))
    with pytest.raises(ValueError, match=message):
        paged_attention(**arguments | change)


@pytest.mark.parametrize(
    ("capability", "new_jax", "change", "reason"),
    [
        ("9.0", True, {}, None),
        ("8.0", True, {}, "needs a Hopper GPU"),
        ("9.0", False, {}, "needs JAX 0.11.2"),
        ("9.0", True, {"dtype": np.dtype("float32")}, "not float32"),
        ("9.0", True, {"kv_dtype": np.dtype("float32")}, "not float32"),
        ("9.0", True, {"head_dim": 80}, "not 80"),
        ("9.0", True, {"page_size": 4}, "not 4"),
        ("9.0", True, {"group": 71}, "not 71"),
        ("9.0", True, {"decode": False}, "one query per sequence"),
    ],
)
def test_the_dispatcher_says_why(monkeypatch, capability, new_jax, change, reason):
    monkeypatch.setattr(dispatch, "has_mosaic", lambda: new_jax)
    device = types.SimpleNamespace(compute_capability=capability, device_kind="some GPU")
    half = np.dtype("float16")
    facts = {"dtype": half, "kv_dtype": half, "head_dim": 64, "page_size": 16, "group": 3, "decode": True}
    problem = dispatch.Problem(**facts | change)
    choice = dispatch.choose_backend("auto", problem, device)
    assert choice.backend == ("xla" if reason else "mosaic")
    if reason:
        assert reason in choice.reason
        with pytest.raises(ValueError, match=reason):
            dispatch.choose_backend("mosaic", problem, device)
