"""Speculation gives the answers of plain decoding, whatever is drafted."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transom
from tests.engine.scheduling.test_paging import fill_free_pages, pool
from tests.engine.speculative.scripted import CHAIN, TREE, Scripted, assert_same_answers, recording
from tests.support.fake_device import assert_no_page_is_lost
from tests.support.probe import Probe, admitting_whatever_fits_now, steps_per_call
from tests.support.shapes import few_shapes
from tests.support.tiny import SMALL, VOCAB, params, random_prompts
from transom.engine.api.config import StepKind
from transom.engine.speculative.tree import Tree

SHAPES = pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
MIXED = (4, 0, 1, 3, 2, 4, 0)


def speculating(tiny, proposer, rounds=1, **options):
    """Returns an engine with a proposer, which runs this many rounds in a call."""
    with steps_per_call(rounds=rounds):
        return few_shapes(tiny.llm(speculative=proposer, **options))


def plainly(tiny, prompts, settings, **options):
    """Returns the results of plain decoding."""
    return few_shapes(tiny.llm(**options)).generate(prompts, settings)


@SHAPES
@pytest.mark.parametrize("right", [0, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 4)), 3])
def test_scripted_drafts_change_nothing_and_leave_the_window_its_few_pages(gemma, parents, right):
    prompts, greedy = random_prompts(5), params(201, temperature=0)
    expected = plainly(gemma, prompts, greedy)
    llm = speculating(gemma, Scripted(expected, [right], parents))

    def check_and_poison(launch, batch):
        for (window, _), table in zip(Probe(llm).layout.groups, batch.page_tables, strict=True):
            assert not window or (table >= 0).sum() <= (5 if parents == CHAIN else 7)
        fill_free_pages(llm, np.nan)
        return launch(batch)

    Probe(llm).around_launch(check_and_poison)
    results = llm.generate(prompts, greedy)
    assert_same_answers(results, expected)
    gemma.check(results)
    stats = llm.stats()
    assert stats["draft_rounds"] == 200 // (right + 1)
    assert stats["drafted_tokens"] == len(parents) * stats["draft_rounds"]
    assert 0 <= right * stats["draft_rounds"] - stats["accepted_tokens"] <= 1  # The last may be past the script.
    assert stats["pages_in_use"] == stats["preemptions"] == 0


@pytest.mark.slow
def test_a_padded_token_axis_changes_nothing(gemma, monkeypatch):
    """Only a GPU pads it."""
    prompts, settings = random_prompts(5, 17, 9), params(30)
    expected = plainly(gemma, prompts, settings)

    class Padded(transom.DraftModel):  # No other test's programs have this class, and so none is loaded for it.
        pass

    monkeypatch.setattr("transom.engine.speculative.state.padded_tokens", lambda tokens, target: tokens + 7)
    llm = speculating(gemma, Padded(gemma.folder, back_off=False))
    assert_same_answers(llm.generate(prompts, settings), expected)
    assert llm.stats()["accepted_tokens"] == llm.stats()["drafted_tokens"] > 0


@pytest.mark.parametrize(("parents", "rounds"), [(CHAIN, 1), (TREE, 2)], ids=["chain", "tree"])
@pytest.mark.slow
@admitting_whatever_fits_now()
def test_preemption_chunking_reuse_and_every_setting_at_once(gemma, parents, rounds):
    shared = random_prompts(22)[0]
    prompts = [shared + tail for tail in random_prompts(1, 9, 30, 2, 17, 5, seed=1)]
    settings = [
        params(60, temperature=0, repetition_penalty=1.5),
        params(45, n=2, top_k=7, top_p=0.9),
        params(70, temperature=0.3, presence_penalty=1.0, frequency_penalty=0.7),
        params(50, stop_token_ids=range(60), min_tokens=23, logit_bias={7: 2.0}),
        params(64, min_p=0.1, logprobs=None),
        params(300),  # To max_model_len, which leaves no room for the last drafts.
    ]
    options = {"max_model_len": 128, "logprobs_mode": "processed_logprobs"}
    expected = plainly(gemma, prompts, settings, **options)
    small = {"kv_cache_memory_bytes": 72 * 1024, "max_num_batched_tokens": 20}
    llm = speculating(gemma, Scripted(expected, MIXED, parents), rounds, **options, **small)
    results = llm.generate(prompts, settings)
    assert_same_answers(results, expected)
    stats = llm.stats()
    assert min(stats["preemptions"], max(result.num_cached_tokens for result in results)) > 0
    assert stats["accepted_tokens"] > 100
    assert stats["pages_in_use"] == 0
    assert_no_page_is_lost(Probe(llm).scheduler.kv_manager)


@SHAPES
def test_pages_that_rounds_filled_are_reused(gemma, parents):
    [first] = expected = plainly(gemma, random_prompts(6), params(40))
    llm = speculating(gemma, Scripted(expected, MIXED, parents))
    llm.generate(random_prompts(6), params(40))
    [turn] = llm.generate(first.prompt_token_ids + first.outputs[0].token_ids + [1], params(9))
    assert turn.num_cached_tokens == 44
    gemma.check([turn])


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8", "attention_window": 3, "sink_tokens": 5}]
)
@pytest.mark.slow
def test_a_tree_over_8_bit_pages_and_sink_tokens(gemma, options):
    prompts = random_prompts(1, 19)
    expected = plainly(gemma, prompts, params(30), **options)
    llm = speculating(gemma, Scripted(expected, MIXED, TREE), **options)
    assert_same_answers(llm.generate(prompts, params(30)), expected, atol=0.05)  # A rounding may fall the other way.
    assert llm.stats()["accepted_tokens"] > 20


@pytest.mark.parametrize(("max_tokens", "count", "reason"), [(9, 3, "stop"), (3, 3, "stop"), (2, 2, "length")])
def test_nothing_after_a_stop_token_gets_through(gemma, max_tokens, count, reason):
    prompts = random_prompts(5)
    [whole] = plainly(gemma, prompts, params(12, temperature=9))
    stopping = params(max_tokens, temperature=9, stop_token_ids=[whole.outputs[0].token_ids[2]])
    llm = speculating(gemma, Scripted([whole], [4]))
    [result] = llm.generate(prompts, stopping)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (count, reason)
    assert llm.stats()["accepted_tokens"] == 4
    assert_same_answers([result], plainly(gemma, prompts, stopping))
    streamed = [token for delta in llm.stream(prompts[0], stopping) for token in delta.token_ids]
    assert streamed == result.outputs[0].token_ids


@pytest.mark.slow
def test_a_round_updates_the_kv_cache_in_place(gemma):
    budget = 2**25 if jax.default_backend() == "cpu" else 2**29
    expected = plainly(gemma, random_prompts(9), params(9))
    llm = speculating(gemma, Scripted(expected, [4], TREE), 2, kv_cache_memory_bytes=budget)
    probe, bucket = Probe(llm), Probe(llm).buckets[-1]
    assert bucket.kind is StepKind.VERIFY
    assert probe.compiler.get(bucket).memory_analysis().temp_size_in_bytes < pool(llm)[0].nbytes / 2


@pytest.mark.parametrize("kind", ["ngram", "draft", "tree"])
@pytest.mark.slow
def test_generate_under_jit_is_unchanged(gemma, llama, kind):
    model, draft = transom.load(gemma.folder, dtype="float32"), transom.load(llama.folder, dtype="float32")
    tokens, lengths = np.array(random_prompts(*[21] * 4)), np.array([21, 0, 3, 12])
    options = {"max_new_tokens": 30, "temperature": jnp.array([0, 1, 1, 0.2]), "top_k": 9, "page_size": 4}
    run = functools.partial(transom.generate, tokens=tokens, lengths=lengths, key=jax.random.key(1), **options)
    whole = run(model)
    stop = [int(whole.tokens[2, 11])]
    texts = [
        mock.Mock(prompt_token_ids=row[:length].tolist(), outputs=[mock.Mock(token_ids=answer.tolist())])
        for row, length, answer in zip(tokens, lengths, whole.tokens, strict=True)
    ]
    ngram, seen = recording(transom.NGram(3))
    proposer = {"ngram": ngram, "draft": transom.DraftModel(draft, 2), "tree": Scripted(texts, MIXED, TREE)}
    out = jax.jit(lambda model, each: run(model, speculative=each, stop_token_ids=stop))(model, proposer[kind])
    ended = np.cumsum(np.pad(np.isin(whole.tokens, stop), ((0, 0), (1, 0))), axis=1)[:, :-1] > 0
    np.testing.assert_array_equal(out.lengths, np.minimum(whole.lengths, (~ended).sum(axis=1)))
    np.testing.assert_array_equal(out.tokens, np.where(ended, 0, whole.tokens))
    np.testing.assert_allclose(out.logprobs, np.where(ended, 0, whole.logprobs), rtol=0, atol=1e-4)
    wholes = [each.prompt_token_ids + each.outputs[0].token_ids for each in texts]
    for text, _ in seen() if kind == "ngram" else ():
        assert text in [each[: len(text)] for each in wholes]


def test_accept_finds_the_longest_path_in_any_tree():
    rng = np.random.default_rng(0)
    for size in (1, 6, 40):
        parents = tuple(int(rng.integers(-1, n)) for n in range(size))
        tokens, drawn = rng.integers(2, size=(2, 50, size + 1))
        paths, counts = map(np.asarray, Tree(parents).accept(jnp.array(tokens), jnp.array(drawn)))
        for row in range(50):
            reached = {0: [0]}
            for node, parent in enumerate(parents, 1):
                if parent + 1 in reached and tokens[row, node] == drawn[row, parent + 1]:
                    reached[node] = [*reached[parent + 1], node]
            assert paths[row, : counts[row]].tolist() in reached.values()
            assert counts[row] == max(map(len, reached.values()))


class Wild(transom.Proposer):
    back_off = False

    def __init__(self, drafts, parents=(-1, -1, 0, 1)):
        self.drafts, self.parents = jnp.array(drafts), parents

    def propose(self, context):
        return jnp.tile(self.drafts, (len(context.lengths), 1))


@pytest.mark.slow
def test_drafts_outside_the_vocabulary_are_no_guesses(gemma):
    llm = speculating(gemma, Wild([VOCAB, -7, 3, 2**31 - 1]))
    gemma.check(llm.generate(random_prompts(5, 9), params(12)))
    assert llm.stats()["drafted_tokens"] == llm.stats()["draft_rounds"] > 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "ngram", "speculative must be a proposer"),
        (lambda: transom.NGram(0), "num_tokens must be an integer from 1 to 127"),
        (lambda: transom.NGram(16), "16 drafts need max_num_batched_tokens of at least 17"),
        (lambda: Wild([], 3), "Wild.parents must be a sequence of ints, got 3"),
        (lambda: Wild([], ()), "the number of Wild's parents"),
        (lambda: Wild([1, 2], (-1, 1)), r"Wild.parents\[1\] must be an integer from -1 to 0"),
        (lambda: Wild([1, 2]), r"Wild.propose must return integers of shape \[1, 4\], got int32\[1, 2\]"),
    ],
)
def test_a_bad_proposer_is_named(llama, make, message):
    with pytest.raises(ValueError, match=message):
        llama.llm(speculative=make(), max_num_batched_tokens=16).generate([1], params(3))


@pytest.mark.slow
def test_no_guess_feeds_no_token_that_plain_decoding_avoids(llama):
    model = transom.load(llama.folder, dtype="float32")
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[0].set(np.inf)
    llm = transom.LLM(model, speculative=Wild([-1] * 4), **SMALL)
    assert llm.generate([1, 2], params(8, logit_bias={0: -np.inf}))[0].outputs[0].finish_reason == "length"


def test_beam_search_is_refused(llama):
    with pytest.raises(ValueError, match="beam search does not work with speculation"):
        llama.llm(speculative=transom.NGram()).beam_search([1, 2], 2, 3)
