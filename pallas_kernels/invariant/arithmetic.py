"""Row-wise arithmetic whose rounding and order of summation are explicit while a batch-invariant pass is traced.

XLA chooses the order of a reduction by its shape. Depending on what it fuses, it also skips a rounding to 16 bits,
contracts a product and a sum into an FMA, or divides by way of a reciprocal. These functions leave it no such choice.
In any other pass, each is the plain JAX operation.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from transom.pallas_kernels.target import invariant_target

Tree = TypeVar("Tree")

_SUM_BLOCK = 128
_FLOAT16_SPACING = 2.0**-24  # Of its subnormal numbers.


def pinned(x: jax.Array) -> jax.Array:
    """Returns `x`, rounded by an operation that XLA can neither skip nor merge with the next.

    A layer applies it to every 16-bit result, and to every float32 product or function value. Float32 loses its last
    bit, since XLA would remove a rounding that changes nothing.
    """
    return _round(x) if invariant_target() else x


@jax.custom_jvp
@jax.jit
def _round(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    info = jnp.finfo(x.dtype)
    rounded = lax.reduce_precision(wide, info.nexp, min(info.nmant, 22))
    if x.dtype == jnp.float16:  # `reduce_precision` would flush its subnormal numbers to zero.
        subnormal = jnp.round(wide / _FLOAT16_SPACING) * _FLOAT16_SPACING
        rounded = jnp.where(jnp.abs(wide) < float(info.smallest_normal), subnormal, rounded)
    return rounded.astype(x.dtype)


_round.defjvp(lambda primals, tangents: (_round(*primals), *tangents))


def opaque(tree: Tree) -> Tree:
    """Hides where arrays came from, so that XLA neither folds them as constants nor undoes a caller's cast."""
    return jax.tree.map(lax.optimization_barrier, tree) if invariant_target() else tree


def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """Returns `x / divisor`, for a divisor that is broadcast along the rows of `x`."""
    return _round(x * _round(1 / divisor)) if invariant_target() else x / divisor


def rsqrt(x: jax.Array) -> jax.Array:
    """Returns `1 / sqrt(x)`. A CPU's own instruction for that is an estimate, which may vary with the vector width."""
    return _round(1 / _round(jnp.sqrt(x))) if invariant_target() else lax.rsqrt(x)


def activated(activation: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies an activation to 16-bit values. It runs in float32, where it has no roundings for XLA to skip."""
    return _round(activation(x.astype(jnp.float32)).astype(x.dtype)) if invariant_target() else activation(x)


def total(x: jax.Array, axis: int = -1, *, keepdims: bool = False) -> jax.Array:
    """Sums float32 values along an axis, in an order that follows from their indices alone.

    Blocks of 128 are summed first, each by halving, and then their sums in the same way. So trailing zeros change
    nothing, and neither does summing such blocks in a separate call.
    """
    if not invariant_target():
        return x.sum(axis=axis, keepdims=keepdims)
    sums = _tree_sum(jnp.moveaxis(x, axis, -1))
    return jnp.expand_dims(sums, axis) if keepdims else sums


@jax.custom_jvp
@jax.jit
def _tree_sum(x: jax.Array) -> jax.Array:
    while (count := x.shape[-1]) > 1:
        size = min(1 << (count - 1).bit_length(), _SUM_BLOCK)
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -count % size)]).reshape(*x.shape[:-1], -(-count // size), size)
        while size := size // 2:
            x = x[..., :size] + x[..., size:]
        x = lax.optimization_barrier(x[..., 0])  # Or a GPU would leave all of a long row to one thread.
    return x[..., 0]


_tree_sum.defjvp(lambda primals, tangents: (_tree_sum(*primals), tangents[0].sum(axis=-1)))


def mean(x: jax.Array) -> jax.Array:
    """Returns the float32 mean along the last axis, which is kept."""
    if not invariant_target():
        return x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
    return _round(total(x.astype(jnp.float32), keepdims=True) * (1 / x.shape[-1]))


def running_totals(x: jax.Array) -> jax.Array:
    """Returns the cumulative sums along the rows of a matrix."""
    return lax.associative_scan(jnp.add, x, axis=1) if invariant_target() else jnp.cumsum(x, axis=1)


def softmax(x: jax.Array) -> jax.Array:
    """Returns the softmax of float32 values along the last axis."""
    if not invariant_target():
        return jax.nn.softmax(x)
    weights = _round(jnp.exp(x - lax.stop_gradient(x).max(axis=-1, keepdims=True)))
    return divide(weights, total(weights, keepdims=True))


def with_gradient_of(function: Callable[..., jax.Array], twin: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns `function` with the reverse-mode gradient of `twin`, which computes the same with other kernels."""
    joined = jax.custom_vjp(function)
    joined.defvjp(lambda *args: (joined(*args), args), lambda args, d_out: jax.vjp(twin, *args)[1](d_out))
    return joined
