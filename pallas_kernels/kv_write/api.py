"""The entry point of the KV write: applies RoPE to a step's queries and keys, and stores its keys and values."""

from typing import NamedTuple

import jax

from transom.pallas_kernels.formats import Pages
from transom.pallas_kernels.kv_write.xla import scatter
from transom.pallas_kernels.paged import PagedProblem, sm90_obstacle
from transom.pallas_kernels.qk_norm import QKNorm
from transom.pallas_kernels.rope import Rope, RopeTables
from transom.pallas_kernels.target import Implementation, Operation, Target, arithmetic_for, invariant_target

_Result = tuple[jax.Array, Pages, Pages]


class Write(NamedTuple):
    """The operands of one layer's KV write."""

    q: jax.Array  # [tokens, heads, head_dim]
    k: jax.Array  # [tokens, kv_heads, head_dim]
    v: jax.Array
    pages: tuple[Pages, Pages]
    places: jax.Array  # [2, tokens]: each token's page and row. A page past the end writes nothing.
    positions: jax.Array  # [tokens]
    kv_scales: jax.Array | None  # [2]: the per-tensor scales, by which keys and values are divided.
    norm: QKNorm | None

    def normalized(self) -> "Write":
        """Returns the same write, with its norms applied through XLA."""
        norm = self.norm
        return self if norm is None else self._replace(q=norm.queries(self.q), k=norm.keys(self.k), norm=None)


def rotate_and_write(write: Write, rope: Rope, target: Target) -> _Result:
    """Returns the rotated queries, and the K and V pages."""
    choice = target.choose(KV_WRITE, PagedProblem.of_arrays(write.q, write.pages[0]))
    backend = choice.backend if write.q.size else "xla"  # A kernel cannot have an empty grid.
    with jax.named_scope("kv_write"), arithmetic_for(target):
        return KV_WRITE.implementation(backend)(write, rope)


def _sm90(write: Write, rope: Rope) -> _Result:
    from transom.pallas_kernels.kv_write.sm90 import mosaic_write  # JAX 0.10 cannot import it.

    if invariant_target():  # The kernel's norms do not sum in the training pass's order.
        write = write.normalized()
    tables = RopeTables.of(rope, write.q, write.positions)
    arrays = write.q, write.k, write.v, write.pages, write.places, tables, write.kv_scales, write.norm
    return mosaic_write(*arrays, rope=rope)


def _xla(write: Write, rope: Rope) -> _Result:
    k_scale, v_scale = (None, None) if write.kv_scales is None else write.kv_scales
    q, k, *_ = write.normalized()
    k_pages = scatter(write.pages[0], rope.keys(k, write.positions), write.places, k_scale)
    v_pages = scatter(write.pages[1], write.v, write.places, v_scale)
    return rope.queries(q, write.positions), k_pages, v_pages


KV_WRITE: Operation[PagedProblem] = Operation(
    "kv_write",
    (
        Implementation("mosaic", _sm90, sm90_obstacle, batch_invariant=True),
        Implementation("xla", _xla, batch_invariant=True),
    ),
    essential=True,
)
