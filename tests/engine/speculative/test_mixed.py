"""Drafting in steps that also prefill."""

import jax
import pytest

import transom
from tests.engine.speculative.scripted import Scripted, assert_same_answers
from tests.engine.speculative.test_mtp import drafts_of, headed
from tests.engine.speculative.test_verifier import plainly
from tests.support.fake_device import FakeEngine, assert_no_page_is_lost
from tests.support.probe import Probe, mixed_steps
from tests.support.shapes import few_shapes
from tests.support.tiny import params, random_prompts
from transom.engine.api.config import StepKind

SEEN = []


def mixing(tiny, proposer, **options):
    """Returns an engine that has mixed steps, and the list of those that it has run."""
    with mixed_steps():
        llm = few_shapes(tiny.llm(speculative=proposer, **options))
    batches = []
    Probe(llm).around_launch(lambda launch, batch: batches.append(batch) or launch(batch))
    return llm, lambda: [batch for batch in batches if batch.kind is StepKind.MIXED]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [None, 2])
def test_answers_gain_their_drafts_while_prompts_are_prefilled(gemma, devices):
    prompts = random_prompts(3, 5, 130, 61)
    settings = [params(40, repetition_penalty=1.5), params(30, top_k=7), params(9, presence_penalty=1.0), params(9)]
    expected = plainly(gemma, prompts, settings)
    mesh = devices and jax.sharding.Mesh(jax.devices("cpu")[:devices], ("model",))
    llm, mixed = mixing(gemma, Scripted(expected, (4, 0, 1, 3, 2)), max_num_batched_tokens=32, mesh=mesh)
    assert_same_answers(llm.generate(prompts, settings), expected)
    first = [chunk for batch in mixed() for chunk in batch.chunks[:1]]
    assert len(first) >= 4
    assert first[-1].start - first[0].start > 2 * len(first)
    assert llm.stats()["pages_in_use"] == 0
    assert_no_page_is_lost(Probe(llm).scheduler.kv_manager)


class Recording(transom.MTP):
    """Notes every sequence's length, last token and drafts in `SEEN`. Its `scripted` proposer's drafts are verified."""

    def propose(self, context):
        def note(*columns):
            SEEN.extend(zip(*(each.tolist() for each in columns), strict=True))

        jax.debug.callback(note, context.lengths, context.tokens[:, -1], super().propose(context))
        return self.scripted.propose(context)


@pytest.mark.slow
def test_recurrent_states_and_the_head_take_only_the_accepted_drafts(tmp_path):
    tiny, head = headed(tmp_path)
    prompts, greedy = random_prompts(4, 75), params(24, temperature=0)
    expected = plainly(tiny, prompts, greedy)
    proposer = Recording(back_off=False)
    proposer.scripted, proposer.lookback = Scripted(expected, (1, 0, 3, 2), proposer.parents), 3
    llm, mixed = mixing(tiny, proposer, max_num_batched_tokens=16)
    assert_same_answers(llm.generate(prompts, greedy), expected)
    assert len(mixed()) >= 4
    jax.effects_barrier()
    for result in expected:
        text = result.prompt_token_ids + result.outputs[0].token_ids
        rounds = [(length, drafts) for length, last, drafts in SEEN if text[length - 1 : length] == [last]]
        assert len(rounds) > 4
        for length, drafts in rounds:
            assert drafts == drafts_of(tiny, head, text[:length], 3)


@pytest.mark.parametrize(("prompt", "sizes"), [(20, [3, 20]), (30, [1, 30]), (40, [3, 29])])
def test_drafts_take_the_place_of_padding_or_of_a_prompt_that_goes_on(prompt, sizes):
    engine = FakeEngine(chunk=32, max_len=64, pages=64, rounds=(1, 3, 0, 4))
    settings = transom.SamplingParams(max_tokens=20, ignore_eos=True)
    engine.submit([1, 2], settings)
    engine.turn()
    engine.submit([3] * prompt, settings)
    engine.turn()
    assert [chunk.size for chunk in engine.runner.batches[-1].chunks] == sizes
