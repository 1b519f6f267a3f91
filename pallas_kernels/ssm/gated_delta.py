"""The gated delta rule, which is the linear attention of Qwen3-Next and Qwen3.5.

For each token, a head's state decays, and then gains `outer(u, k)`, where `u = beta * (v - state @ k)` corrects what
the state holds for that key. Its output is `state @ q`. Within a chunk, each u depends on the earlier ones through a
unit lower triangular system. Once that is solved, the chunk is masked attention, as in Mamba-2.

In the einsums, r is a row, q and s are tokens, g a key head, h a value head of it, p a value's size and n a key's.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.pallas_kernels.ssm.recurrence import Decays, Recurrence, RecurrentSpec

_NORM_EPS = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaSpec(RecurrentSpec):
    """The sizes of a gated delta net. Its `groups` are the key heads, and its `heads` the value heads."""


class DeltaChunk(NamedTuple):
    """What the rule reads of each token of a chunk. All begin with the axes `[rows, size, key heads]`."""

    q: jax.Array  # [..., state_size], as is the next. Both are normalised.
    k: jax.Array
    v: jax.Array  # [..., value heads of a key head, head_dim]
    log_decay: jax.Array  # [..., value heads of a key head], as is the next.
    beta: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDelta(Recurrence[DeltaSpec]):
    """A gated delta net's operands. Its channels are q, k and v, and its gates are the log of the decay, and beta."""

    long_chunk = 128

    def chunk(self, activated: jax.Array, gates: jax.Array) -> DeltaChunk:
        """Splits the convolution's results and the gates by head."""
        spec = self.spec
        front = *activated.shape[:2], spec.groups
        q, k, v = jnp.split(activated, spec.groups * spec.state_size * np.array([1, 2]), axis=2)
        q, k = (_unit_length(each.reshape(*front, -1)) for each in (q, k))
        log_decay, beta = (gates[:, :, index].reshape(*front, -1) for index in range(2))
        return DeltaChunk(q * spec.state_size**-0.5, k, v.reshape(*front, -1, spec.head_dim), log_decay, beta)

    def flat_chunk(self, activated: jax.Array) -> DeltaChunk:
        """Returns `chunk` for all the tokens, with one flat axis in place of the first two."""
        return jax.tree.map(lambda field: field[0], self.chunk(activated[None], self.gates[None]))

    def mix(
        self, ssm_state: jax.Array, activated: jax.Array, gates: jax.Array, positions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        q, k, v, log_decay, beta = self.chunk(activated, gates)
        rows, size = q.shape[:2]
        decays = Decays.of(log_decay, positions)
        recalled = self.einsum("rqgn,rghpn->rqghp", jnp.concatenate([q, k], axis=1), ssm_state)  # It reads states once.
        for_queries, for_keys = (decays.of_state[..., None] * each for each in jnp.split(recalled, 2, axis=1))

        overlaps = self.einsum("rqgn,rsgn->rqsg", k, k)[..., None] * decays.between * beta[:, :, None]
        solver = _unit_lower_inverse(overlaps.transpose(0, 3, 4, 1, 2))
        u = self.einsum("rghqs,rsghp->rqghp", solver, beta[..., None] * (v - for_keys))

        weights = self.einsum("rqgn,rsgn->rqsg", q, k)[..., None] * decays.between
        y = for_queries + self.einsum("rqsgh,rsghp->rqghp", weights, u)
        added = self.einsum("rsghp,rsgn->rghpn", u * decays.between[:, -1, ..., None], k)
        return decays.of_state[:, -1, ..., None, None] * ssm_state + added, y.reshape(rows, size, self.spec.inner)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + _NORM_EPS)


def _unit_lower_inverse(a: jax.Array) -> jax.Array:
    """Returns the inverse of each matrix that has ones on its diagonal, and the entries of `a` below that.

    It joins the inverses of diagonal blocks in pairs. That takes a few batched matmuls, where substitution would take
    a step for each row.
    """
    *batch, size, _ = a.shape
    padded = 1 << (size - 1).bit_length()
    a = jnp.pad(a, [(0, 0)] * len(batch) + [(0, padded - size)] * 2)
    inverses = jnp.ones((*batch, padded, 1, 1), a.dtype)
    while (pairs := inverses.shape[-3] // 2) > 0:
        half = inverses.shape[-1]
        corners = a.reshape(*batch, pairs, 2, half, pairs, 2, half)[..., 1, :, :, 0, :]
        corner = jnp.moveaxis(jnp.diagonal(corners, axis1=-4, axis2=-2), -1, -3)
        upper, lower = inverses[..., 0::2, :, :], inverses[..., 1::2, :, :]
        joint = -jnp.matmul(lower, jnp.matmul(corner, upper, precision="highest"), precision="highest")
        inverses = jnp.block([[upper, jnp.zeros_like(upper)], [joint, lower]])
    return inverses[..., 0, :size, :size]
