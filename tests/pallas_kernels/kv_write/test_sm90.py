"""The fused RoPE, quantisation and page write, against float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.pallas_kernels.attention.cases import FP8
from tests.pallas_kernels.test_rope import rotated
from tests.support.mosaic import EXECUTE
from transom.kvcache import allocate_pages, rotate_and_write
from transom.pallas_kernels import QKNorm, Rope, ScaledPages
from transom.pallas_kernels.target import Target

# Three tokens across a page's edge, an empty sequence, a token without a page, one with, and padding.
ROWS = np.array([[3, 1], [0, 0], [-1, 0], [2, 99]]), np.array([34, 7, 5, 1]), np.array([0, 3, 3, 4, 5])
OFFSETS, POSITIONS = np.array([10, 0, 0, 500]), np.array([41, 42, 43, 4, 500])
STORED, PLACES = [0, 1, 2, 4], np.s_[[3, 1, 1, 2], :, [31, 0, 1, 0]]


@dataclasses.dataclass(frozen=True)
class Write:
    head_dim: int = 64
    pairs: int = 32
    kv_heads: int = 2
    group: int = 4
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    fixed_scales: tuple | None = None
    interleaved: bool = False
    logn_length: int | None = None
    norm_offset: float | None = None

    @property
    def norm(self):
        gains = np.random.default_rng(1).uniform(-0.5, 0.5, (2, self.head_dim)).astype(self.dtype)
        return None if self.norm_offset is None else QKNorm(*gains, eps=0.3, offset=self.norm_offset)

    def normalized(self, x, gain):
        x = x.astype(float)
        x *= (gain.astype(float) + self.norm_offset) / np.sqrt((x**2).mean(axis=-1, keepdims=True) + self.norm.eps)
        return x.astype(self.dtype)

    @property
    def rope(self):
        return Rope(0.8 ** np.arange(self.pairs), interleaved=self.interleaved, logn_length=self.logn_length)

    def build(self, backend):
        rng = np.random.default_rng(0)
        shapes = [(6, rows * self.kv_heads, self.head_dim) for rows in (self.group, 1, 1)]
        qkv = [rng.standard_normal(shape).astype(self.dtype) for shape in shapes]
        sizes = {"kv_heads": self.kv_heads, "page_size": 32, "head_dim": self.head_dim}
        pools = allocate_pages(4, **sizes, dtype=self.kv_dtype or self.dtype)
        pools, options = jax.tree.map(jnp.ones_like, pools), {"rope": self.rope, "position_offsets": OFFSETS}
        options["qk_norm"] = self.norm
        if self.fixed_scales:
            pools = [pool.values for pool in pools]
            options["k_scale"], options["v_scale"] = self.fixed_scales
        return jax.jit(functools.partial(rotate_and_write, **options, backend=backend)), [*qkv, *pools, *ROWS]

    def check(self, results, arrays):
        rotate = functools.partial(rotated, interleaved=self.interleaved, frequencies=self.rope.frequencies)
        q, k, v = arrays[:3]
        if self.norm:
            q, k = self.normalized(q, self.norm.q_gain), self.normalized(k, self.norm.k_gain)
        q, k, v = rotate(q[:5], POSITIONS), rotate(k[:5], POSITIONS), v.astype(float)
        if self.logn_length:
            q *= np.maximum(np.emath.logn(self.logn_length, POSITIONS + 1), 1)[:, None, None]
        np.testing.assert_allclose(np.asarray(results[0], float)[:5], q, rtol=2**-8, atol=1e-3)
        for pool, right, fixed in zip(results[1:], (k, v), self.fixed_scales or (1, 1), strict=True):
            values, step = np.array(jax.tree.leaves(pool)[0], float), fixed
            if isinstance(pool, ScaledPages):
                step = np.asarray(pool.scales)[PLACES][..., None]
                assert (np.abs(values[PLACES]).max(axis=-1) == (448 if self.kv_dtype == FP8 else 127)).all()
                assert (np.asarray(pool.scales) != 1).sum() == step.size
            right = (right[STORED] / step).clip(-127, 127) if self.kv_dtype == "int8" else right[STORED] / step
            rtol, atol = {None: (2**-8, 1e-3), FP8: (0.067, 0.01), "int8": (2**-8, 0.51)}[self.kv_dtype]
            np.testing.assert_allclose(values[PLACES], right, rtol=rtol, atol=atol)
            values[PLACES] = 1
            assert (values == 1).all()


WRITES = {
    "llama": Write(head_dim=128, pairs=64, kv_heads=8),
    "partial-logn": Write(head_dim=80, pairs=10, kv_heads=3, group=3, dtype="float16", logn_length=16),
    "interleaved-fp8": Write(head_dim=96, pairs=24, group=1, interleaved=True, kv_dtype=FP8),
    "int8": Write(head_dim=256, pairs=128, group=2, kv_dtype="int8"),
    "int8-fixed": Write(pairs=5, kv_heads=1, group=2, interleaved=True, kv_dtype="int8", fixed_scales=(0.01, 0.1)),
    "fp8-fixed": Write(kv_dtype=FP8, fixed_scales=(0.25, 4.0)),
    "phi-4-mini-fp8": Write(head_dim=128, pairs=48, kv_heads=4, group=3, kv_dtype=FP8),
    "qwen3": Write(head_dim=128, pairs=64, kv_heads=4, group=2, norm_offset=0.0),
    "qwen3.5-fp8": Write(head_dim=256, pairs=32, kv_dtype=FP8, norm_offset=1.0),
    "normed-partial-int8": Write(head_dim=80, pairs=10, kv_heads=1, group=8, kv_dtype="int8", norm_offset=1.0),
    "normed-interleaved": Write(pairs=5, group=3, interleaved=True, norm_offset=1.0),
}


@pytest.fixture(autouse=True)
def _any_device(monkeypatch):
    monkeypatch.setattr(Target, "sm90_obstacle", None)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_lowers_for_cuda(name, x64):
    write, arrays = WRITES[name].build("mosaic")
    with jax.enable_x64(x64):
        assert write.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 1


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_lowers_however_the_warps_divide_the_heads(kv_heads, group):
    write, arrays = Write(kv_heads=kv_heads, group=group, norm_offset=1.0).build("mosaic")
    assert "@mosaic_gpu" in write.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


def test_lowers_under_vmap():
    write, arrays = WRITES["llama"].build("mosaic")
    traced = jax.jit(jax.vmap(write)).trace(*(jnp.stack([array] * 2) for array in arrays))
    assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", WRITES)
def test_xla_matches_the_oracle(name):
    write, arrays = WRITES[name].build("xla")
    rounding = write.lower(*arrays).compile({"xla_allow_excess_precision": False})  # As the oracle does, after a norm.
    WRITES[name].check(rounding(*arrays), arrays)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("name", WRITES)
def test_mosaic_matches_the_oracle(name, execute):
    write, arrays = WRITES[name].build("mosaic")
    WRITES[name].check(execute(write, *arrays), arrays)


@pytest.mark.gpu
def test_int8_does_not_hide_a_nan():
    write, arrays = WRITES["int8"].build("mosaic")
    arrays[2][0, 1, 200] = np.nan
    assert np.argwhere(np.isnan(write(*arrays)[2].scales)).tolist() == [[3, 1, 31]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_batch_invariant_write_has_the_bits_of_the_xla_twin(dtype):
    """A million values, since a fused multiply-add changes the rounding of about one in 30,000."""
    rng, case = np.random.default_rng(0), Write(dtype=dtype, norm_offset=1.0)
    qkv = [rng.standard_normal((2048, heads, 64)).astype(dtype) for heads in (8, 2, 2)]
    pools = allocate_pages(64, kv_heads=2, page_size=32, head_dim=64, dtype=dtype)
    rows = np.arange(64)[None], np.array([2048]), np.array([0, 2048])

    def write(backend):
        target = dataclasses.replace(Target.of(jax.devices()[0], backend), batch_invariant=True)
        run = functools.partial(rotate_and_write, rope=case.rope, qk_norm=case.norm, backend=target)
        return jax.jit(run)(*qkv, *pools, *rows)

    jax.tree.map(np.testing.assert_array_equal, write("mosaic"), write("xla"))
