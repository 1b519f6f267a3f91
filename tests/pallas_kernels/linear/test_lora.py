"""A linear layer with a LoRA adapter, in the fused kernels and beside them, against a float64 oracle."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.mosaic import interpret
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.linear.api import linear
from transom.pallas_kernels.linear.lora import Adapter, adapted_linear
from transom.pallas_kernels.linear.problem import LinearProblem, Projection
from transom.pallas_kernels.target import Target

EPS, OFFSET = 0.5, 1.0
HOPPER = Target(platform="gpu", device_kind="H100", compute_capability="9.0", core_count=132)


@dataclasses.dataclass(frozen=True)
class Case:
    """A merged QKV if `out` has three axes, a gate and an up projection if it has two, and else a residual layer."""

    tokens: int
    inputs: int
    out: tuple[int, ...]
    rank: int
    fp8: bool = False

    @functools.cached_property
    def arrays(self):
        rng, parts = np.random.default_rng(0), len(self.out)

        def normal(*shape, scale=1.0):
            return (rng.normal(size=shape) * scale).astype(jnp.bfloat16)

        operands = Projection(
            x=(normal(self.tokens, self.inputs) * rng.uniform(0.3, 3, (self.tokens, 1))).astype(jnp.bfloat16),
            weight=normal(*self.out, self.inputs).astype(FP8)
            if self.fp8
            else normal(self.inputs, *self.out, scale=self.inputs**-0.5),
            scales=np.full(self.out, self.inputs**-0.5, np.float32) if self.fp8 else None,
            gain=normal(self.inputs, scale=0.3) if parts > 1 else None,
            residual=None if parts > 1 else normal(self.tokens, *self.out),
        )
        mask = rng.random((self.tokens, self.rank)) < 0.7
        mask[1::3] = False
        adapter = Adapter(
            a=normal(self.inputs, parts, self.rank, scale=self.inputs**-0.5),
            b=normal(self.rank, *self.out, scale=self.rank**-0.5),
            scales=rng.uniform(0.5, 2, (parts, self.rank)).astype(np.float32),
            part_sizes=[self.out[-2] - parts + 1, *[1] * (parts - 1)] if parts > 1 else [],
            mask=mask,
        )
        return operands, adapter

    def layer(self, target):
        """Returns a function of the operands and of B."""
        _, adapter = self.arrays
        options = {"eps": EPS, "offset": OFFSET, "row_parallel": False}

        def run(operands, b):
            problem = LinearProblem.of(operands, gate=jax.nn.silu if len(self.out) == 2 else None, **options)
            base = functools.partial(linear, target=target, **options)
            return adapted_linear(operands, [adapter._replace(b=b)], problem, target, base)

        return jax.jit(run)

    def oracle(self):
        operands, adapter = self.arrays
        x, weight, scales, _, gain, residual, _ = jax.tree.map(lambda array: array.astype(float), operands)
        if gain is not None:
            x = x * (gain + OFFSET) / np.sqrt((x**2).mean(axis=1, keepdims=True) + EPS)
        y = np.tensordot(x, np.moveaxis(weight * scales[..., None], -1, 0) if self.fp8 else weight, 1)
        bounds = np.cumsum([0, *adapter.part_sizes])
        for part, factors in enumerate(adapter.scales):
            own = np.s_[..., bounds[part] : bounds[part + 1], :] if adapter.part_sizes else ...
            low_rank = x @ adapter.a[:, part].astype(float) * factors * adapter.mask
            y[own] += np.tensordot(low_rank, adapter.b[own].astype(float), 1)
        if len(self.out) == 2:
            y = y[:, 0] / (1 + np.exp(-y[:, 0])) * y[:, 1]
        return y if residual is None else y + residual

    def check(self, run):
        operands, adapter = self.arrays
        result, expected = np.asarray(run(operands, adapter.b), float), self.oracle()
        error = np.abs(result - expected) / (np.abs(expected) + expected.std())
        assert error.max() < (0.3 if self.fp8 else 0.06)
        assert error.mean() < (0.02 if self.fp8 else 0.003)
        if self.tokens > 1:
            diverged = np.asarray(run(operands, np.full_like(adapter.b, math.inf)), float)
            np.testing.assert_array_equal(diverged[1::3], result[1::3])
            assert not np.isfinite(diverged[0]).any()


SMALL = [
    Case(1, 128, (2, 4, 64), 16),
    Case(3, 256, (2, 128), 8, fp8=True),
    Case(16, 128, (1, 3, 64), 48),
    Case(24, 128, (128,), 64),
]
LLAMA_8B = [(4096, (8, 6, 128)), (4096, (2, 14336)), (14336, (4096,))]
BATCHES = [(1, 16), (4, 128), (8, 16), (32, 16), (64, 128)]
LARGE = [Case(tokens, *sizes, rank) for tokens, rank in BATCHES for sizes in LLAMA_8B]


def is_fused(lowered):
    """Returns whether only A is multiplied outside the kernel."""
    return "mosaic_gpu" in lowered.as_text() and lowered.as_text().count("dot_general") == 1


@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")  # The interpreter's, of an infinite B.
@pytest.mark.parametrize("case", SMALL)
def test_the_fused_kernels_match_the_oracle(case):
    without_clusters = dataclasses.replace(HOPPER, core_count=math.prod(case.out) // (128 if case.fp8 else 64))
    layer = case.layer(without_clusters)
    operands, adapter = case.arrays
    assert is_fused(layer.trace(operands, adapter.b).lower(lowering_platforms=("cuda",)))
    case.check(functools.partial(interpret, layer))


@pytest.mark.parametrize("case", SMALL)
def test_the_xla_twin_matches_the_oracle(case):
    case.check(case.layer(Target.of(jax.devices()[0], "xla")))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*SMALL, *LARGE])
def test_the_fused_kernels_match_the_oracle_on_a_gpu(case):
    operands, adapter = case.arrays
    lowered = case.layer(Target.of(jax.devices()[0])).lower(operands, adapter.b)
    assert is_fused(lowered)
    case.check(lowered.compile())
