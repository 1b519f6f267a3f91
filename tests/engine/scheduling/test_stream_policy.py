"""Streams that arrive at a busy engine shorten its calls, unless the host then falls behind the device."""

import itertools

from tests.support.fake_device import FakeEngine, assert_no_page_is_lost
from transom import SamplingParams

LENGTH = 1200


def new_engine():
    return FakeEngine(steps=8, max_len=2 * LENGTH, pages=2000, caching=False)


def stream(engine, length):
    """Starts a stream whose deltas nobody reads, and returns the future of its summary."""
    inputs = engine.input_processor
    params = SamplingParams(max_tokens=length, ignore_eos=True)
    return engine.client.submit(inputs.stream(inputs.prompts.read_prompt([1, 2]), params))


def runs_of_steps(engine):
    """Runs the engine dry, and returns how many calls in a row had each number of steps."""
    launched = len(engine.runner.batches)
    engine.drain()
    assert_no_page_is_lost(engine.scheduler.kv_manager)
    steps = (batch.steps for batch in engine.runner.batches[launched:])
    return [(count, len(list(calls))) for count, calls in itertools.groupby(steps)]


def test_a_lone_stream_keeps_long_calls():
    engine = new_engine()
    stream(engine, 81)
    assert runs_of_steps(engine) == [(1, 1), (8, 10)]


def test_a_request_that_joins_without_streaming_keeps_long_calls():
    engine = new_engine()
    stream(engine, 82)
    engine.turn()
    engine.submit([3, 4], SamplingParams(max_tokens=17, ignore_eos=True))
    assert runs_of_steps(engine) == [(1, 1), (8, 10)]


def test_calls_are_single_steps_while_a_stream_that_joined_runs():
    engine = new_engine()
    stream(engine, 101)
    engine.turn()
    stream(engine, 20)
    assert runs_of_steps(engine) == [(1, 20), (8, 10)]


def test_a_host_that_falls_behind_gets_long_calls_and_is_tried_again_later():
    engine = new_engine()
    engine.runner.outruns_host = True
    stream(engine, 4)
    engine.turn()
    stream(engine, LENGTH)
    first_trial, long_calls, second_trial, rest = runs_of_steps(engine)[:4]
    assert [long_calls, second_trial] == [(8, 128), (1, 6)]
    assert first_trial == (1, 7)  # With the prefill.
    assert rest[0] == 8
