"""The block table: which pages each sequence holds, as an immutable value."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from transom.kvcache.layout import AttentionWindow

_NO_PAGE = -1
_SMALL_TABLE = 8192  # Up to this many entries, a CPU visits them all faster than it would loop over strips.
_STRIP = 4  # Columns.

_Span = tuple[jax.Array, jax.Array]  # Each slot's first column, and the one after its last.
_Change = Callable[["BlockTable", int, jax.Array, jax.Array], "BlockTable"]


class Reservation(NamedTuple):
    """The outcome of `BlockTable.reserve`: which slots got their pages, and which shared pages need a copy-on-write.

    Pass the copies to `copy_pages`, for every pair of page arrays, before writing the new tokens.
    Only a table that has used `fork`, `attach` or `retain` ever asks for one.
    """

    fits: jax.Array  # [slots] bool. A row that did not fit is unchanged.
    copy_sources: jax.Array  # [groups * slots], -1 where there is nothing to copy.
    copy_targets: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockTable:
    """The pages of a batch of sequences, with one row per slot and group, and a reference count for each page.

    A group is a set of layers that share a window. All groups draw from one pool of page ids. Every
    operation is pure, acts on all slots at once, and runs under `jax.jit`. Per-slot arguments are
    `[slots]` arrays, or one value for every slot.

    A step calls `reserve`, writes and attends through `page_table` and `kv_lens`, and then calls
    `commit` for the tokens it keeps and `rewind` for the rest. A sliding row holds only its live
    pages, after those of its sink tokens, and its `kv_lens` leave out the pages that have gone.
    """

    lengths: jax.Array  # [slots]: tokens that have been reserved, committed or not.
    committed: jax.Array  # [slots]: tokens that can no longer be rewound.
    _rows: tuple[jax.Array, ...]  # [slots, width] for each group.
    _ref_counts: jax.Array  # [pages]: rows that hold the page, plus its retains. 0 means free.
    page_size: int = dataclasses.field(metadata={"static": True})
    windows: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    sink_tokens: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    max_len: int = dataclasses.field(metadata={"static": True})
    max_uncommitted: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        *,
        num_pages: int,
        page_size: int,
        num_slots: int,
        max_len: int,
        windows: Sequence[int | None] = (None,),
        max_uncommitted: int | None = None,
        sink_tokens: int | Sequence[int] = 0,
    ) -> "BlockTable":
        """Returns an empty table.

        Args:
            num_pages: Size of the pool.
            page_size: Tokens per page.
            num_slots: Sequences that can hold pages at once.
            max_len: Most tokens in a sequence.
            windows: One per group. None is full attention.
            max_uncommitted: Most tokens that a sequence may have reserved and not yet committed. It
                bounds the width of sliding rows. Defaults to `max_len`.
            sink_tokens: How many of a sequence's first tokens keep their pages after they leave the
                window. One number, or one per group.
        """
        max_uncommitted = max_len if max_uncommitted is None else max_uncommitted
        sizes = {
            "num_pages": num_pages,
            "page_size": page_size,
            "num_slots": num_slots,
            "max_len": max_len,
            "max_uncommitted": max_uncommitted,
        } | {f"windows[{group}]": window for group, window in enumerate(windows) if window is not None}
        for name, size in sizes.items():
            if not (isinstance(size, numbers.Integral) and 1 <= size < 2**31):
                raise ValueError(f"{name} must be an integer from 1 to 2**31 - 1, got {size!r}")
        if not windows:
            raise ValueError("windows must name at least one group")
        sinks = tuple(np.broadcast_to(sink_tokens, np.shape(sink_tokens) or len(windows)).tolist())
        if len(sinks) != len(windows) or not all(isinstance(n, int) and 0 <= n < 2**31 for n in sinks):
            raise ValueError(f"sink_tokens must be an integer of at least 0, or one per group, got {sink_tokens!r}")
        widths = [
            window.row_pages(page_size, max_len, max_uncommitted) for window in map(AttentionWindow, windows, sinks)
        ]
        return cls(
            lengths=jnp.zeros(num_slots, jnp.int32),
            committed=jnp.zeros(num_slots, jnp.int32),
            _rows=tuple(jnp.full((num_slots, width), _NO_PAGE, jnp.int32) for width in widths),
            _ref_counts=jnp.zeros(num_pages, jnp.int32),
            page_size=page_size,
            windows=tuple(windows),
            sink_tokens=sinks,
            max_len=max_len,
            max_uncommitted=max_uncommitted,
        )

    @property
    def num_pages(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free_pages(self) -> jax.Array:
        return jnp.sum(self._ref_counts == 0, dtype=jnp.int32)

    @property
    def owners(self) -> jax.Array:
        """Each page's reference count, `[pages]`: how many rows and retains hold it."""
        return self._ref_counts

    def page_table(self, group: int = 0) -> jax.Array:
        """Returns `[slots, width]`: the pages of each row in order, then -1."""
        return self._rows[group]

    def kv_lens(self, group: int = 0) -> jax.Array:
        """Returns `[slots]`: each sequence's length, less the tokens of the pages that have slid out of its row."""
        return self.lengths - self._num_departed(group) * self.page_size

    def reserve(self, num_tokens: ArrayLike) -> tuple["BlockTable", Reservation]:
        """Makes room for `num_tokens` more tokens in each slot, in every group or in none.

        A row does not fit if it would pass `max_len` or `max_uncommitted`, or if pages run out.
        Lower slots are served first, but one that could not fit even alone holds up no other.
        """
        num_tokens = jnp.maximum(self._per_slot(num_tokens), 0)
        room = jnp.minimum(self.max_len - self.lengths, self.max_uncommitted - (self.lengths - self.committed))
        allowed = num_tokens <= room
        num_tokens = jnp.where(allowed, num_tokens, 0)
        grown = dataclasses.replace(self, lengths=self.lengths + num_tokens)

        # Each group needs new pages in the columns [begin, end). Those include its last page if that page is
        # shared and about to be written, which is a copy-on-write.
        writes_last_page = (num_tokens > 0) & (self.lengths % self.page_size > 0)
        spans, shared_pages = [], []
        for group, rows in enumerate(self._rows):
            held = self._num_held(group)
            last_page = jnp.take_along_axis(rows, held[:, None] - 1, axis=1)[:, 0]
            shared = writes_last_page & (self._ref_counts[last_page] > 1)
            spans.append((held - shared, grown._num_held(group)))
            shared_pages.append(jnp.where(shared, last_page, _NO_PAGE))

        # Slots that could not fit even alone are refused first. The rest are served in order while pages last.
        needed = jnp.stack([end - begin for begin, end in spans]).sum(axis=0, dtype=jnp.int32)
        free = self._ref_counts == 0
        free_rank = jnp.cumsum(free, dtype=jnp.int32)
        fits = allowed & (needed <= free_rank[-1])
        needed = jnp.where(fits, needed, 0)
        fits &= (needed == 0) | (jnp.cumsum(needed) <= free_rank[-1])
        needed = jnp.where(fits, needed, 0)

        # Each slot takes the next run of free pages, and deals them out to its groups.
        page_ids = jnp.arange(self.num_pages, dtype=jnp.int32)
        free_pages = page_ids.at[jnp.where(free, free_rank - 1, self.num_pages)].set(page_ids, mode="drop")
        next_free = jnp.cumsum(needed) - needed
        firsts, sources, targets = [], [], []
        for (begin, end), shared_page in zip(spans, shared_pages, strict=True):
            firsts.append(next_free)
            copied = fits & (shared_page != _NO_PAGE)
            sources.append(jnp.where(copied, shared_page, _NO_PAGE))
            targets.append(jnp.where(copied, free_pages[next_free], _NO_PAGE))
            next_free += end - begin

        def deal(table: BlockTable, group: int, nth: jax.Array, columns: jax.Array) -> BlockTable:
            return table._with_pages(group, columns, free_pages[firsts[group][:, None] + nth])

        spans = [(begin, jnp.where(fits, end, begin)) for begin, end in spans]
        table = self._visit(dict(enumerate(spans)), deal, self._most_changing)

        reservation = Reservation(fits, jnp.concatenate(sources), jnp.concatenate(targets))
        table = dataclasses.replace(
            table,
            lengths=jnp.where(fits, grown.lengths, self.lengths),
            _ref_counts=self._ref_counts + (free & (free_rank <= needed.sum())),
        )
        return table.drop(reservation.copy_sources), reservation

    def commit(self, num_tokens: ArrayLike) -> "BlockTable":
        """Makes up to `num_tokens` reserved tokens final, and frees the pages that have slid out of a window."""
        table = dataclasses.replace(self, committed=self.committed + self._at_most_uncommitted(num_tokens))
        shifts, spans = {}, {}
        for group, window in enumerate(self.windows):
            if window is not None:
                shifts[group] = table._num_departed(group) - self._num_departed(group)
                kept = jnp.full_like(self.lengths, self._window(group).sink_pages(self.page_size))
                spans[group] = kept, jnp.where(shifts[group] > 0, self._num_held(group), kept)

        def slide(table: BlockTable, group: int, nth: jax.Array, columns: jax.Array) -> BlockTable:
            shift = shifts[group][:, None]
            table = table.drop(jnp.where(nth < shift, _pages_at(table._rows[group], columns), _NO_PAGE))
            return table._with_pages(group, columns, _pages_at(table._rows[group], columns + shift))

        return table._visit(spans, slide)

    def rewind(self, num_tokens: ArrayLike) -> "BlockTable":
        """Takes back up to `num_tokens` uncommitted tokens, and the pages that only they needed."""
        lengths = self.lengths - self._at_most_uncommitted(num_tokens)
        return self._shortened(lengths, self.committed, self._most_changing)

    def release(self, mask: ArrayLike) -> "BlockTable":
        """Empties the slots where the boolean `mask` is true."""
        mask = self._per_slot(mask, jnp.bool_)
        return self._shortened(jnp.where(mask, 0, self.lengths), jnp.where(mask, 0, self.committed))

    def fork(self, parents: ArrayLike) -> "BlockTable":
        """Makes each slot `s` share the committed tokens that slot `parents[s]` had before this call.

        A slot gives up what it held. One whose parent is negative, or not a slot, is left alone.
        """
        parents = self._per_slot(parents)
        forked = (parents >= 0) & (parents < len(parents))
        return self._restarted(forked, self.committed[parents], [rows[parents] for rows in self._rows])

    def attach(self, lengths: ArrayLike, rows: Sequence[ArrayLike]) -> "BlockTable":
        """Starts each slot whose length is positive with that many committed tokens, in pages that exist.

        `rows` has an array like `page_table(group)` for each group: the pages that a slot of that
        length would hold there. A slot gives up what it held.
        """
        lengths = self._per_slot(lengths)
        given = [jnp.asarray(each, jnp.int32) for each in rows]
        if [each.shape for each in given] != [each.shape for each in self._rows]:
            raise ValueError(f"rows must have the shapes {[each.shape for each in self._rows]}, one for each group")
        return self._restarted((lengths > 0) & (lengths <= self.max_len), lengths, given)

    def retain(self, pages: ArrayLike) -> "BlockTable":
        """Adds a reference to each listed page, so that it outlives its rows. Negative ids are skipped."""
        return self._add_references(pages, 1)

    def drop(self, pages: ArrayLike) -> "BlockTable":
        """Undoes one `retain` of each listed page. Negative ids are skipped."""
        return self._add_references(pages, -1)

    def _add_references(self, pages: ArrayLike, change: int) -> "BlockTable":
        pages = jnp.asarray(pages, jnp.int32)
        counts = self._ref_counts.at[jnp.where(pages < 0, self.num_pages, pages)].add(change, mode="drop")
        return dataclasses.replace(self, _ref_counts=counts)

    def _restarted(self, chosen: jax.Array, lengths: jax.Array, given: list[jax.Array]) -> "BlockTable":
        """Gives each `chosen` slot that many committed tokens, in the first pages of its `given` rows."""
        table = dataclasses.replace(
            self.release(chosen),
            lengths=jnp.where(chosen, lengths, self.lengths),
            committed=jnp.where(chosen, lengths, self.committed),
        )

        def share(table: BlockTable, group: int, _: jax.Array, columns: jax.Array) -> BlockTable:
            pages = _pages_at(given[group], columns)
            return table.retain(pages)._with_pages(group, columns, pages)

        ends = [jnp.where(chosen, table._num_held(group), 0) for group in range(len(given))]
        return table._visit({group: (jnp.zeros_like(end), end) for group, end in enumerate(ends)}, share)

    def _shortened(self, lengths: jax.Array, committed: jax.Array, most_columns: int | None = None) -> "BlockTable":
        """Returns the table with these lengths, and without the pages past them."""
        table = dataclasses.replace(self, lengths=lengths, committed=committed)

        def clear(table: BlockTable, group: int, _: jax.Array, columns: jax.Array) -> BlockTable:
            pages = _pages_at(table._rows[group], columns)
            # Using `pages` puts the write after the read. Otherwise XLA would copy the whole table for the latter.
            return table.drop(pages)._with_pages(group, columns, jnp.minimum(pages, _NO_PAGE))

        spans = {group: (table._num_held(group), self._num_held(group)) for group in range(len(self._rows))}
        return table._visit(spans, clear, most_columns)

    def _visit(self, spans: Mapping[int, _Span], change: _Change, most_columns: int | None = None) -> "BlockTable":
        """Calls `change(table, group, nth, columns)` so as to cover each group's span of columns, from left to right.

        `columns` is `[slots, n]`: the `nth` of each span, and past the row's end where the span is over. A CPU takes a
        large table in strips, so its cost follows the longest span. A GPU would have to ask the host when to stop.
        """
        widths = {group: min(self._rows[group].shape[1], most_columns or self.max_len) for group in spans}

        def visit(table: BlockTable, numbers: jax.Array) -> BlockTable:
            for group, (begin, end) in spans.items():
                nth = numbers[None, : widths[group]]
                columns = jnp.where(nth < (end - begin)[:, None], begin[:, None] + nth, self._rows[group].shape[1])
                table = change(table, group, nth, columns)
            return table

        def at_once() -> BlockTable:
            return visit(self, jnp.arange(max(widths.values(), default=0), dtype=jnp.int32))

        def in_strips() -> BlockTable:
            strip = jnp.arange(_STRIP, dtype=jnp.int32)
            count = -(-jnp.stack([end - begin for begin, end in spans.values()]).max() // _STRIP)
            return lax.fori_loop(0, count, lambda number, table: visit(table, number * _STRIP + strip), self)

        is_large = len(self.lengths) * sum(widths.values()) > _SMALL_TABLE
        return lax.platform_dependent(cpu=in_strips, default=at_once) if is_large else at_once()

    def _with_pages(self, group: int, columns: jax.Array, pages: ArrayLike) -> "BlockTable":
        """Returns the table with `pages` in some columns of a group's rows. It counts no references."""
        rows = list(self._rows)
        slots = jnp.arange(len(columns), dtype=jnp.int32)[:, None]
        rows[group] = rows[group].at[slots, columns].set(pages, mode="drop")
        return dataclasses.replace(self, _rows=tuple(rows))

    @property
    def _most_changing(self) -> int:
        """How many columns a row can gain in one reservation, or lose in one rewind."""
        return -(-self.max_uncommitted // self.page_size) + 1

    def _num_departed(self, group: int) -> jax.Array:
        """Returns how many pages have slid out of each row. Only committed tokens count, so rewinding is safe."""
        return self._window(group).departed_pages(self.page_size, self.committed)

    def _window(self, group: int) -> AttentionWindow:
        return AttentionWindow(self.windows[group], self.sink_tokens[group])

    def _num_held(self, group: int) -> jax.Array:
        return -(-self.kv_lens(group) // self.page_size)

    def _at_most_uncommitted(self, num_tokens: ArrayLike) -> jax.Array:
        return jnp.clip(self._per_slot(num_tokens), 0, self.lengths - self.committed)

    def _per_slot(self, value: ArrayLike, dtype: jax.typing.DTypeLike = jnp.int32) -> jax.Array:
        """Checks a per-slot argument, and broadcasts it to `[slots]`."""
        array = jnp.asarray(value)
        kind, dtype_kinds = ("booleans", "b") if dtype == jnp.bool_ else ("integers", "biu")
        if array.shape not in ((), self.lengths.shape) or array.dtype.kind not in dtype_kinds:
            raise ValueError(f"expected {len(self.lengths)} {kind}, one per slot, got {array.dtype}{list(array.shape)}")
        return jnp.broadcast_to(array.astype(dtype), self.lengths.shape)


def _pages_at(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, columns, axis=1, fill_value=_NO_PAGE)
