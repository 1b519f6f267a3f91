"""The scheduler with a stand-in for the device, which stores token ids where keys would go."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transom import SamplingParams
from transom.engine.limits import Limits
from transom.engine.loop import run_to_completion
from transom.engine.request import Request, Sample
from transom.engine.scheduler import Scheduler
from transom.engine.step_input import FROM_STATE, Bucket
from transom.kvcache.layout import KVLayout

MAX_LEN, PAGE_SIZE, STOP = 48, 4, 0


def next_token(tokens, windows):
    return hash(tuple(tuple(tokens[-window:] if window else tokens) for window in windows)) % 29


class FakeRunner:
    def __init__(self, layout, limits):
        self.layout, self.limits = layout, limits
        self.pool = np.full((limits.num_pages, PAGE_SIZE), -1)
        self.last_tokens = np.full(limits.max_num_seqs, -1)

    def launch(self, batch):
        bucket = Bucket.holding(batch, self.limits)
        step = bucket.unpack(bucket.pack(batch, num_slots=self.limits.max_num_seqs))
        assert bucket.tokens <= self.limits.max_num_batched_tokens
        samples = []
        for row, slot in enumerate(step.slots[: len(batch.chunks)]):
            new = step.tokens[step.cu_q_lens[row] : step.cu_q_lens[row + 1]]
            seen = []
            for group, window in enumerate(self.layout.windows):
                positions = np.arange(step.kv_lens[group, row])
                places = step.page_tables[group][row, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
                self.pool.flat[places[-len(new) :]] = np.where(new == FROM_STATE, self.last_tokens[slot], new)
                seen.append(tuple(self.pool.flat[places[-(window or MAX_LEN) :]].tolist()))
            self.last_tokens[slot] = token = hash(tuple(seen)) % 29
            samples.append(Sample(token, 0.0))
        return type("Launch", (), {"batch": batch, "read": lambda self: samples})()

    def reset(self):
        pass


@pytest.mark.parametrize(("windows", "chunk"), [((None,), 5), ((3, 9, None), 2), ((8,), 16), ((6, None), 64)])
@settings(max_examples=25)
@given(sizes=st.lists(st.tuples(st.integers(1, MAX_LEN - 1), st.integers(1, MAX_LEN)), min_size=1, max_size=9))
def test_every_request_ends_right_in_the_smallest_pool_that_start_up_accepts(windows, chunk, sizes):
    layout = KVLayout.plan(windows, page_size=PAGE_SIZE, kv_heads=1, head_dim=1, dtype=np.float32)
    num_pages = layout.sequence_pages(MAX_LEN, 2 * chunk)
    limits = Limits(max_model_len=MAX_LEN, max_num_seqs=4, max_num_batched_tokens=chunk, num_pages=num_pages)
    rng = np.random.default_rng(0)
    requests = [
        Request(
            tokens=rng.integers(1, 29, length).tolist(),
            params=SamplingParams(),
            max_len=min(MAX_LEN, length + new),
            stop_ids=frozenset([STOP]),
            key=np.zeros(2, np.uint32),
        )
        for length, new in sizes
    ]
    scheduler, finished, turns = Scheduler(layout, limits), [], iter(range(5000))
    schedule = scheduler.schedule
    scheduler.schedule = lambda: (next(turns), schedule())[1]  # A livelock fails rather than hangs.
    run_to_completion(scheduler, FakeRunner(layout, limits), requests, finished.extend)

    assert sorted(map(id, finished)) == sorted(map(id, requests))
    assert scheduler.pages_in_use == 0
    for request in requests:
        expected = request.prompt_ids
        while len(expected) < request.max_len and expected[-1] != STOP:
            expected.append(next_token(expected, windows))
        assert request.tokens == expected
