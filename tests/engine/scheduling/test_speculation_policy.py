"""Adaptive speculation, against calls whose costs are made up."""

import statistics
import types

import pytest

from tests.support.fake_device import FakeEngine, expected_answer
from transom import SamplingParams
from transom.engine.api.config import SpeculationLimits, StepKind
from transom.engine.scheduling.speculation_policy import SpeculationPolicy


def speed(policy, *, seqs, round_cost, gain, tokens=2000):
    """Returns the speed relative to decoding without drafts, whose step takes 1."""
    made = seconds = 0
    while made < tokens:
        drafts = policy.wants_drafts(seqs, 8)
        new, cost = (2 * gain, 2 * round_cost) if drafts else (8, 8)
        policy.record_time(
            types.SimpleNamespace(
                chunks=[0] * seqs, steps=2 if drafts else 8, kind=StepKind.VERIFY if drafts else StepKind.DECODE
            ),
            cost,
        )
        if drafts:
            policy.record_rounds(seqs, 2, [new] * seqs, [8] * seqs)
        made, seconds = made + new, seconds + cost
    return made / seconds


@pytest.fixture
def policy():
    return SpeculationPolicy(SpeculationLimits(2, 10, 0, 256, back_off=True), [1, 64, 128, 256])


@pytest.mark.parametrize(("seqs", "round_cost", "gain"), [(1, 1.35, 1), (64, 2, 1), (64, 3, 2), (1, 4, 3)])
def test_drafts_that_lose_cost_little(policy, seqs, round_cost, gain):
    assert speed(policy, seqs=seqs, round_cost=round_cost, gain=gain) > 0.96


def test_drafts_that_win_keep_their_gain(policy):
    assert speed(policy, seqs=1, round_cost=1.25, gain=3, tokens=4000) > 0.98 * 3 / 1.25


def test_it_follows_acceptance_and_batch_size(policy):
    assert speed(policy, seqs=1, round_cost=1.2, gain=1) > 0.96
    assert speed(policy, seqs=1, round_cost=1.2, gain=3) > 2.3
    assert speed(policy, seqs=128, round_cost=4, gain=3) > 0.96
    assert speed(policy, seqs=1, round_cost=1.2, gain=3) > 2.3


def test_each_batch_size_has_a_gain_of_its_own(policy):
    """A batch whose drafts are rejected does not turn them off for the few sequences that remain of it."""
    speed(policy, seqs=1, round_cost=1.2, gain=3)
    speed(policy, seqs=64, round_cost=1.2, gain=1)
    assert speed(policy, seqs=1, round_cost=1.2, gain=3, tokens=60) > 1.8


SHRINKING = [2**power for power in range(7, -1, -1)]


@pytest.mark.parametrize("round_cost", [1.3, 2, 3])
def test_a_batch_that_shrinks_through_every_size_loses_little_in_its_first_epoch(round_cost):
    policy = SpeculationPolicy(SpeculationLimits(2, 10, 0, 256, back_off=True), sorted(SHRINKING))
    speeds = [speed(policy, seqs=seqs, round_cost=round_cost, gain=1, tokens=64) for seqs in SHRINKING]
    assert statistics.harmonic_mean(speeds) > 0.97


def test_the_long_tail_of_a_first_epoch_drafts_although_the_whole_batch_did_not():
    policy = SpeculationPolicy(SpeculationLimits(2, 10, 0, 256, back_off=True), sorted(SHRINKING))
    speeds = [speed(policy, seqs=seqs, round_cost=1 + seqs / 24, gain=2, tokens=128) for seqs in SHRINKING]
    assert all(each > 0.9 * 2 / (1 + seqs / 24) for seqs, each in zip(SHRINKING[-4:], speeds[-4:], strict=True))


@pytest.mark.parametrize(("gains", "pays"), [((2, 2, 2, 2), True), ((1, 1, 1, 5), False)])
def test_a_few_quick_sequences_do_not_justify_slowing_the_others(policy, gains, pays):
    speed(policy, seqs=4, round_cost=1.5, gain=2)
    for _ in range(10):
        policy.record_rounds(4, 2, [2 * gain for gain in gains], [8] * 4)
    policy.wants_drafts(4, 8)
    assert policy.drafts_pay(4) == pays


def test_steps_with_prompts_draft_only_where_rounds_have_paid(policy):
    assert not policy.drafts_pay(1)
    speed(policy, seqs=1, round_cost=1.2, gain=3)
    speed(policy, seqs=64, round_cost=1.2, gain=1)
    assert [policy.drafts_pay(seqs) for seqs in (1, 40, 200)] == [True, False, False]


@pytest.mark.parametrize(("round_cost", "low", "high"), [(1.1, 0.9, 1), (9, 0, 0.1)])
def test_the_loop_charges_each_call_its_own_time(round_cost, low, high):
    engine, clock = FakeEngine((5,), max_len=900, rounds=(1, 4, 0, 4)), [0]
    engine.scheduler.speculation = SpeculationPolicy(
        engine.limits.speculation._replace(back_off=True), engine.limits.batch_sizes, lambda: clock[0]
    )
    launch = engine.runner.launch

    def slow(batch):
        launched = launch(batch)
        read, launched.read = launched.read, lambda: clock.insert(0, clock[0] + cost) or read()
        cost = round_cost if batch.kind is StepKind.VERIFY else 1
        return launched

    engine.runner.launch = slow
    [out] = engine.run([1, 2], SamplingParams(max_tokens=800, ignore_eos=True)).outputs
    expected = expected_answer(0, [1, 2], 802, engine.layout.groups)
    assert out.token_ids[: len(expected)] == expected
    assert (
        low < sum(batch.kind is StepKind.VERIFY for batch in engine.runner.batches) / len(engine.runner.batches) < high
    )


@pytest.mark.parametrize(("max_tokens", "drafts"), [(4, False), (5, True)])
def test_an_answer_shorter_than_a_call_is_not_drafted(max_tokens, drafts):
    engine = FakeEngine((5,), max_len=900, rounds=(4, 16, 0, 4), back_off=True)
    engine.run([1, 2], SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    assert any(batch.kind is StepKind.VERIFY for batch in engine.runner.batches) == drafts
