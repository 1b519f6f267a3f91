"""The fused linear kernels, their XLA twin and their tile search, against a float64 oracle."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.support.mosaic import EXECUTE, interpret, plgpu
from transom.models.layers.linear import Linear, project
from transom.models.layers.norm import RMSNorm
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.linear.problem import Projection
from transom.pallas_kernels.linear.sm90.gated_prefill import mosaic_gated_matmul
from transom.pallas_kernels.linear.sm90.gemv import gemv_memory
from transom.pallas_kernels.linear.sm90.launch import mosaic_projection
from transom.pallas_kernels.linear.sm90.small_batch import batch_memory
from transom.pallas_kernels.linear.sm90.tiles import GEMV_TOKENS, ProjectionPlan, ProjectionTiles, projection_tiles
from transom.pallas_kernels.norm.sm90 import mosaic_norm_quant
from transom.pallas_kernels.target import Target

EPS = 0.5
CASES = {
    "norm": (1, jnp.bfloat16, (640, 128), ProjectionTiles(64, 128, 2, 1), {"gain", "bias"}),
    "gate": (5, np.float16, (256, 256), ProjectionTiles(128, 64, 3, 1), {"gain", "gate", "bias"}),
    "residual": (8, jnp.bfloat16, (64, 192), ProjectionTiles(192, 64, 1, 1), {"residual"}),
    "fp8": (1, jnp.bfloat16, (512, 64), ProjectionTiles(64, 256, 2, 1), {"scales", "gain", "gate"}),
    "fp8 tokens": (3, np.float16, (384, 128), ProjectionTiles(64, 128, 2, 1), {"scales", "residual", "bias"}),
    "split": (2, jnp.bfloat16, (2048, 512), ProjectionTiles(64, 128, 3, 4), {"gain", "gate", "residual"}),
    "split fp8": (4, jnp.bfloat16, (2048, 256), ProjectionTiles(128, 256, 2, 2), {"scales", "residual"}),
    "batch norm": (16, jnp.bfloat16, (640, 128), ProjectionTiles(64, 128, 2, 1), {"gain", "bias"}),
    "batch of 8": (8, jnp.bfloat16, (3200, 64), ProjectionTiles(64, 128, 2, 1), {"gain", "gate"}),
    "batch gate": (64, jnp.bfloat16, (256, 256), ProjectionTiles(128, 64, 3, 1), {"gain", "gate", "bias"}),
    "batch residual": (40, jnp.bfloat16, (192, 192), ProjectionTiles(192, 64, 2, 1), {"residual"}),
    "batch split": (64, jnp.bfloat16, (2048, 512), ProjectionTiles(128, 64, 3, 4), {"residual", "bias"}),
    "batch split gate": (24, jnp.bfloat16, (1024, 256), ProjectionTiles(64, 128, 3, 2), {"gain", "gate", "residual"}),
}


def offset_of(arrays):
    """Returns the offset of the norm's gain: 1 as in Gemma, or 0 for a batch of 64 tokens."""
    return float(len(arrays.x) != 64)


def is_gemv(tokens, width):
    """Returns whether a layer with a norm and 16-bit weights goes to the GEMV kernel."""
    return tokens < GEMV_TOKENS or (tokens == GEMV_TOKENS and width <= 3072)


def operands(tokens, dtype, sizes, features):
    rng, (inner, outer) = np.random.default_rng(0), sizes
    both, fp8 = outer * (2 if "gate" in features else 1), "scales" in features
    weight = rng.normal(size=(both, inner))
    optional = {
        "scales": (rng.uniform(0.5, 2, both) * inner**-0.5).astype(np.float32),
        "bias": rng.normal(size=both).astype(dtype),
        "gain": rng.normal(0.5, 0.3, inner).astype(dtype),
        "residual": rng.normal(size=(tokens, outer)).astype(dtype),
    }
    x = (rng.normal(size=(tokens, inner)) * rng.uniform(0.3, 2, (tokens, 1))).astype(dtype)
    weight = weight.astype(FP8) if fp8 else (weight.T * inner**-0.5).astype(dtype)
    return Projection(x, weight, **{name: array for name, array in optional.items() if name in features})


def oracle(arrays, gated):
    """Computes the layer in float64, with the tokens rounded where the kernels round them."""
    x, weight, scales, bias, gain, residual, _ = jax.tree.map(lambda array: array.astype(float), arrays)
    if gain is not None:
        x, factors = x * (gain + offset_of(arrays)), ((x**2).mean(axis=1, keepdims=True) + EPS) ** -0.5
        early, late = (factors, 1) if is_gemv(*x.shape) or len(x) > 64 or scales is not None else (1, factors)
        x = (x * early).astype(arrays.x.dtype).astype(float) * late
    if scales is not None:
        unit = abs(x).max(axis=1, keepdims=True) / 448
        x, weight = (x / unit).astype(FP8).astype(float) * unit, weight.T * scales
    y = x @ weight + (0 if bias is None else bias)
    if gated:
        gate, up = np.split(y, 2, axis=1)
        y = gate / (1 + np.exp(-gate)) * up
    return y + (0 if residual is None else residual)


def kernel(tiles, features, arrays):
    gate = jax.nn.silu if "gate" in features else None
    starts_early = "bias" not in features  # So that both are tested.
    plan = ProjectionPlan(tiles, is_gemv(*arrays.x.shape), EPS, offset_of(arrays), gate, starts_early=starts_early)
    return jax.jit(functools.partial(mosaic_projection, plan=plan))


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize("case", CASES)
def test_it_matches_the_oracle(execute, case):
    *sizes, tiles, features = CASES[case]
    if execute is interpret and tiles.splits > 1:
        pytest.skip("the interpreter cannot store into another block's shared memory")
    arrays = operands(*sizes, features)
    result = execute(kernel(tiles, features, arrays), arrays)
    assert result.dtype == arrays.x.dtype
    # A token's value that lies between two of FP8's may round either way.
    rtol, atol = float(jnp.finfo(result.dtype).eps), 0.03 if "scales" in features else 2e-3
    np.testing.assert_allclose(result.astype(np.float32), oracle(arrays, "gate" in features), rtol=rtol, atol=atol)


@pytest.mark.parametrize("case", CASES)
def test_it_lowers_for_cuda(case):
    *sizes, tiles, features = CASES[case]
    arrays = operands(*sizes, features)
    lowered = kernel(tiles, features, arrays).trace(arrays).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


gated_matmul = jax.jit(functools.partial(mosaic_gated_matmul, gate=jax.nn.silu, cores=3))


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize(("tokens", "dtype", "sizes"), [(256, jnp.bfloat16, (320, 256)), (128, np.float16, (64, 128))])
def test_the_gated_prefill_kernel_matches_the_oracle(execute, tokens, dtype, sizes):
    arrays = operands(tokens, dtype, sizes, {"gate"})
    assert "mosaic_gpu" in gated_matmul.trace(*arrays[:2]).lower(lowering_platforms=("cuda",)).as_text()
    result = execute(gated_matmul, *arrays[:2]).astype(np.float32)
    np.testing.assert_allclose(result, oracle(arrays, gated=True), rtol=float(jnp.finfo(dtype).eps), atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "sizes"), [(256, (4096, 14336)), (4096, (512, 1024))])
def test_gated_layers_prefill_in_one_kernel(tokens, sizes):
    features = {"gain", "gate", "residual"}
    arrays = operands(tokens, jnp.bfloat16, sizes, features)
    fused = jax.jit(functools.partial(through_layers, gated=True, fuses=True)).lower(arrays)
    assert "mosaic_gpu" in fused.as_text()
    assert_close(fused.compile()(arrays), oracle(arrays, gated=True), features)


def through_layers(arrays, gated, *, fuses):
    x, weight, scales, bias, gain, residual, _ = jax.tree.map(jnp.asarray, arrays)
    inner, out = x.shape[1], (2, -1) if gated else (-1,)
    linear = Linear(inner, (1,), x.dtype, bias=bias is not None)
    norm = RMSNorm(inner, x.dtype, eps=EPS, offset=offset_of(arrays))
    linear.weight = nnx.Param(weight.reshape(inner, *out) if scales is None else weight.reshape(*out, inner))
    linear.weight_scale, linear.bias = (
        nnx.data(None if each is None else nnx.Param(each.reshape(out))) for each in (scales, bias)
    )
    norm.weight = nnx.Param(gain)
    options = {"norm": None if gain is None else norm, "gate": jax.nn.silu if gated else None, "residual": residual}
    target = Target.of(jax.devices()[0], "auto" if fuses else "xla")
    return project(linear, x, types.SimpleNamespace(target=target), **options)


def assert_close(result, expected, features):
    """Allows a few roundings of the typical value, and more where an input lies midway between two FP8 values."""
    error = np.abs(np.asarray(result, float) - expected) / (np.abs(expected) + expected.std())
    eps = float(jnp.finfo(result.dtype).eps)
    in_fp8 = 0.06 if len(result) < GEMV_TOKENS else 0.12  # More tokens have more such values.
    assert error.max() < (in_fp8 if "scales" in features else 3 * eps)
    assert error.mean() < (0.004 if "scales" in features else eps / 3)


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
        (8, (4096, 6144), {"gain"}),
        (8, (4096, 14336), {"gain", "gate"}),
        (2, (14336, 4096), {"residual"}),
        (4, (8192, 2048), {"residual"}),
        (64, (2048, 3072), {"gain", "bias"}),
        (16, (4096, 14336), {"gain", "gate"}),
        (32, (14336, 4096), {"residual"}),
    ],
)
def test_layers_of_real_sizes_match_the_oracle(tokens, sizes, features, fp8):
    features = features | ({"scales"} if fp8 else set())
    arrays, gated = operands(tokens, jnp.bfloat16, sizes, features), "gate" in features
    fused = jax.jit(functools.partial(through_layers, gated=gated, fuses=True)).lower(arrays)
    assert "mosaic_gpu" in fused.as_text()
    assert_close(fused.compile()(arrays), oracle(arrays, gated), features)


@pytest.mark.parametrize("execute", EXECUTE)
@pytest.mark.parametrize(("dtype", "width", "normed"), [(jnp.bfloat16, 1024, True), (np.float16, 384, False)])
def test_tokens_are_quantised_to_the_nearest_fp8(execute, dtype, width, normed):
    arrays = operands(11, dtype, (width, 1), {"gain"} if normed else set())
    x, gain = arrays.x, arrays.gain
    x[3] = 0
    values, scales = jax.device_get(execute(functools.partial(mosaic_norm_quant, eps=EPS, offset=1.0), x, gain))
    exact = x.astype(float)
    if normed:
        exact *= (gain.astype(float) + 1) / np.sqrt((exact**2).mean(axis=1, keepdims=True) + EPS)
    assert (values.dtype, scales.min() > 0) == (FP8, True)
    np.testing.assert_allclose(scales * 448, abs(exact).max(axis=1), rtol=2**-8, atol=1e-30)
    # Half a step of FP8, after half a step of bfloat16.
    np.testing.assert_allclose(values.astype(float) * scales[:, None], exact, rtol=2**-4 + 2**-8, atol=1e-4)


@pytest.mark.parametrize("rows", [GEMV_TOKENS, 64])
def test_tiles_divide_the_matrix_and_fit_the_gpu(rows):
    rng, found = np.random.default_rng(0), 0
    for _ in range(2000):
        inner, outer = (int(rng.integers(1, 120) * rng.choice([32, 64, 256])) for _ in range(2))
        dtype, parts = (
            np.dtype(rng.choice([FP8, np.float16]) if rows == GEMV_TOKENS else jnp.bfloat16),
            int(rng.integers(1, 3)),
        )
        if tiles := projection_tiles(inner, outer, dtype, is_gemv=rows == GEMV_TOKENS, gated=parts == 2, cores=132):
            columns, depth, stages, splits = tiles
            assert outer % columns == inner % (depth * splits) == depth * dtype.itemsize % 128 == 0
            assert outer // columns * splits <= 132
            assert 1 <= stages <= inner // (depth * splits)
            shapes = [(rows, inner), (inner, parts * outer), (inner,)]
            x, weight, gain = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
            plan = ProjectionPlan(tiles, rows == GEMV_TOKENS, gate=jax.nn.silu if parts == 2 else None)
            memory = (gemv_memory if rows == GEMV_TOKENS else batch_memory)(Projection(x, weight, gain=gain), plan)
            buffers = [each for each in jax.tree.leaves(memory) if not isinstance(each, plgpu.Barrier)]
            assert sum(np.prod(each.shape) * np.dtype(each.dtype).itemsize for each in buffers) <= 220 * 1024
            found += 1
    assert found > 500
