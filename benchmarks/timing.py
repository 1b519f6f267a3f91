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
