"""Linear layers whose kernel runs on each device of a mesh. The kernel's XLA twin stands in for it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transom.models import split_linear
from transom.models.sharding import automatic, weight_spec
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.linear import xla
from transom.pallas_kernels.linear.problem import Projection
from transom.pallas_kernels.target import Target

HOPPER = Target(platform="gpu", device_kind="H100", compute_capability="9.0", core_count=132, sharded=True)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("out_shape", "gate", "row_parallel", "local_size"),
    [((2, 3, 64), None, False, 192), ((2, 256), jax.nn.silu, False, 256), ((192,), None, True, 96)],
    ids=["qkv_proj", "gate_up_proj", "o_proj"],
)
def test_each_device_multiplies_its_share(out_shape, gate, row_parallel, local_size, fp8, monkeypatch):
    def normal(*shape):
        return np.random.default_rng(shape).standard_normal(shape).astype(jnp.bfloat16)

    weight = normal(*out_shape, 256).astype(FP8) if fp8 else normal(256, *out_shape) / 16
    scales = np.abs(np.float32(normal(*out_shape))) / 16 if fp8 else None
    operands = Projection(normal(4, 256), weight, scales, bias=normal(*out_shape))
    operands = operands._replace(residual=normal(4, 192)) if row_parallel else operands._replace(gain=normal(256))
    seen = []

    def twin(local, target, **options):
        seen.append((len(local.x), local.weight.size // 256))
        return xla.linear(local, **options)

    monkeypatch.setattr(Target, "sm90_obstacle", None)
    monkeypatch.setattr(split_linear, "linear", twin)
    options = {"eps": 0.1, "offset": 0.0, "gate": gate}
    run = jax.jit(functools.partial(split_linear.split_linear, target=HOPPER, row_parallel=row_parallel, **options))
    with jax.set_mesh(automatic(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")))):
        placed = operands._replace(weight=jax.device_put(weight, weight_spec(weight, row_parallel=row_parallel)))
        compiled = run.lower(placed).compile()
        result = np.float32(compiled(placed))
    assert seen == [(2, local_size)]
    assert re.findall(r" (all-\w+|collective-permute)\(", compiled.as_text()) == ["all-reduce"] * row_parallel
    on_cpu = jax.device_put(operands, jax.devices("cpu")[0])
    expected = np.float32(jax.jit(functools.partial(xla.linear, **options))(on_cpu))
    # In FP8, each device scales its own share of a token.
    assert np.linalg.norm(result - expected) < (0.04 if fp8 and row_parallel else 0.005) * np.linalg.norm(expected)
