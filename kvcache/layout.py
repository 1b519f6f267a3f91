"""The static layout of the pool: which layer uses which arrays, and what a page and a sequence cost."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from transom.pallas_kernels.storage import LARGEST, SCALE_DTYPE

Count = TypeVar("Count", int, jax.Array)


class Reach(NamedTuple):
    """The keys that a layer's queries see: the last `window`, or all if that is None, and the first `sink_tokens`."""

    window: int | None
    sink_tokens: int = 0

    def covers(self, window: int | None) -> bool:
        return self.window is None or (window is not None and window <= self.window)

    def sink_pages(self, page_size: int) -> int:
        return -(-self.sink_tokens // page_size)

    def departed_pages(self, page_size: int, committed: Count) -> Count:
        """How many pages after the sinks' the query that follows `committed` tokens no longer sees."""
        if self.window is None:
            return committed * 0
        behind = (committed - (self.window - 1)) // page_size - self.sink_pages(page_size)
        return behind * (behind > 0)

    def row_pages(self, page_size: int, length: int, uncommitted: int) -> int:
        """The most pages that a group holds for a sequence of up to `length` tokens."""
        pages = -(-length // page_size)
        if self.window is None:
            return pages
        # The live keys are the window - 1 before the first uncommitted token, and all after it. At
        # worst they begin in the last place of a page.
        return min(pages, self.sink_pages(page_size) + -(-(self.window + uncommitted - 2) // page_size) + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KVLayout:
    """A pool of `num_pairs` pairs of K and V arrays, in which a page id names that page of every pair.

    Layers of one reach form groups of up to `num_pairs`, and a group's j-th layer uses pair j. Any
    page can thus serve any group, and no split between windows is fixed in advance.

    A `guest`, such as a draft model, has further pairs of its own geometry, and shares the groups and page ids.
    """

    page_size: int
    kv_heads: int
    head_dim: int
    dtype: np.dtype
    num_pairs: int
    groups: tuple[Reach, ...]
    places: tuple[tuple[int, int], ...]  # The group and the pair of each layer.
    guest: "KVLayout | None" = None

    @classmethod
    def plan(
        cls, layers: Sequence[Reach], *, page_size: int, kv_heads: int, head_dim: int, dtype: np.dtype
    ) -> "KVLayout":
        counts = collections.Counter(layers)
        # A group that is not full leaves part of each page unused: take the size that wastes least.
        num_pairs = min(counts.values(), key=lambda size: (sum(-count % size for count in counts.values()), -size))
        groups: dict[tuple[Reach, int], int] = {}
        seen: collections.Counter[Reach] = collections.Counter()
        places = []
        for reach in layers:
            nth_group, pair = divmod(seen[reach], num_pairs)
            seen[reach] += 1
            places.append((groups.setdefault((reach, nth_group), len(groups)), pair))
        return cls(
            page_size=page_size,
            kv_heads=kv_heads,
            head_dim=head_dim,
            dtype=np.dtype(dtype),
            num_pairs=num_pairs,
            groups=tuple(reach for reach, _ in groups),
            places=tuple(places),
        )

    def hosting(self, windows: Sequence[int | None], *, kv_heads: int, head_dim: int) -> "KVLayout":
        """With a guest whose layers have `windows`. Where no group keeps that many keys, a layer sees fewer."""
        lengths = [reach.window or math.inf for reach in self.groups]
        used, places = [0] * len(self.groups), {}
        for layer in sorted(range(len(windows)), key=lambda layer: -(windows[layer] or math.inf)):
            needed = min(windows[layer] or math.inf, max(lengths))
            group = min((group for group, length in enumerate(lengths) if length >= needed), key=used.__getitem__)
            places[layer] = group, self.num_pairs + used[group]
            used[group] += 1
        ordered = tuple(places[layer] for layer in range(len(windows)))
        guest = dataclasses.replace(self, kv_heads=kv_heads, head_dim=head_dim, num_pairs=max(used), places=ordered)
        return dataclasses.replace(self, guest=guest)

    @property
    def scaled(self) -> bool:
        return self.dtype in LARGEST

    @property
    def page_bytes(self) -> int:
        """What one page id costs across all pairs."""
        vector = self.head_dim * self.dtype.itemsize + self.scaled * SCALE_DTYPE.itemsize
        own = 2 * self.num_pairs * self.kv_heads * self.page_size * vector
        return own + (self.guest.page_bytes if self.guest else 0)

    @property
    def table_options(self) -> dict[str, Any]:
        """For `BlockTable.create`."""
        windows, sink_tokens = zip(*self.groups, strict=True)
        return {"page_size": self.page_size, "windows": windows, "sink_tokens": sink_tokens}

    def pages_within(self, budget_bytes: int) -> int:
        return budget_bytes // self.page_bytes

    def sequence_pages(self, length: int, uncommitted: int) -> int:
        """The most pages that a sequence of up to `length` tokens holds, over all groups."""
        return sum(reach.row_pages(self.page_size, length, uncommitted) for reach in self.groups)
