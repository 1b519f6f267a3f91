"""Rotary position embeddings (RoPE)."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.pallas_kernels.invariant.arithmetic import pinned
from transom.pallas_kernels.target import invariant_target


@dataclasses.dataclass(frozen=True)
class Rope:
    """The settings of a rotary position embedding. It is hashable, so it can be a static argument.

    Attributes:
        frequencies: Radians per position, one for each pair of elements. Elements past the last pair stay as they are.
        interleaved: Pairs are neighbours, as in GPT-J. Otherwise they come from the two halves, as in Llama.
        logn_length: A query that is token `n` of its sequence is also multiplied by
            `max(1, log(n) / log(logn_length))`, as in Qwen.
        gain: Multiplies the elements that rotate, as YaRN and LongRoPE ask.
        exact: Keeps angles accurate at any integer position. Otherwise they are float32 products, as in
            training, which are off by up to 0.03 radians at a million.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    interleaved: bool = False
    logn_length: int | None = None
    gain: float = 1.0
    exact: bool = False

    def __post_init__(self) -> None:
        frequencies = np.asarray(self.frequencies, np.float64)
        if frequencies.ndim != 1 or not frequencies.size or not np.isfinite(frequencies).all():
            raise ValueError("frequencies must be a flat, non-empty sequence of finite numbers")
        if self.logn_length is not None and not self.logn_length >= 2:
            raise ValueError(f"logn_length must be None or at least 2, got {self.logn_length!r}")
        object.__setattr__(self, "frequencies", tuple(frequencies.tolist()))

    def keys(self, k: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates `k`, `[tokens, heads, head_dim]`, by `positions`, `[tokens]`."""
        return pinned(self._rotate(k, RopeTables.of(self, k, positions)).astype(k.dtype))

    def queries(self, q: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates `q` as `keys` does, and applies the scaling that `logn_length` asks for."""
        tables = RopeTables.of(self, q, positions)
        rotated = self._rotate(q, tables)
        return pinned((rotated if tables.gains is None else rotated * tables.gains[:, None, None]).astype(q.dtype))

    def _rotate(self, x: jax.Array, tables: "RopeTables") -> jax.Array:
        cos, sin = tables.cos[:, None], tables.sin[:, None]
        x, rest = jnp.split(x.astype(jnp.float32), [2 * len(self.frequencies)], axis=-1)
        first, second = (x[..., 0::2], x[..., 1::2]) if self.interleaved else jnp.split(x, 2, axis=-1)
        parts = [pinned(first * cos) - pinned(second * sin), pinned(second * cos) + pinned(first * sin)]
        if self.interleaved:
            parts = [jnp.stack(parts, axis=-1).reshape(x.shape)]
        return jnp.concatenate([*parts, rest], axis=-1)


class RopeTables(NamedTuple):
    """A `Rope`'s factors at some positions, in float32. XLA computes them once for all the layers that share them."""

    cos: jax.Array  # [tokens, pairs]
    sin: jax.Array
    gains: jax.Array | None  # [tokens]: the log-n scaling of the queries.

    @classmethod
    def of(cls, rope: Rope, x: jax.Array, positions: jax.Array) -> "RopeTables":
        """Computes the tables, after checking that `rope` and `positions` fit `x`."""
        pairs = len(rope.frequencies)
        if x.ndim != 3 or x.shape[2] < 2 * pairs or positions.shape != x.shape[:1]:
            raise ValueError(
                f"{pairs} frequencies turn [tokens, heads, at least {2 * pairs}] by [tokens] positions, "
                f"got {x.shape} and {positions.shape}"
            )
        gains = None
        if rope.logn_length is not None:
            length = jnp.maximum(positions + 1, rope.logn_length).astype(jnp.float32)
            gains = pinned(jnp.log(length) / math.log(rope.logn_length))
        angles = _angles(rope, positions[:, None])
        cos, sin = pinned(jnp.cos(angles)), pinned(jnp.sin(angles))
        if rope.gain != 1:
            cos, sin = pinned(cos * rope.gain), pinned(sin * rope.gain)
        if invariant_target() and x.dtype.itemsize == 2:
            # Their products with `x` are then exact even when `pinned`, so a kernel may fuse those into its sums.
            bits = jnp.finfo(jnp.float32).nmant - jnp.finfo(x.dtype).nmant - 2
            cos, sin = (lax.reduce_precision(each, jnp.finfo(jnp.float32).nexp, bits) for each in (cos, sin))
        return cls(cos, sin, gains)


def _angles(rope: Rope, positions: jax.Array) -> jax.Array:
    frequencies = np.array([rope.frequencies])
    if not (rope.exact and jnp.issubdtype(positions.dtype, jnp.integer)):
        return positions.astype(jnp.float32) * frequencies.astype(np.float32)
    # In units of 2**-32 of a revolution, whole revolutions drop out as the integer product wraps.
    unit = 2 * math.pi / 2**32
    steps = np.round(frequencies / unit).astype(np.int64).astype(np.int32)
    return (positions.astype(jnp.int32) * steps).astype(jnp.float32) * unit
