"""The loop, the scheduler and the prefix cache, over a stand-in for the device."""

import contextlib
import dataclasses
import sys
import weakref
from concurrent.futures import Future
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.support.fake_device import FakeEngine, assert_no_page_is_lost, expected_answer
from tests.support.probe import Call, admitting_whatever_fits_now
from transom import SamplingParams
from transom.engine.api.messages import UpdateWeights
from transom.engine.runner.packing.buckets import Bucket

TEXTS = np.random.default_rng(0).integers(1, 29, (3, 47)).tolist()


def fixed(max_tokens, **changes):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **changes)


class Histories(RuleBasedStateMachine):
    def __init__(self, windows, options):
        super().__init__()
        self.engine = FakeEngine(windows, **options)
        self.weights, self.submitted, self.aborted = 0, [], set()
        self.said = []

    @rule(text=st.sampled_from(TEXTS), length=st.integers(1, 47), new=st.integers(1, 48), n=st.sampled_from([1, 2, 5]))
    def add(self, text, length, new, n):
        future = self.engine.submit(text[:length], SamplingParams(max_tokens=new, n=n))
        layout = self.engine.layout
        answer = expected_answer(self.weights, text[:length], min(length + new, 48), layout.groups, bool(layout.states))
        self.submitted.append((future, answer))
        self.said.append(text[:length] + answer)

    @precondition(lambda self: self.said)
    @rule(back=st.integers(1, 3), new=st.integers(1, 20))
    def continue_a_conversation(self, back, new):
        text = (self.said[-back:][0] + [1, 2])[:47]
        self.add(text, len(text), new, 1)

    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            self.engine.turn()

    @precondition(lambda self: self.submitted)
    @rule(back=st.integers(0, 3))
    def abort(self, back):
        future, _ = self.submitted[max(len(self.submitted) - 1 - back, 0)]
        self.engine.client.abort(future)
        self.aborted.add(future)

    @rule(seed=st.integers(0, 99))
    def evict(self, seed):
        prefixes = self.engine.scheduler.kv_manager.prefixes
        prefixes.evict(99, np.random.default_rng(seed).random(len(prefixes.cached)) < 0.3)

    @rule()
    def update_weights(self):
        self.weights += 1
        self.engine.control(UpdateWeights(arrays=[("all", self.weights)]))

    @invariant()
    def no_page_is_lost(self):
        assert_no_page_is_lost(self.engine.copy_of_pool())

    def teardown(self):
        self.engine.drain()
        assert self.engine.scheduler.kv_manager.pages_in_use == 0
        assert_no_page_is_lost(self.engine.scheduler.kv_manager)
        for future, answer in self.submitted:
            for out in future.result(0).outputs:
                cut = future in self.aborted and out.finish_reason == "abort"
                assert out.token_ids == (answer[: len(out.token_ids)] if cut else answer)


@pytest.mark.parametrize(
    ("windows", "options"),
    [
        ((None,), {"chunk": 5, "steps": 4}),
        ((3, 9, None), {"chunk": 2}),
        ((8,), {"chunk": 16, "steps": 8, "caching": False}),
        ((3, 7), {"chunk": 3, "steps": 2, "sink_tokens": 5}),
        ((6, None), {"chunk": 64, "steps": 3, "pages": 50}),
        # Rounds: how many a call, their gain, their scratch places, and the most sequences.
        ((3, 9, None), {"chunk": 6, "steps": 3, "rounds": (1, 3, 0, 2)}),
        ((5,), {"chunk": 16, "rounds": (2, 6, 5, 3), "sink_tokens": 2}),
        ((6, None), {"chunk": 64, "steps": 2, "pages": 60, "rounds": (2, 10, 3, 4)}),
        ((None,), {"chunk": 7, "steps": 4, "snapshots": 2}),
        ((None,), {"chunk": 64, "steps": 8, "pages": 60, "snapshots": 30}),
        ((6,), {"chunk": 16, "steps": 2, "pages": 40, "snapshots": 8, "rounds": (2, 6, 0, 4)}),
    ],
)
@pytest.mark.slow
def test_any_history_loses_no_page_and_ends_every_request_rightly(windows, options):
    for admission in (contextlib.nullcontext(), admitting_whatever_fits_now()):
        with admission:
            run_state_machine_as_test(
                lambda: Histories(windows, options), settings=settings(max_examples=20, stateful_step_count=25)
            )


def fed_tokens(engine):
    """Returns how many prompt tokens the calls have fed since it was last asked."""
    chunks = [chunk for batch in engine.runner.batches for chunk in batch.chunks]
    engine.runner.batches.clear()
    return sum(max(min(stop, sequence.prompt_len) - start, 0) for sequence, start, stop in chunks)


@pytest.mark.parametrize("options", [{}, {"rounds": (2, 6, 0, 4)}], ids=["plain", "drafts"])
def test_recurrent_states_are_saved_where_requests_branch_or_continue(options):
    engine = FakeEngine(chunk=64, steps=8, max_len=200, pages=400, snapshots=16, **options)
    engine.run(TEXTS[0], fixed(5, n=8))
    assert fed_tokens(engine) == 47 + 7

    first = engine.run(TEXTS[1], SamplingParams()).outputs[0]
    assert (first.finish_reason, fed_tokens(engine)) == ("stop", 47)
    next_turn = TEXTS[1] + first.token_ids + [1, 2, 3]
    [second] = engine.run(next_turn, SamplingParams(max_tokens=9)).outputs
    assert second.token_ids == expected_answer(0, next_turn, len(next_turn) + 9, engine.layout.groups, True)
    assert fed_tokens(engine) == 1 + 3
    engine.run(TEXTS[1][:-3] + [5] * 10, fixed(1))  # A template has dropped the end of the prompt, and the answer.
    assert fed_tokens(engine) == 54 - 36

    # The second question shows where the system prompt ends, and the others wait for that state.
    for question in range(6):
        engine.submit(TEXTS[2][:40] + [question] * 30, fixed(2))
    engine.drain()
    assert fed_tokens(engine) == 2 * 40 + 6 * 30


def test_a_windowed_model_does_not_stall_in_the_smallest_pool():
    engine = FakeEngine((8,), chunk=16, max_len=200)
    prompts = [(TEXTS[0] * 5)[:199]] * 2 + [[1, 2, 3]]
    futures = [engine.submit(prompt, fixed(1)) for prompt in prompts]
    idle = 0
    while not all(future.done() for future in futures):
        before = len(engine.runner.batches), engine.has_unread_step
        engine.turn()
        idle += before == (len(engine.runner.batches), False)
        assert idle <= engine.scheduler.preemptions < 5  # Every other turn launches a step or reads one.
    for future, prompt in zip(futures, prompts, strict=True):
        assert future.result().outputs[0].token_ids == expected_answer(0, prompt, len(prompt) + 1, engine.layout.groups)


def test_prompts_share_steps_with_decoding_under_the_budget():
    engine = FakeEngine(chunk=8, pages=99)
    engine.submit([1, 2], fixed(20))
    engine.turn()
    engine.submit(TEXTS[0][:20], fixed(2))
    engine.drain()
    sizes = [[chunk.size for chunk in batch.chunks] for batch in engine.runner.batches]
    assert sizes[:6] == [[2], [1, 7], [1, 7], [1, 6], [1, 1], [1]]


def test_a_small_batch_takes_several_steps_only_when_nothing_waits():
    engine = FakeEngine(steps=8, slots=1, pages=99)
    for prompt in ([1, 2], [3, 4]):
        engine.submit(prompt, fixed(19))
    engine.drain()
    assert [batch.steps for batch in engine.runner.batches] == [1] * 19 + [1, 8, 8, 1, 1]


def test_a_crowd_that_fills_every_slot_takes_several_steps_while_others_wait():
    engine = FakeEngine(steps=8, slots=256, chunk=512, pages=9999, caching=False)
    futures = [engine.submit(TEXTS[0][:2], fixed(18)) for _ in range(257)]
    engine.drain()
    assert [(batch.steps, len(batch.chunks)) for batch in engine.runner.batches[1:4]] == [(8, 256), (8, 256), (1, 256)]
    assert len({tuple(future.result(0).outputs[0].token_ids) for future in futures}) == 1


def test_the_largest_step_has_few_rows_where_those_suffice():
    engine = FakeEngine(slots=100, chunk=256, pages=9999, caching=False)
    for count in (64, 65):
        futures = [engine.submit(TEXTS[0][:3], fixed(1)) for _ in range(count)]
        engine.drain()
        assert len({tuple(future.result(0).outputs[0].token_ids) for future in futures}) == 1
    buckets = [Bucket.holding(batch, engine.runner.buckets) for batch in engine.runner.batches]
    assert [(bucket.tokens, bucket.seqs) for bucket in buckets] == [(256, 64), (256, 100)]


def test_a_step_is_launched_before_the_last_one_is_read():
    engine, events = FakeEngine(), []
    launch = engine.runner.launch

    def noting(batch):
        launched = launch(batch)
        read, launched.read = launched.read, lambda: events.append("read") or read()
        events.append("launch")
        return launched

    engine.runner.launch = noting
    engine.run([1, 2], fixed(3))
    assert events == ["launch", "launch", "read", "launch", "read", "read"]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine = FakeEngine(max_len=16, pages=7)
    first, second, third = (text[:13] for text in TEXTS)
    cached = [engine.run(prompt, fixed(1)).num_cached_tokens for prompt in (first, second, first, third[:9])]
    assert cached == [0, 0, 12, 0]
    assert [engine.run(prompt, fixed(1)).num_cached_tokens for prompt in (first, second)] == [12, 4]


@pytest.mark.parametrize("caching", [True, False])
def test_answers_to_one_prompt_compute_and_store_it_once(caching):
    engine = FakeEngine((8, None), pages=99, caching=caching)
    result = engine.run(TEXTS[0][:42], fixed(2, n=4))
    assert sum(chunk.size for batch in engine.runner.batches for chunk in batch.chunks) == 42 + 3 + 4
    assert engine.scheduler.peak_pages < 2 * 11
    assert [dataclasses.replace(out, index=0) for out in result.outputs] == result.outputs[:1] * 4
    assert engine.run(TEXTS[0][:42], fixed(2)).num_cached_tokens == 41 * caching


def test_a_system_prompt_is_computed_once_even_within_one_call():
    engine = FakeEngine((8, None), chunk=64, pages=99)
    futures = [engine.submit(TEXTS[0][:24] + [i] * 3, fixed(2)) for i in range(1, 7)]
    engine.drain()
    assert [future.result().num_cached_tokens for future in futures] == [0] + [24] * 5


def test_a_prefix_ages_as_a_whole_although_its_sliding_pages_left_early():
    engine = FakeEngine((8, None), chunk=4, pages=28)
    engine.run(TEXTS[0], fixed(1))
    engine.run(TEXTS[1][:24], fixed(1))
    assert engine.run(TEXTS[0][:9], fixed(1)).num_cached_tokens == 8


def test_a_beam_search_goes_on_before_new_ones_start():
    engine = FakeEngine(chunk=64, pages=40)
    feed = engine.runner.feed
    engine.runner.feed = lambda *args: (*feed(*args)[:2], {1: -1.0, 2: -2.5})
    prompts = np.random.default_rng(0).integers(29, size=(12, 40)).tolist()
    for prompt in prompts:
        engine.submit(prompt, fixed(6, temperature=0, beam_width=2))
    engine.drain()
    assert sum(chunk.size for batch in engine.runner.batches for chunk in batch.chunks) < 1.5 * 12 * (40 + 2 * 5)


@pytest.mark.parametrize("behind_an_update", [False, True])
def test_an_aborted_request_is_freed_wherever_it_waits(behind_an_update):
    engine = FakeEngine(slots=1, pages=99)
    running = engine.submit([1], fixed(30))
    engine.turn()
    if behind_an_update:
        engine.control()
    first, dropped, last = (engine.submit([token], fixed(2)) for token in (2, 3, 4))
    request = weakref.ref(engine.queued_sequences()[1])
    engine.turn()
    engine.client.abort(dropped)
    engine.turn()
    assert (request(), running.done(), dropped.result(0).outputs[0].finish_reason) == (None, False, "abort")
    engine.drain()
    assert [len(future.result(0).outputs[0].token_ids) for future in (running, first, last)] == [30, 2, 2]


def test_prefixes_are_shared_only_within_a_cache_salt():
    engine = FakeEngine(pages=99)
    prompt = TEXTS[0][:13]

    def cached(tokens, salt):
        future = engine.submit(tokens, fixed(1, n=2), cache_salt=salt)
        engine.drain()
        return future.result(0).num_cached_tokens

    assert [cached(prompt, salt) for salt in (b"", b"a", b"b") * 2] == [0, 0, 0, 12, 12, 12]
    # A salt that spells the first token must not make the rest of a page look like that page.
    assert cached(prompt[1:5], np.int32(prompt[0]).tobytes()) == 0


def test_a_callback_that_exits_disturbs_nobody():
    engine = FakeEngine()
    first, second = engine.submit([1], fixed(1)), engine.submit([2], fixed(9))
    first.add_done_callback(lambda _: sys.exit())
    engine.drain()
    assert [len(future.result(0).outputs[0].token_ids) for future in (first, second)] == [1, 9]


def test_an_interrupted_update_does_not_happen_later(monkeypatch):
    engine, done = FakeEngine(), []
    with monkeypatch.context() as patch:
        patch.setattr(Future, "result", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.client.call(Call(work=lambda: done.append(1)))
    engine.drain()
    assert done == []
