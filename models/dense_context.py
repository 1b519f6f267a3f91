"""The forward context of a training pass: whole sequences, with no KV cache."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from transom.models.attend import AttentionCall, AttentionSpec, GrowingRope
from transom.models.context import ForwardContext
from transom.models.sharding import on_each_device, row_axes, span, splitting
from transom.pallas_kernels import Rope
from transom.pallas_kernels.invariant.arithmetic import opaque
from transom.pallas_kernels.ssm.recurrence import Recurrence
from transom.pallas_kernels.target import Target
from transom.pallas_kernels.training_attention.api import Operands, training_attention

Result = TypeVar("Result")
_KVByLayer = dict[int, tuple[jax.Array, jax.Array]]


class DenseContext(ForwardContext):
    """A differentiable pass with no KV cache, over `batch` rows of `width` tokens, one after another.

    Each row is one sequence, unless `positions`, `[batch, width]`, give each token's position in its own, with -1 for
    padding. With `remat`, the backward pass computes each layer again, and only the layers' inputs are kept for it.
    """

    def __init__(
        self, target: Target, batch: int, width: int, positions: jax.Array | None = None, *, remat: bool = False
    ) -> None:
        super().__init__(dataclasses.replace(target, differentiable=True, sharded=bool(splitting()[0])))
        self._batch = batch
        self._width = width
        self._positions = positions
        self._remat = remat
        self._kv: _KVByLayer = {}

    def run_layer(self, layer: Callable[..., Result], *args: Any) -> Result:
        if not self._remat:
            return layer(*args)
        earlier = self._kv

        def run() -> tuple[Result, _KVByLayer]:
            """Returns the layer's keys and values too, since a later layer may share them."""
            self._kv = dict(earlier)
            result = layer(*args)
            return result, {number: kv for number, kv in self._kv.items() if number not in earlier}

        result, added = jax.checkpoint(run)()
        self._kv = earlier | added
        return result

    def positions(self, num_tokens: int) -> jax.Array:
        if self._positions is None:
            return opaque(jnp.tile(jnp.arange(self._width), self._batch))
        return jnp.maximum(self._positions, 0).reshape(-1)

    def run_attention(self, call: AttentionCall) -> jax.Array:
        call = call.normalized()
        spec = call.spec
        if call.kv is not None:
            self._kv[call.layer] = self._rotated(Rope.keys, call.kv[0], spec), call.kv[1]
        q = self._rotated(Rope.queries, call.q, spec)
        k, v = self._kv[call.layer if spec.shares is None else spec.shares]
        q, k, v = (x.reshape(self._batch, self._width, *x.shape[1:]) for x in (q, k, v))
        attention = functools.partial(
            training_attention, target=self.target, scale=spec.scale, window=spec.window, soft_cap=spec.soft_cap
        )
        return _on_shards(attention, Operands(q, k, v, self._positions, **call.per_head)).reshape(call.q.shape)

    def run_scan(self, layer: int, recurrence: Recurrence[Any]) -> jax.Array:
        positions = None if self._positions is None else jnp.maximum(self._positions, 0)
        return recurrence.scan_batch(self._batch, self._width, positions)

    def _rotated(
        self, rotate: Callable[[Rope, jax.Array, jax.Array], jax.Array], x: jax.Array, spec: AttentionSpec
    ) -> jax.Array:
        """Applies the layer's RoPE, if it has one, to its queries or keys."""
        rope = spec.rope_for(self._width)
        if rope is None:
            return x
        positions = self.positions(len(x))
        if self._positions is not None and isinstance(spec.rope, GrowingRope) and self._width > spec.rope.native:
            # Packing a short sequence into a long row must not change its frequencies.
            is_short = _sequence_lengths(self._positions).reshape(-1, 1, 1) <= spec.rope.native
            return jnp.where(is_short, rotate(spec.rope.short, x, positions), rotate(rope, x, positions))
        return rotate(rope, x, positions)


def _sequence_lengths(positions: jax.Array) -> jax.Array:
    """Returns the length of each token's sequence, as `[batch, width]`."""
    columns = lax.broadcasted_iota(jnp.int32, positions.shape, 1)
    is_last = jnp.roll(positions, -1, axis=1) <= 0
    last_columns = lax.cummin(jnp.where(is_last, columns, positions.shape[1]), axis=1, reverse=True)
    return positions + last_columns - columns + 1


def _on_shards(attention: Callable[[Operands], jax.Array], operands: Operands) -> jax.Array:
    """Runs attention on each device's share of the rows and of the heads."""
    mesh = jax.sharding.get_abstract_mesh()
    batch, _, heads, _ = operands.q.shape
    kv_heads = operands.k.shape[2]
    by_row = row_axes(batch)
    by_head = tuple(axis for axis in splitting()[0] if axis not in by_row)
    split_kv_heads = math.lcm(kv_heads, span(mesh, by_head))
    if heads % split_kv_heads:  # The heads do not divide evenly, so every device computes them all.
        by_head = ()
    elif split_kv_heads > kv_heads:
        k, v = (jnp.repeat(x, split_kv_heads // kv_heads, axis=2) for x in (operands.k, operands.v))
        operands = operands._replace(k=k, v=v)
    whole = jax.P(by_row, None, by_head)
    specs = Operands(whole, whole, whole, jax.P(by_row), jax.P(by_head), jax.P(by_head))  # type: ignore[arg-type]
    return on_each_device(attention, (specs,), whole)(operands)
