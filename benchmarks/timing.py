"""Timing shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp


def seconds_per_call(call: Callable[[], object], wait: Callable[[object], object], *, calls: int) -> float:
    """The median of five rounds of back-to-back calls, after one round that warms up."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds[1:])


def read_ceiling() -> float:
    """Bytes per second at which the device sums 4 GiB."""
    x = jax.jit(lambda: jnp.sin(jnp.arange(2**30, dtype=jnp.float32)))()
    total = jax.jit(jnp.sum)
    calls = 1 if jax.default_backend() == "cpu" else 50
    return x.nbytes / seconds_per_call(lambda: total(x), jax.block_until_ready, calls=calls)


def matmul_peak(dtype: jax.typing.DTypeLike) -> float:
    """Operations per second in the best of some large square matmuls of random numbers."""
    on_cpu, multiply = jax.default_backend() == "cpu", jax.jit(jnp.matmul)

    def rate(size: int) -> float:
        a, b = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
        return 2 * size**3 / seconds_per_call(lambda: multiply(a, b), jax.block_until_ready, calls=2 if on_cpu else 50)

    return max(map(rate, (1024, 2048) if on_cpu else (4096, 8192)))
