"""The static layout of the pool: which layer uses which arrays, and what a page and a sequence cost."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np


def first_live_page(window: int | None, page_size: int, committed: int) -> int:
    """The first page that the query after `committed` tokens sees."""
    return 0 if window is None else max(committed - (window - 1), 0) // page_size


def row_pages(window: int | None, page_size: int, length: int, uncommitted: int) -> int:
    """The most pages that a group holds for a sequence of up to `length` tokens."""
    pages = -(-length // page_size)
    if window is None:
        return pages
    # The live keys are the window - 1 before the first uncommitted token, and all after it. At
    # worst they begin in the last place of a page.
    return min(pages, -(-(window + uncommitted - 2) // page_size) + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KVLayout:
    """A pool of `num_pairs` pairs of K and V arrays, in which a page id names that page of every pair.

    Layers of one window form groups of up to `num_pairs`, and a group's j-th layer uses pair j. Any
    page can thus serve any group, and no split between windows is fixed in advance.
    """

    page_size: int
    kv_heads: int
    head_dim: int
    dtype: np.dtype
    num_pairs: int
    windows: tuple[int | None, ...]  # Of each group.
    places: tuple[tuple[int, int], ...]  # The group and the pair of each layer.

    @classmethod
    def plan(
        cls, layer_windows: Sequence[int | None], *, page_size: int, kv_heads: int, head_dim: int, dtype: np.dtype
    ) -> "KVLayout":
        counts = collections.Counter(layer_windows)
        # A group that is not full leaves part of each page unused: take the size that wastes least.
        num_pairs = min(counts.values(), key=lambda size: (sum(-count % size for count in counts.values()), -size))
        groups: dict[tuple[int | None, int], int] = {}
        seen: collections.Counter[int | None] = collections.Counter()
        places = []
        for window in layer_windows:
            nth_group, pair = divmod(seen[window], num_pairs)
            seen[window] += 1
            places.append((groups.setdefault((window, nth_group), len(groups)), pair))
        return cls(
            page_size=page_size,
            kv_heads=kv_heads,
            head_dim=head_dim,
            dtype=np.dtype(dtype),
            num_pairs=num_pairs,
            windows=tuple(window for window, _ in groups),
            places=tuple(places),
        )

    @property
    def page_bytes(self) -> int:
        """What one page id costs across all pairs."""
        return 2 * self.num_pairs * self.kv_heads * self.page_size * self.head_dim * self.dtype.itemsize

    def pages_within(self, budget_bytes: int) -> int:
        return budget_bytes // self.page_bytes

    def sequence_pages(self, length: int, uncommitted: int) -> int:
        """The most pages that a sequence of up to `length` tokens holds, over all groups."""
        return sum(row_pages(window, self.page_size, length, uncommitted) for window in self.windows)
