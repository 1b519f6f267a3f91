"""The sampler against transformers' logits processors, and its settings through a whole engine."""

import functools
import math

import jax
import numpy as np
import pytest
import torch
import transformers

import transom
from tests.support.probe import Probe, steps_per_call, unrolling_searches
from tests.support.shapes import few_shapes
from tests.support.tiny import params, random_prompts
from transom.engine.api.sampling_settings import SamplingSettings
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.sampling.sampler import sample
from transom.pallas_kernels import topk
from transom.pallas_kernels.target import Target

FILTERS = [(1, 0, 1, 0), (0.7, 50, 0.9, 0), (1, 1, 1, 0), (2, 129, 1, 0), (1.3, 3000, 0.99, 0), (1.5, 0, 0.95, 0)]
FILTERS += [(0.5, 0, 0.5, 0), (1, 0, 1, 0.05), (3, 400, 0.8, 0.3), (1, 10**9, 1e-9, 0)]
TARGET = Target.of(jax.devices()[0])
jitted = jax.jit(functools.partial(sample, target=TARGET, processed=True))


@pytest.fixture(scope="module", autouse=True)
def _as_shipped():
    with unrolling_searches("gpu"):
        yield


def filtered(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """Returns the log-probabilities that transformers would sample from."""
    warpers = [transformers.TemperatureLogitsWarper(float(temperature)), transformers.TopKLogitsWarper(top_k or 10**9)]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits.double()[None])[0].log_softmax(-1).numpy()


def run(logits, rows, seed=0, draw=jitted):
    """Samples with a temperature, top-k, top-p and min-p for each row."""
    settings = SamplingSettings._make(np.array([SamplingSettings(*row, reports_top=1) for row in rows], np.float32).T)
    keys = np.random.default_rng(seed).integers(2**32, size=(len(rows), 2), dtype=np.uint32)
    return jax.device_get(draw(logits, settings, keys, np.arange(len(rows))))


@pytest.mark.parametrize("vocab", [100, 40_003])
@pytest.mark.parametrize(("spread", "offset"), [(0.3, 0), (3, -40), (8, 5)])
def test_filters_equal_those_of_transformers(vocab, spread, offset):
    logits = np.random.default_rng(0).normal(offset, spread, (len(FILTERS), vocab)).astype(np.float32)
    logits[:, 7] = -np.inf
    out = run(logits, FILTERS)
    for row, settings in enumerate(FILTERS):
        expected = filtered(torch.tensor(logits[row]), *settings)
        # One token more or less at the edge of a wide nucleus moves the sum this much.
        np.testing.assert_allclose(out.logprobs[row], expected[out.tokens[row]], atol=1e-4)
        np.testing.assert_allclose(out.top_logprobs[row], np.sort(expected)[::-1][:128], atol=1e-4)
        np.testing.assert_allclose(out.top_logprobs[row], expected[out.top_ids[row]], atol=1e-4)


rough = jax.jit(functools.partial(sample, target=TARGET, processed=True, rough=True))


def test_a_rough_draw_ignores_a_filter_that_keeps_many_tokens():
    logits = np.random.default_rng(0).normal(0, 1, (2, 3000)).astype(np.float32)
    out, expected = run(logits, [(1, 500, 1), (1, 0, 0.9)], draw=rough), run(logits, [(1, 0, 1)] * 2)
    assert out.tokens.tolist() == expected.tokens.tolist()
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-5)


@pytest.mark.parametrize("settings", [(1, 20, 0.95), (0.7, 20, 0.8), (0.5, 0, 0.8), (1.5, 50, 1)])
def test_a_rough_draw_is_nearly_always_the_exact_one(settings):
    logits = np.random.default_rng(0).normal(0, 2.5, (400, 8000)).astype(np.float32)
    exact, unfiltered = (run(logits, [row] * 400).tokens for row in (settings, settings[:1]))
    assert (run(logits, [settings] * 400, draw=rough).tokens == exact).mean() > 0.97
    assert (unfiltered == exact).mean() < 0.87


@pytest.mark.parametrize("rough", [False, True])
def test_the_branches_that_only_a_gpu_has_give_the_same_draws(rough):
    logits, bias = np.random.default_rng(0).normal(0, 2, (2, 3, 300)).astype(np.float32)

    @jax.jit
    def draw(settings):
        options = {"adjust": lambda x: x + bias * settings.adjusted[:, None], "processed": True, "rough": rough}
        gpu = Target(platform="gpu", device_kind="")
        return sample(logits, settings, np.ones((3, 2), np.uint32), np.arange(3), target=gpu, **options)

    for top_k, adjusted in [(0, 0), (0, 1), (20, 0), (20, 1)]:
        rows = [SamplingSettings(temperature, top_k, adjusted=adjusted) for temperature in (0, 0.8)]
        alone, mixed = (
            draw(SamplingSettings._make(np.array([*rows, last], np.float32).T))
            for last in (SamplingSettings(0), SamplingSettings(1, 5, adjusted=1))
        )
        x = torch.tensor(logits + bias * adjusted)
        assert alone.tokens[:2].tolist() == mixed.tokens[:2].tolist()
        assert alone.tokens[0] == int(x[0].argmax())
        np.testing.assert_allclose(alone.logprobs[1], filtered(x[1], 0.8, top_k)[alone.tokens[1]], atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_search_finds_the_exact_kth_value(platform):
    x = (np.random.default_rng(0).normal(size=(6, 300)) * np.array([[1], [1e-20], [1e30], [1], [1], [1]])).astype("f")
    x[3] = x[3].round()
    x[4, 100:] = -np.inf
    ranks = np.array([1, 150, 299, 140, 101, 300])
    target = Target(platform=platform, device_kind="")
    found = jax.jit(lambda x, k: topk.search_threshold(x, jax.numpy.ones_like, k, target))(x, ranks.astype("f"))
    np.testing.assert_allclose(found, np.sort(x)[range(6), -ranks], rtol=0, atol=2e-38)  # Subnormals may equal 0.


@pytest.mark.parametrize("settings", [(0.5, 0, 1, 0), (1, 200, 0.9, 0), (2, 0, 1, 0.3)])
def test_draws_follow_the_filtered_distribution(settings):
    draws, logits = 20_000, np.random.default_rng(0).normal(size=300).astype(np.float32)
    counts = np.bincount(run(np.tile(logits, (draws, 1)), [settings] * draws).tokens, minlength=300)
    expected = draws * np.exp(filtered(torch.tensor(logits), *settings))
    common = expected > 5
    assert not counts[expected == 0].any()
    assert np.mean((counts - expected)[common] ** 2 / expected[common]) < 1.4  # Chi-squared over its mean.


def test_no_whole_row_is_sorted():
    shapes = [jax.ShapeDtypeStruct((4, 128_256), "float32"), SamplingSettings._make(np.ones((10, 4), "f"))]
    text = jitted.lower(*shapes, np.zeros((4, 2), np.uint32), np.arange(4)).as_text()
    sorts = [line for line in text.splitlines() if "top_k(" in line or "stablehlo.sort" in line]
    assert sorts
    assert not any("128256" in line for line in sorts)


MIXED = [
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"repetition_penalty": 1.7, "min_p": 0.02},
    {"presence_penalty": -3, "frequency_penalty": 0.7, "logit_bias": {5: 4, 6: -math.inf}},
    {"min_tokens": 9, "stop_token_ids": [8], "logit_bias": {8: 30}},
    {},
    {"frequency_penalty": 2, "temperature": 0},
]


@pytest.mark.slow
def test_processed_logprobs_equal_those_recomputed_from_the_model(gemma):
    model = transom.load(gemma.folder, dtype="float32")
    llm = gemma.llm(logprobs_mode="processed_logprobs", chunk=8, decode_steps=4)
    each = [params(14, **changes) for changes in MIXED]
    results = llm.generate(random_prompts(*[11] * len(each)), each)
    rows = [np.resize(result.prompt_token_ids + result.outputs[0].token_ids, 25) for result in results]
    for result, p, logits in zip(
        results, each, np.array(jax.jit(lambda m, t: m(t))(model, np.array(rows))), strict=True
    ):
        prompt, [out] = result.prompt_token_ids, result.outputs
        for i, (token, top) in enumerate(zip(out.token_ids, out.top_logprobs, strict=True)):
            x = torch.tensor(logits[10 + i])
            for biased, bias in (p.logit_bias or {}).items():
                x[biased] += bias
            so_far = torch.tensor([prompt + out.token_ids[:i]])
            x = transformers.RepetitionPenaltyLogitsProcessor(p.repetition_penalty)(so_far, x[None])[0]
            counts = torch.bincount(so_far[0, 11:], minlength=256)
            x -= counts * p.frequency_penalty + (counts > 0) * p.presence_penalty
            x[list(p.stop_token_ids if i < p.min_tokens else [])] = -math.inf
            expected = filtered(x, p.temperature or 1e-9, p.top_k, p.top_p, p.min_p)
            np.testing.assert_allclose([out.token_logprobs[i], *top.values()], expected[[token, *top]], atol=1e-4)
    assert [len(result.outputs[0].token_ids) for result in results] == [14, 14, 14, 10, 14, 14]


@pytest.mark.parametrize("proposer", [None, pytest.param(transom.NGram(back_off=False), marks=pytest.mark.slow)])
def test_temperature_only_steps_draw_the_same_and_leave_penalties_alone(llama, proposer):
    with steps_per_call(rounds=2):
        llm = llama.llm(decode_steps=4, speculative=proposer, max_num_seqs=2)
    used = []

    def record_bucket(launch, batch):
        used.append(Bucket.holding(batch, Probe(llm).buckets))
        return launch(batch)

    Probe(llm).around_launch(record_bucket)
    Probe(llm).buckets = [bucket for bucket in Probe(llm).buckets if bucket.seqs == 2]

    def generate(*each):
        used.clear()
        results = llm.generate([[5, 6, 5, 6, 5]] * 2, [params(14, **{"logprobs": None} | changes) for changes in each])
        return results, {bucket.temperature_only for bucket in used if bucket.steps > 1}

    greedy, warm, penalised = {"temperature": 0, "top_k": 3}, {"temperature": 1.3}, {"frequency_penalty": 2}
    before, before_kinds = generate(penalised, warm)
    temperature_only, temperature_only_kinds = generate(greedy, warm)
    general, general_kinds = generate(greedy | {"logprobs": 1}, warm | {"logprobs": 1})
    assert (before_kinds, temperature_only_kinds, general_kinds) == ({False}, {True}, {False})
    llama.check(general)
    for ours, theirs in zip(temperature_only + generate(penalised, warm)[0], general + before, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        np.testing.assert_allclose(ours.outputs[0].token_logprobs, theirs.outputs[0].token_logprobs, atol=1e-5)


def test_the_tables_of_the_penalties_take_no_memory_until_the_whole_sampler_runs(llama):
    llm = few_shapes(llama.llm())
    llm.generate([5, 6], params(3, logprobs=None))
    assert Probe(llm).buffers[1].logits_state is None
    [result] = llm.generate([5, 6], params(3, logit_bias={7: 100}))
    assert result.outputs[0].token_ids == [7, 7, 7]
    assert Probe(llm).buffers[1].logits_state is not None


def test_raw_logprobs_ignore_every_setting(gemma):
    gemma.check(gemma.llm().generate(random_prompts(*[11] * len(MIXED)), [params(14, **each) for each in MIXED]))


def test_several_seeded_answers_differ_and_repeat(llama):
    llm = llama.llm()
    first, again = ([out.token_ids for out in llm.generate([3, 4], params(12, n=6))[0].outputs] for _ in range(2))
    assert first == again
    assert len(set(map(tuple, first))) == 6  # More than the engine has slots.
    assert llm.generate([3, 4], params(12))[0].outputs[0].token_ids == first[0]


def test_banning_every_token_is_refused(llama):
    llm, banned = llama.llm(), dict.fromkeys(range(1, 256), -math.inf)
    assert llm.generate([1], params(3, logit_bias=banned))[0].outputs[0].token_ids == [0, 0, 0]
    for changes in ({"logit_bias": banned | {0: -math.inf}}, {"min_tokens": 1, "stop_token_ids": [0]}):
        with pytest.raises(ValueError, match="prompt 0: every token is banned"):
            llm.generate([1], params(3, **{"logit_bias": banned} | changes))
