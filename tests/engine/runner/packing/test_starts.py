"""The rows of the decode state that the host writes, against writing each slot by hand."""

import jax
import numpy as np
import pytest

from transom import SamplingParams
from transom.engine.forward.halts import Halts
from transom.engine.runner.packing.starts import StartRows
from transom.engine.sampling.bans import Bans
from transom.engine.scheduling.sequence import Sequence

SLOTS = 12


@pytest.mark.parametrize(("lookback", "expected_calls"), [(8, 1), (2**14, 3), (2**17, 7)])
def test_sequences_that_start_together_get_their_own_rows_and_disturb_no_others(lookback, expected_calls):
    rng = np.random.default_rng(0)
    bans = Bans(phrases=((1, 2, 3),))
    shapes = StartRows(bans.allocate(SLOTS), Halts.allocate(SLOTS), np.zeros((SLOTS, lookback), np.int32), None)
    shapes = shapes._replace(partitions=np.zeros(SLOTS, np.int32))
    expected = jax.tree.map(lambda x: rng.integers(1, 99, x.shape).astype(x.dtype), shapes)
    rows = jax.tree.map(jax.numpy.array, expected)

    sequences = []
    for slot in rng.permutation(SLOTS)[:7].tolist():
        tokens = rng.integers(99, size=rng.integers(2, 20)).tolist()
        request = {"params": SamplingParams(), "max_len": 30, "stop_ids": frozenset([slot]), "partition": slot + 100}
        sequences.append(Sequence(tokens=tokens, slot=slot, **request))
        expected.bans.prompt_lens[slot] = len(tokens)
        expected.bans.recent[slot] = tokens[-2:]
        expected.halts.stop_ids[slot] = -1
        expected.halts.stop_ids[slot, 0] = slot
        expected.halts.halted[slot] = False
        expected.recent[slot] = ([-1] * lookback + tokens)[-lookback:]
        expected.partitions[slot] = slot + 100

    calls = list(rows.calls(sequences, bans))
    for call in calls:
        rows = jax.jit(StartRows.with_rows)(rows, *call)
    jax.tree.map(np.testing.assert_array_equal, rows, expected)
    assert len(calls) == expected_calls
