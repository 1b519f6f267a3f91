import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.pallas_kernels.mosaic import EXECUTE, interpret
from transom.models.layers import Linear, RMSNorm, project
from transom.pallas_kernels.mosaic_projection import mosaic_projection
from transom.pallas_kernels.projection import MOST_TOKENS, Projection, ProjectionTiles, projection_tiles
from transom.pallas_kernels.storage import FP8

EPS, OFFSET = 0.5, 1.0
CASES = {
    "norm": (1, jnp.bfloat16, (640, 128), ProjectionTiles(64, 128, 2, 1), {"gain", "bias"}),
    "gate": (5, np.float16, (256, 256), ProjectionTiles(128, 64, 3, 1), {"gain", "gate", "bias"}),
    "residual": (8, jnp.bfloat16, (64, 192), ProjectionTiles(192, 64, 1, 1), {"residual"}),
    "fp8": (1, jnp.bfloat16, (512, 64), ProjectionTiles(64, 256, 2, 1), {"scales", "gain", "gate"}),
    "fp8 tokens": (3, np.float16, (384, 128), ProjectionTiles(64, 128, 2, 1), {"scales", "residual", "bias"}),
    "split": (2, jnp.bfloat16, (2048, 512), ProjectionTiles(64, 128, 3, 4), {"gain", "gate", "residual"}),
    "split fp8": (4, jnp.bfloat16, (2048, 256), ProjectionTiles(128, 256, 2, 2), {"scales", "residual"}),
}


def operands(tokens, dtype, sizes, features):
    rng, (inner, outer) = np.random.default_rng(0), sizes
    both, fp8 = outer * (2 if "gate" in features else 1), "scales" in features
    weight = rng.normal(size=(both, inner))
    optional = {
        "scales": (rng.uniform(0.5, 2, both) * inner**-0.5).astype(np.float32),
        "bias": rng.normal(size=both).astype(dtype),
        "gain": rng.normal(0, 0.3, inner).astype(dtype),
        "residual": rng.normal(size=(tokens, outer)).astype(dtype),
    }
    x = (rng.normal(size=(tokens, inner)) * rng.uniform(0.3, 2, (tokens, 1))).astype(dtype)
    weight = weight.astype(FP8) if fp8 else (weight.T * inner**-0.5).astype(dtype)
    return Projection(x, weight, **{name: array for name, array in optional.items() if name in features})


def oracle(arrays, gated):
    """In float64, with the tokens rounded where the layers round them."""
    x, weight, scales, bias, gain, residual = jax.tree.map(lambda array: array.astype(float), arrays)
    if gain is not None:
        x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + EPS) * (gain + OFFSET)
        x = x.astype(arrays.x.dtype).astype(float)
    if scales is not None:
        unit = abs(x).max(axis=1, keepdims=True) / 448
        x, weight = (x / unit).astype(FP8).astype(float) * unit, weight.T * scales
    y = x @ weight + (0 if bias is None else bias)
    if gated:
        gate, up = np.split(y, 2, axis=1)
        y = gate / (1 + np.exp(-gate)) * up
    return y + (0 if residual is None else residual)


def kernel(tiles, features):
    gate = jax.nn.silu if "gate" in features else None
    return jax.jit(functools.partial(mosaic_projection, eps=EPS, offset=OFFSET, gate=gate, tiles=tiles))


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("case", CASES)
def test_it_matches_the_oracle(execute, case):
    *sizes, tiles, features = CASES[case]
    if execute is interpret and tiles.splits > 1:
        pytest.skip("the interpreter cannot store into another block's shared memory")
    arrays = operands(*sizes, features)
    result = execute(kernel(tiles, features), arrays)
    assert result.dtype == arrays.x.dtype
    # A token's value that lies between two of FP8's may round either way.
    rtol, atol = float(jnp.finfo(result.dtype).eps), 0.03 if "scales" in features else 2e-3
    np.testing.assert_allclose(result.astype(np.float32), oracle(arrays, "gate" in features), rtol=rtol, atol=atol)


@pytest.mark.parametrize("case", CASES)
def test_it_lowers_for_cuda(case):
    *sizes, tiles, features = CASES[case]
    lowered = kernel(tiles, features).trace(operands(*sizes, features)).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


def through_layers(arrays, gated, *, fuses):
    x, weight, scales, bias, gain, residual = jax.tree.map(jnp.asarray, arrays)
    inner, out = x.shape[1], (2, -1) if gated else (-1,)
    linear, norm = Linear(inner, (1,), x.dtype, bias=bias is not None), RMSNorm(inner, x.dtype, eps=EPS, offset=OFFSET)
    linear.weight = nnx.Param(weight.reshape(inner, *out) if scales is None else weight.reshape(*out, inner))
    linear.weight_scale, linear.bias = (
        nnx.data(None if each is None else nnx.Param(each.reshape(out))) for each in (scales, bias)
    )
    norm.weight = nnx.Param(gain)
    options = {"norm": None if gain is None else norm, "gate": jax.nn.silu if gated else None, "residual": residual}
    return project(linear, x, types.SimpleNamespace(_fuses=fuses), **options)


def assert_close(result, expected, features):
    """Within a few roundings of the typical value, and more where tokens are rounded to FP8."""
    error = np.abs(np.asarray(result, float) - expected) / (np.abs(expected) + expected.std())
    assert error.max() < (0.06 if "scales" in features else 3 * float(jnp.finfo(result.dtype).eps))


@pytest.mark.parametrize("case", CASES)
def test_its_xla_twin_matches_the_oracle(case):
    *sizes, _, features = CASES[case]
    arrays, gated = operands(*sizes, features), "gate" in features
    assert_close(through_layers(arrays, gated, fuses=False), oracle(arrays, gated), features)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("tokens", "sizes", "features"),
    [
        (1, (4096, 6144), {"gain", "bias"}),
        (5, (4096, 14336), {"gain", "gate"}),
        (2, (14336, 4096), {"residual"}),
        (4, (8192, 2048), {"residual"}),
    ],
)
def test_layers_of_real_sizes_match_the_oracle(tokens, sizes, features, fp8):
    features = features | ({"scales"} if fp8 else set())
    arrays, gated = operands(tokens, jnp.bfloat16, sizes, features), "gate" in features
    fused = jax.jit(functools.partial(through_layers, gated=gated, fuses=True)).lower(arrays)
    assert "mosaic_gpu" in fused.as_text()
    assert_close(fused.compile()(arrays), oracle(arrays, gated), features)


def test_tiles_divide_the_matrix_and_fit_the_gpu():
    rng, found = np.random.default_rng(0), 0
    for _ in range(2000):
        inner, outer = (int(rng.integers(1, 120) * rng.choice([32, 64, 256])) for _ in range(2))
        dtype, parts = np.dtype(rng.choice([FP8, np.float16])), int(rng.integers(1, 3))
        if tiles := projection_tiles(inner, outer, dtype, gated=parts == 2, cores=132):
            columns, depth, stages, splits = tiles
            assert outer % columns == inner % (depth * splits) == depth * dtype.itemsize % 128 == 0
            assert outer // columns * splits <= 132
            assert 1 <= stages <= inner // (depth * splits)
            values = stages * parts * columns * depth + MOST_TOKENS * inner // splits
            assert values * dtype.itemsize + (splits + 1) * parts * columns * MOST_TOKENS * 4 <= 220 * 1024
            found += 1
    assert found > 500
