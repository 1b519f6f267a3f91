"""Drafts from earlier answers."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transom
from tests.engine.speculative.scripted import assert_same_answers
from tests.engine.speculative.test_verifier import plainly, speculating
from tests.support.probe import Probe
from tests.support.tiny import params, random_prompts
from transom.engine.frontend.client import FutureClient


@jax.jit
def _remembered(proposer, piece, count, partition):
    proposer.remember_answers(piece, count, partition)
    return proposer


@jax.jit
def _proposed(proposer, tokens, partitions):
    return proposer.propose(types.SimpleNamespace(tokens=tokens, partitions=partitions))


def remember(proposer, text, partition):
    return _remembered(proposer, np.resize([*text, -1], 4096).astype(np.int32), len(text) + 1, jnp.int32(partition))


def drafts(proposer, text, partition):
    return _proposed(proposer, np.array([([-1] * 40 + list(text))[-40:]]), np.array([partition]))[0].tolist()


def test_the_store_keeps_the_latest_answers_of_each_partition():
    rng = np.random.default_rng(0)
    answers = [(rng.integers(10**5, size=rng.integers(30, 1800)).tolist(), rng.integers(3)) for _ in range(30)]
    proposer = transom.Suffix(capacity=8192)
    for answer in answers:
        proposer = remember(proposer, *answer)
    age = 0  # The tokens from an answer's start to the newest.
    for text, partition in reversed(answers):
        age += len(text) + 1
        if age <= 8192:
            found = [drafts(proposer, text[:end], partition) == [*text, -1, -1][end : end + 4] for end in range(16, 28)]
            assert sum(found) >= 8  # Later n-grams may have taken a bucket in each table.
            assert drafts(proposer, text[:-2], partition) in ([*text[-2:], -1, -1], [-1] * 4)
        assert drafts(proposer, text[:20], partition + (age - len(text) <= 8192)) == [-1] * 4


def test_the_longest_match_wins_in_the_store_or_in_the_sequence():
    proposer = remember(remember(transom.Suffix(2, capacity=8192), [1, 2, 3, 4, 5, 6], 0), [9, 3, 4, 7, 8], 0)
    assert drafts(proposer, [1, 2, 3, 4], 0) == [5, 6]
    assert drafts(proposer, [8, 3, 4], 0) == [7, 8]
    assert drafts(proposer, [7, 6, 3, 4, 20, 21, 7, 6, 3, 4], 0) == [20, 21]
    assert drafts(proposer, [4], 0) == [-1, -1]


@pytest.mark.parametrize("caching", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_second_epoch_drafts_from_the_first_across_sleep_and_updates(llama, caching):
    prompts, settings = random_prompts(40, 5), params(61)
    expected = plainly(llama, prompts, settings)
    given = transom.Suffix(capacity=8192, back_off=False)
    llm = speculating(llama, given, enable_prefix_caching=caching)

    def accepted(run):
        before = llm.stats()["accepted_tokens"]
        assert_same_answers(run(), expected)
        return llm.stats()["accepted_tokens"] - before

    def as_another_tenant():
        inputs = Probe(llm).input_processor
        requests = [inputs.completion(inputs.prompts.read_prompt(each), settings, b"other") for each in prompts]
        return FutureClient(llm.engine.core).run(requests)

    first = accepted(lambda: llm.generate(prompts, settings))
    llm.sleep(drop_weights=True)
    llm.update_params(transom.load(llama.folder, dtype="float32"))
    assert first < 5 < 2 * 45 <= accepted(lambda: llm.generate(prompts, settings))
    assert accepted(as_another_tenant) == first
    assert (given.tokens == -1).all()


def test_answers_that_end_together_share_launches_but_not_partitions(llama):
    llm = speculating(llama, transom.Suffix(capacity=8192, back_off=False))
    probe, rng = Probe(llm), np.random.default_rng(0)
    texts = [rng.integers(10**5, size=size).tolist() for size in (3000, 50, 2000, 60)]
    ended = [types.SimpleNamespace(tokens=text, prompt_len=40, partition=n % 2) for n, text in enumerate(texts)]
    launched = []
    probe.around_programs(lambda name, program, *arguments: launched.append(name) or program(*arguments))
    probe.run_alone(lambda: probe.runner.remember(ended))
    assert len(launched) == 3  # The first partition's answers fill more than one piece.
    proposer = probe.runner.modules.proposer
    for n, text in enumerate(texts):
        assert drafts(proposer, text[:-7], n % 2) == text[-7:-3]
        assert drafts(proposer, text[:-2], n % 2) == [*text[-2:], -1, -1]
        assert drafts(proposer, text[:-7], 1 - n % 2) == [-1] * 4


@pytest.mark.slow
def test_a_users_proposer_keeps_state_in_its_own_arrays(llama):
    class Successors(transom.Proposer):
        parents, back_off = (-1,), False

        def __init__(self):
            self.table = jnp.full(257, -1)

        def remember_answers(self, tokens, count, partition):
            earlier = jnp.where(jnp.arange(1, len(tokens)) < count, tokens[:-1], 256)
            self.table = self.table.at[earlier].set(tokens[1:])

        def propose(self, context):
            return self.table[context.tokens[:, -1:]]

    given = Successors()
    llm = speculating(llama, given)
    counts = []
    for _ in range(2):
        llm.generate([1, 2], params(30))
        counts.append(llm.stats()["accepted_tokens"])
    assert counts[0] == 0 < 8 < counts[1]
    assert (given.table == -1).all()
