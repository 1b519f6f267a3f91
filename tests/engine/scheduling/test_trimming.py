"""A step that would be mostly padding leaves its last prompt tokens to the next."""

import numpy as np
import pytest

from tests.support.fake_device import FakeEngine, assert_no_page_is_lost, expected_answer
from transom import SamplingParams
from transom.engine.api.config import StepKind


def prefill_sizes(engine):
    batches = (batch for batch in engine.runner.batches if batch.kind is StepKind.PREFILL)
    return [sum(chunk.size for chunk in batch.chunks) for batch in batches]


@pytest.mark.parametrize(("length", "sizes"), [(140, [140]), (600, [512, 88]), (1100, [1024, 76]), (1900, [1900])])
def test_a_prompt_is_cut_only_where_two_steps_cost_less_than_one(length, sizes):
    engine = FakeEngine((3,), chunk=2048, max_len=2048)
    engine.run([1] * length, SamplingParams(max_tokens=1))
    assert prefill_sizes(engine) == sizes


@pytest.mark.parametrize("seed", range(3))
def test_cut_steps_change_no_answer_and_lose_no_page(seed):
    rng, engine = np.random.default_rng(seed), FakeEngine((3,), chunk=2048, max_len=700, slots=8, pages=2000)
    submitted = []
    for _ in range(4):
        for length in (510, *rng.integers(1, 30, 3)):
            prompt = rng.integers(1, 29, length).tolist()
            submitted.append((prompt, engine.submit(prompt, SamplingParams(max_tokens=3))))
        for _ in range(3):
            engine.turn()
    engine.drain()
    assert 512 in prefill_sizes(engine)
    for prompt, future in submitted:
        expected = expected_answer(0, prompt, len(prompt) + 3, engine.layout.groups)
        assert future.result(0).outputs[0].token_ids == expected
    assert_no_page_is_lost(engine.scheduler.kv_manager)
