"""The split-KV schedule covers every key once, and balances the work."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transom.pallas_kernels.attention.problem import Operands, Options
from transom.pallas_kernels.attention.schedule import plan_schedule
from transom.pallas_kernels.attention.tiles import MosaicTiles

SEQS, SPLITS, TILE = 6, 16, 64


@functools.partial(jax.jit, static_argnames="window")
def schedule(lens, window=None):
    operands = Operands(np.zeros((SEQS, 1, 64)), None, None, None, lens)
    return plan_schedule(operands, Options(scale=1, window=window), 1, MosaicTiles(TILE, 2, SPLITS)).items


def live_items(lens, window=None):
    items = jax.device_get(schedule(np.array(lens, np.int32), window))
    return jax.tree.map(lambda field: field[items.block.size > 0], items)


@pytest.mark.parametrize("window", [None, 1000])
@given(st.lists(st.integers(0, 300) | st.integers(0, 200_000), min_size=SEQS, max_size=SEQS))
def test_splits_cover_each_span_once_in_order_and_none_is_long(window, lens):
    items = live_items(lens, window)
    block = items.block
    for seq, length in enumerate(lens):
        own = np.flatnonzero(block.seq == seq)
        assert items.split[own].tolist() == list(range(items.num_splits[own[0]]))
        assert (np.diff(items.slot[own]) == 1).all()
        assert [*block.start[own], length] == [max(length - (window or length), 0), *block.stop[own]]
    assert len(set(items.slot)) == len(items.slot)
    keys = block.stop - block.start
    assert keys.max() <= 1.5 * keys.sum() / SPLITS + 3 * TILE


def test_one_long_sequence_gets_the_cores_and_goes_first():
    items = live_items([70, 70, 100_000, 70, 70, 70])
    assert items.block.seq.tolist() == [2] * 15 + [0, 1, 3, 4, 5]
