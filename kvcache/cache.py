"""The arrays that a `KVLayout` describes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from transom.kvcache.layout import KVLayout, Place
from transom.kvcache.pages import copy_pages
from transom.pallas_kernels.mamba import State
from transom.pallas_kernels.storage import SCALE_DTYPE, Pages, ScaledPages, storage_dtype, values_and_scales

_Pair = tuple[jax.Array, jax.Array]  # For keys, and for values.


class Cache(NamedTuple):
    """A step takes a `copy`, and replaces entries of that as its layers write."""

    pages: list[_Pair]
    scales: dict[tuple[int, int], _Pair]  # Of 8-bit pages, by pair and head size.
    states: list[State]

    @classmethod
    def allocate(cls, layout: KVLayout, num_pages: int, num_slots: int, platform: str) -> "Cache":
        def pair(rows: int, *rest: int, dtype: Any) -> _Pair:
            k, v = (jnp.zeros((num_pages, rows, layout.page_size, *rest), dtype) for _ in range(2))
            return k, v

        return cls(
            [pair(*geometry, dtype=storage_dtype(layout.dtype, platform)) for geometry in layout.pairs],
            {key: pair(rows, dtype=SCALE_DTYPE) for key, rows in layout.scale_rows.items()},
            [spec.allocate(num_slots) for spec in layout.states],
        )

    def copy(self) -> "Cache":
        return jax.tree.map(lambda array: array, self)

    def view(self, place: Place) -> tuple[Pages, Pages]:
        """A pair's K and V pages in a layer's geometry. The bytes stay where they are."""
        (kv_heads, head_dim), pair = place.geometry, self.pages[place.pair]
        k, v = (each.reshape(-1, kv_heads, each.shape[2], head_dim) for each in pair)
        if not self.scales:
            return k, v
        k_scales, v_scales = (each.reshape(k.shape[:3]) for each in self.scales[place.pair, head_dim])
        return ScaledPages(k, k_scales), ScaledPages(v, v_scales)

    def store(self, place: Place, *pages: Pages) -> None:
        """Takes back what became of a `view`."""
        values, scales = zip(*map(values_and_scales, pages), strict=True)
        self.pages[place.pair] = jax.tree.map(_shaped_like, self.pages[place.pair], values)
        if self.scales:
            key = place.pair, place.geometry.head_dim
            self.scales[key] = jax.tree.map(_shaped_like, self.scales[key], scales)

    def with_copies(self, sources: jax.Array, targets: jax.Array) -> "Cache":
        """As `copy_pages`."""
        scales = {key: copy_pages(*pair, sources, targets) for key, pair in self.scales.items()}
        return Cache([copy_pages(*pair, sources, targets) for pair in self.pages], scales, self.states)


def _shaped_like(old: jax.Array, new: jax.Array) -> jax.Array:
    return new.reshape(old.shape)
