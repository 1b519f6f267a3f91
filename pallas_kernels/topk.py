"""Top-k selection, and the thresholds of top-k and top-p sampling, without sorting a whole row of logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.pallas_kernels.invariant.arithmetic import running_totals, total
from transom.pallas_kernels.target import Target

Weigh = Callable[[jax.Array], jax.Array]

_FAN_OUT = 16
_ROUGH_GROUPS = 512  # A GPU sorts this many values in one kernel.
# A loop in the search would keep the whole enclosing conditional out of the CUDA graph, and make the host wait for it.
_UNROLLING_PLATFORMS = {"gpu"}
_SIGN = np.uint32(1 << 31)


def in_blocks(x: jax.Array, size: int, *, fill: float = -np.inf) -> jax.Array:
    """Reshapes `[rows, n]` to `[rows, blocks, size]`, padding the last block with `fill`."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), constant_values=fill).reshape(len(x), -1, size)


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `x[row, indices[row]]` for every row."""
    return jax.vmap(lambda row, index: row.at[index].get(mode="clip"))(x, indices)


def largest(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns what `lax.top_k` does, which on a GPU would sort whole rows. Equal values may come in any order."""
    if x.shape[1] <= count * _FAN_OUT:
        values, indices = lax.top_k(x, count)
        return values, indices
    # The largest values lie in the blocks with the largest maxima.
    blocks = in_blocks(x, _FAN_OUT)
    _, chosen = largest(lax.optimization_barrier(blocks.max(axis=2)), count)
    values, places = lax.top_k(take(blocks, chosen).reshape(len(x), -1), count)
    return values, take(chosen, places // _FAN_OUT) * _FAN_OUT + places % _FAN_OUT


def roughly_largest(x: jax.Array, count: int) -> jax.Array:
    """Returns each row's `count` largest values, except that of those a multiple of 512 apart, only the largest counts.

    It takes one small sort, where `largest` takes three. Likely tokens often have neighbouring ids, and those never
    hide each other.
    """
    return lax.top_k(in_blocks(x, _ROUGH_GROUPS).max(axis=1), count)[0]


def threshold(
    x: jax.Array, best: jax.Array, weigh: Weigh | None, goal: jax.Array, wanted: jax.Array, target: Target
) -> jax.Array:
    """Returns each row's highest value such that it and all above it weigh at least `goal`, or -inf if not `wanted`.

    With probabilities as weights this is top-p's cut-off. Without `weigh`, each value counts 1, which gives top-k's.
    `best` is each row's `largest` values, and whole rows are searched only if those do not suffice.
    """
    running = running_totals(weigh(best)) if weigh else lax.broadcasted_iota(jnp.float32, best.shape, 1) + 1
    reached = running >= goal[:, None]
    found = jnp.where(reached & wanted[:, None], best, -jnp.inf).max(axis=1)
    if best.shape == x.shape:
        return found
    missing = wanted & ~reached[:, -1]
    return lax.cond(
        missing.any(),
        lambda: jnp.where(missing, search_threshold(x, weigh or jnp.ones_like, goal, target), found),
        lambda: found,
    )


def search_threshold(x: jax.Array, weigh: Weigh, goal: jax.Array, target: Target) -> jax.Array:
    """Finds `threshold` by a radix search, which settles a few of its bits in each pass over `x`, from the top."""
    on_cpu = target.platform == "cpu"
    bits = 1 if on_cpu else 3  # A CPU pays for comparisons. A GPU pays for passes, and fuses up to 8 sums into one.
    weights = weigh(x)
    digits = np.arange(1, 1 << bits, dtype=np.uint32)[:, None]

    def refine(index: jax.Array, known: jax.Array) -> jax.Array:
        unit = np.uint32(1) << jnp.maximum(32 - bits * (index + 1), 0).astype(jnp.uint32)
        # The barriers hide which pass this is. So unrolled passes are the same kernels, which XLA compiles once.
        unit, known = lax.optimization_barrier((unit, known))
        trials = lax.optimization_barrier(_from_rank(known[None] + unit * digits))
        parts = [total(in_blocks(jnp.where(x >= trial[:, None], weights, 0), 256, fill=0)) for trial in trials]
        totals = total(lax.optimization_barrier(jnp.stack(parts)))  # One kernel for all, not one for each.
        return known + unit * (totals >= goal[None]).sum(axis=0, dtype=jnp.uint32)

    unroll = target.platform in _UNROLLING_PLATFORMS
    return _from_rank(lax.fori_loop(0, -(-32 // bits), refine, jnp.zeros(len(x), jnp.uint32), unroll=unroll))


def _from_rank(rank: jax.Array) -> jax.Array:
    """Returns the float32 that has each `rank` in the ascending order of all 2**32 of them."""
    value = lax.bitcast_convert_type(jnp.where(rank >= _SIGN, rank ^ _SIGN, ~rank), jnp.float32)
    return jnp.where(jnp.isnan(value) & (rank < _SIGN), -jnp.inf, value)
