"""Packed rows through paged attention, with its XLA backend in the kernel's place."""

import functools

import jax
import numpy as np

from transom.pallas_kernels import paged_attention
from transom.pallas_kernels.training_attention.paged import attend_in_pages


def test_any_packing_gives_each_sequence_its_own_attention():
    attend = jax.jit(functools.partial(attend_in_pages, functools.partial(paged_attention, backend="xla"), width=300))
    for seed, longest in enumerate([1, 3, 20, 70, 130, 300] * 2):
        rng = np.random.default_rng(seed)
        q, k, v = rng.standard_normal((3, 300, 1, 8), np.float32)
        positions, expected, start = np.full(300, -1, np.int32), np.zeros(q.shape), 0
        while (start := start + rng.integers(3) * (seed % 2)) < 300:
            stop = min(start + rng.integers(1, longest + 1), 300)
            positions[start:stop] = range(stop - start)
            weights = np.tril(np.exp(np.float64(q[start:stop, 0]) @ k[start:stop, 0].T / 8**0.5))
            expected[start:stop, 0] = weights @ v[start:stop, 0] / weights.sum(axis=1, keepdims=True)
            start = stop
        k[positions < 0] = v[positions < 0] = np.nan
        np.testing.assert_allclose(attend(q, k, v, positions), expected, atol=1e-5)
