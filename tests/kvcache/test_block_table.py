"""`BlockTable` against a model of it in plain Python, over random histories of operations."""

import collections
import copy
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transom.kvcache import BlockTable

SLOTS = 4
TABLES = [
    {"num_pages": 40, "page_size": 4, "max_len": 48, "windows": (5, 8, None), "max_uncommitted": 9},
    {"num_pages": 14, "page_size": 3, "max_len": 10**6, "windows": (1, 7), "max_uncommitted": 6},
    {"num_pages": 30, "page_size": 2, "max_len": 99, "windows": (4, 3), "max_uncommitted": 7, "sink_tokens": (3, 0)},
    {"num_pages": 24, "page_size": 1, "max_len": 12, "windows": (None, 2), "max_uncommitted": 12},
]
# A CPU changes a table of this size in strips.
WIDE = {"num_pages": 70, "page_size": 1, "max_len": 4000, "windows": (None, 9), "max_uncommitted": 4000}
JITTED = {name: jax.jit(getattr(BlockTable, name)) for name in ("reserve", "commit", "rewind", "release", "fork")}


@pytest.fixture(scope="module", autouse=True)
def _on_the_cpu():
    """Runs on the CPU, as the scheduler's table does. Reading thousands of small results from a GPU is slow."""
    with jax.default_device("cpu"):
        yield


class PlainTable:
    """The table in plain Python. A row maps each page number to a label, and a shared page has one label."""

    def __init__(self, num_pages, page_size, max_len, windows, max_uncommitted, sink_tokens=(0, 0, 0)):
        self.sink_tokens = sink_tokens
        self.num_pages, self.page_size, self.max_len = num_pages, page_size, max_len
        self.windows, self.max_uncommitted = windows, max_uncommitted
        self.lengths, self.committed = [0] * SLOTS, [0] * SLOTS
        self.rows = [[{} for _ in windows] for _ in range(SLOTS)]
        self.retained = []
        self.labels = itertools.count()

    def owners(self):
        held = [label for slot in self.rows for row in slot for label in row.values()]
        return collections.Counter(held + self.retained)

    def forget_unneeded(self):
        for slot, group in itertools.product(range(SLOTS), range(len(self.windows))):
            first = max(0, self.committed[slot] - (self.windows[group] or math.inf) + 1)
            self.rows[slot][group] = {
                number: label
                for number, label in self.rows[slot][group].items()
                if (number + 1) * self.page_size > first or number * self.page_size < self.sink_tokens[group]
                if number * self.page_size < self.lengths[slot]
            }

    def reserve(self, counts):
        owners = self.owners()
        free = left = self.num_pages - len(owners)
        fits = []
        for slot, count in enumerate(counts):
            end = self.lengths[slot] + count
            written = {position // self.page_size for position in range(self.lengths[slot], end)}
            new = [(row, n) for row in self.rows[slot] for n in written if n not in row or owners[row[n]] > 1]
            possible = end <= self.max_len and end - self.committed[slot] <= self.max_uncommitted and len(new) <= free
            left -= len(new) * possible
            fits.append(possible and (left >= 0 or not new))
            if fits[-1]:
                self.lengths[slot] = end
                for row, number in new:
                    row[number] = next(self.labels)
        return fits

    def commit(self, counts):
        self.committed = [min(c + n, top) for c, n, top in zip(self.committed, counts, self.lengths, strict=True)]

    def rewind(self, counts):
        self.lengths = [max(top - n, c) for c, n, top in zip(self.committed, counts, self.lengths, strict=True)]

    def release(self, mask):
        for slot in np.flatnonzero(mask):
            self.lengths[slot] = self.committed[slot] = 0

    def fork(self, parents):
        rows, committed = copy.deepcopy((self.rows, self.committed))
        for slot, parent in enumerate(parents):
            if parent >= 0:
                self.rows[slot] = copy.deepcopy(rows[parent])
                self.lengths[slot] = self.committed[slot] = committed[parent]


def assert_same_ownership(table, plain):
    """Checks that page ids and labels pair off one to one: then no page is lost or owned twice."""
    assert (table.lengths.tolist(), table.committed.tolist()) == (plain.lengths, plain.committed)
    pairs = set()
    for group, window in enumerate(plain.windows):
        kv_lens = table.kv_lens(group).tolist()
        for slot, entries in enumerate(table.page_table(group).tolist()):
            row = plain.rows[slot][group]
            assert entries[len(row) :] == [-1] * (len(entries) - len(row))
            pairs |= set(zip(entries[: len(row)], [row[number] for number in sorted(row)], strict=True))
            assert kv_lens[slot] == (plain.lengths[slot] - (max(row) + 1 - len(row)) * plain.page_size if row else 0)
            if window is not None:
                uncommitted = plain.lengths[slot] - plain.committed[slot]
                sinks = math.ceil(plain.sink_tokens[group] / plain.page_size)
                assert len(row) <= sinks + math.ceil((window + uncommitted - 2) / plain.page_size) + 1
    assert len(pairs) == len({page for page, _ in pairs}) == len({label for _, label in pairs})
    assert all(0 <= page < plain.num_pages for page, _ in pairs)
    assert table.num_free_pages == plain.num_pages - len(plain.owners())


def random_operations(seed, count):
    rng = np.random.default_rng(seed)
    for name in rng.choice([*JITTED, "retain", "drop"], count, p=[0.33, 0.3, 0.1, 0.06, 0.11, 0.05, 0.05]):
        if name == "release":
            yield name, rng.random(SLOTS) < 0.4
        elif name == "fork":
            yield name, np.where(rng.random(SLOTS) < 0.4, rng.integers(0, SLOTS, SLOTS), -1)
        else:
            yield name, rng.integers(0, 8, SLOTS)


@pytest.mark.parametrize("sizes", [*TABLES, WIDE])
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_any_history_agrees_with_a_plain_model(sizes, seed):
    table, plain = BlockTable.create(num_slots=SLOTS, **sizes), PlainTable(**sizes)
    retained = []
    for name, argument in random_operations(seed, 80):
        if name == "retain":
            retained.append(table.page_table(0)[argument[0] % SLOTS])
            plain.retained += plain.rows[argument[0] % SLOTS][0].values()
            table = table.retain(retained[-1])
        elif name == "drop":
            while retained:
                table = table.drop(retained.pop())
            plain.retained.clear()
        elif name == "reserve":
            before = table
            table, reservation = JITTED[name](table, argument)
            assert reservation.fits.tolist() == plain.reserve(argument)
            for group in range(len(sizes["windows"])):
                refused = ~np.asarray(reservation.fits)
                assert np.array_equal(*(np.asarray(t.page_table(group))[refused] for t in (before, table)))
        else:
            table = JITTED[name](table, argument)
            getattr(plain, name)(argument)
        plain.forget_unneeded()
        assert_same_ownership(table, plain)


@pytest.mark.parametrize("sizes", [*TABLES, WIDE])
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_every_sequence_reads_back_its_own_tokens(sizes, seed):
    table = BlockTable.create(num_slots=SLOTS, **sizes)
    pool = np.full((sizes["num_pages"], sizes["page_size"]), -1)
    tokens, fresh = [[] for _ in range(SLOTS)], itertools.count()
    for name, argument in random_operations(seed, 80):
        if name == "reserve":
            table, reservation = JITTED[name](table, argument)
            sources, targets = np.asarray(reservation.copy_sources), np.asarray(reservation.copy_targets)
            pool[targets[targets >= 0]] = pool[sources[targets >= 0]]
        elif name in JITTED:
            table = JITTED[name](table, argument)
        if name == "fork":
            tokens = [tokens[slot if parent < 0 else parent] for slot, parent in enumerate(argument)]
        known = [len(row) for row in tokens]
        tokens = [
            row[:length] + [next(fresh) for _ in range(len(row), length)]
            for row, length in zip(tokens, table.lengths.tolist(), strict=True)
        ]
        for group, window in enumerate(sizes["windows"]):
            rows, offsets = np.asarray(table.page_table(group)), np.asarray(table.lengths - table.kv_lens(group))
            for slot, committed in enumerate(table.committed.tolist()):
                first, sinks = committed - window + 1 if window else 0, table.sink_tokens[group]
                for position in (p for p in range(len(tokens[slot])) if p >= first or p < sinks):
                    column, place = divmod(position - offsets[slot] * (position >= sinks), sizes["page_size"])
                    if position >= known[slot]:
                        pool[rows[slot, column], place] = tokens[slot][position]
                    assert pool[rows[slot, column], place] == tokens[slot][position]


@pytest.mark.parametrize("sizes", TABLES)
def test_jitted_on_the_best_device_equals_eager_on_the_cpu(sizes):
    table = BlockTable.create(num_slots=SLOTS, **sizes)
    for name, argument in random_operations(0, 60):
        if name in JITTED:
            jitted = jax.device_get(JITTED[name](jax.device_put(table, jax.devices()[0]), argument))
            eager = getattr(table, name)(argument)
            assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), jitted, eager))
            table = eager[0] if name == "reserve" else eager


@pytest.mark.parametrize("sizes", TABLES)
def test_attaching_another_slots_pages_equals_forking_it(sizes):
    table, attach = BlockTable.create(num_slots=SLOTS, **sizes), jax.jit(BlockTable.attach)
    for name, argument in random_operations(1, 200):
        if name == "fork":
            parents = np.where(np.asarray(table.committed)[argument] > 0, argument, -1)
            rows = [np.asarray(table.page_table(group))[parents] for group in range(len(table.windows))]
            attached = attach(table, np.where(parents < 0, 0, np.asarray(table.committed)[parents]), rows)
            table = JITTED[name](table, parents)
            assert jax.tree.all(jax.tree.map(np.array_equal, attached, table))
        elif name in JITTED:
            table = JITTED[name](table, argument)
            table = table[0] if name == "reserve" else table


def test_a_stream_far_longer_than_the_table_runs_in_a_while_loop():
    table = BlockTable.create(num_pages=4, page_size=4, num_slots=1, max_len=5000, windows=[8], max_uncommitted=3)

    def speculate(carry):
        table, reservation = carry[0].reserve(3)
        return table.commit(2).rewind(1), reservation.fits.all()

    table, _ = jax.lax.while_loop(lambda carry: carry[1], speculate, (table, jnp.bool_(True)))
    assert table.page_table().shape == (1, 4)
    assert table.committed.tolist() == [4998]


def test_a_huge_request_does_not_wrap_around():
    table, _ = BlockTable.create(num_pages=4, page_size=4, num_slots=2, max_len=16).reserve(1)
    table, reservation = table.reserve(np.array([2**31 - 1, 4]))
    assert (reservation.fits.tolist(), table.lengths.tolist()) == ([False, True], [1, 5])


def test_bad_arguments_are_named():
    sizes = {"num_pages": 4, "page_size": 4, "num_slots": 2, "max_len": 16}
    with pytest.raises(ValueError, match=r"windows\[1\] must be"):
        BlockTable.create(**sizes, windows=[None, 0])
    with pytest.raises(ValueError, match="expected 2 integers"):
        BlockTable.create(**sizes).reserve(np.ones(3, int))
    with pytest.raises(ValueError, match="expected 2 booleans"):
        BlockTable.create(**sizes).release(1)
