"""Constrained sampling in a real engine, against transformers' logits under llguidance's own masks."""

import contextlib
import dataclasses
import json
import math
import pickle
import re
from unittest import mock

import jax
import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest
import torch

from tests.support.answer_formats import END, SCHEMAS, strict_object, tokenizer_files, tokenizer_of, tool
from tests.support.fake_device import assert_no_page_is_lost
from tests.support.probe import Probe, admitting_whatever_fits_now
from tests.support.shapes import few_shapes
from tests.support.tiny import GEMMA, Tiny
from transom import NGram, SamplingParams, StructuredOutputsParams
from transom.engine.api.config import StepKind
from transom.engine.cli import engine_options
from transom.engine.cli.main import main
from transom.engine.text.grammars import compiler

TOKENIZER = tokenizer_of("hermes")
VOCAB = TOKENIZER.vocab_size
EOS = TOKENIZER.added_ids[END]
THINK, END_THINK = (TOKENIZER.added_ids[text] for text in ("<think>", "</think>"))
ASKED = [{"role": "user", "content": "Hi"}]
# A random model would seldom end a string, and would spend its tokens on white space.
HURRY = dict.fromkeys(TOKENIZER.encode('"]},'), 9.0) | dict.fromkeys(TOKENIZER.encode(" \n\r\t"), -6.0) | {EOS: 6.0}
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 256, "decode_steps": 4}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("constrained")
    tiny = Tiny.write(folder, "gemma3_text", **GEMMA | {"vocab_size": VOCAB, "eos_token_id": EOS})
    for name, data in tokenizer_files("hermes").items():
        (folder / name).write_bytes(data)
    return tiny


@pytest.fixture(scope="module")
def llm(tiny):
    with few_shapes(tiny.llm(**SIZES)) as llm:
        yield llm


@pytest.fixture
def batches(llm):
    seen, runner = [], Probe(llm).runner
    Probe(llm).around_launch(lambda launch, batch: seen.append(batch) or launch(batch))
    yield seen
    del runner.launch


def asking(seed=0, **changes):
    if structured := {name: changes.pop(name) for name in ("json", "regex", "choice", "grammar") if name in changes}:
        changes["structured_outputs"] = StructuredOutputsParams(**structured)
    return SamplingParams(**{"seed": seed, "max_tokens": 200, "logit_bias": HURRY, "temperature": 3} | changes)


def answers(llm, params, prompt="Hi"):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def test_each_draw_is_from_the_models_distribution_under_llguidances_mask(tiny):
    vocabulary = llguidance.LLTokenizer(TOKENIZER.to_json(), eos_token=EOS)
    with few_shapes(tiny.llm(**SIZES, logprobs_mode="processed_logprobs")) as llm:
        masks = []
        redraw = Probe(llm).runner.redraw
        Probe(llm).runner.redraw = lambda launch, rows: masks.extend(rows.values()) or redraw(launch, rows)
        for schema in SCHEMAS[:4]:
            masks.clear()
            [out] = answers(llm, asking(json=schema, logprobs=20, temperature=0.8, frequency_penalty=0.3))
            options = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
            matcher = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_json_schema(schema, options))
            prompt = TOKENIZER.encode("Hi")
            logits = tiny.logits([prompt + out.token_ids[:-1]])[0, len(prompt) - 1 :].double()
            logits[:, list(HURRY)] += torch.tensor(list(HURRY.values()))
            for step, (token, top) in enumerate(zip(out.token_ids, out.top_logprobs, strict=True)):
                assert masks[step].tobytes() == matcher.compute_bitmask()
                banned = torch.tensor(list(matcher.compute_logit_bias()[:VOCAB])) == 0
                row = logits[step] - 0.3 * torch.tensor(np.bincount(out.token_ids[:step], minlength=VOCAB))
                expected = (row.masked_fill(banned, -math.inf) / 0.8).log_softmax(-1)
                np.testing.assert_allclose(list(top.values()), expected[list(top)], atol=2e-4)
                assert len(top) >= min(20, (~banned).sum())
                assert matcher.consume_token(token)
            assert out.finish_reason == "stop"
        with pytest.raises(ValueError, match="logprob_token_ids needs"):
            answers(llm, asking(logprob_token_ids=[1]))


def mixed_work():
    """Returns settings under which a chat may think and then follows a schema, between plain ones."""
    thinking = HURRY | {THINK: 10.0, END_THINK: 12.0}
    work = []
    for seed, schema in enumerate(SCHEMAS):
        work.append(asking(seed, json=schema, n=2, logit_bias=thinking, repetition_penalty=1.1))
        work.append(asking(seed, logit_bias=None, max_tokens=200, ignore_eos=True, top_k=2))
    return work


@pytest.fixture(scope="module")
def alone(llm):
    return [llm.submit(ASKED, params).result().outputs for params in mixed_work()]


def test_every_answer_is_valid(alone):
    outputs = [(out, schema) for outs, schema in zip(alone[::2], SCHEMAS, strict=True) for out in outs]
    for out, schema in outputs:
        assert out.finish_reason == "stop"
        jsonschema.validate(json.loads(out.content), schema, format_checker=jsonschema.FormatChecker())
    assert {bool(out.reasoning) for out, _ in outputs} == {True, False}


@pytest.mark.parametrize(
    "options",
    [{}, {"enable_prefix_caching": False, "speculative": NGram(2, back_off=False)}],
    ids=["plain", "drafts"],
)
@admitting_whatever_fits_now()
@pytest.mark.slow
def test_batching_preemption_and_drafts_change_no_answer(tiny, alone, options):
    with few_shapes(tiny.llm(**SIZES, **options, kv_cache_memory_bytes=124 * 2**10)) as llm:
        futures = [llm.submit(ASKED, params) for params in mixed_work()]
        for future, expected in zip(futures, alone, strict=True):
            for out, solo in zip(future.result().outputs, expected, strict=True):
                assert (out.token_ids, out.content, out.reasoning) == (solo.token_ids, solo.content, solo.reasoning)
                np.testing.assert_allclose(out.token_logprobs, solo.token_logprobs, atol=1e-4)
        stats = llm.stats()
        assert stats["preemptions"] > 0
        assert (stats["accepted_tokens"] > 0) == bool(options)
        Probe(llm).run_alone(lambda: assert_no_page_is_lost(Probe(llm).scheduler.kv_manager))
        assert llm.stats()["pages_in_use"] == 0


def test_reasoning_keeps_the_fast_path_and_a_mask_takes_it_only_while_it_is_needed(llm, batches):
    bias = {THINK: 100.0, END_THINK: 1.5, EOS: -100.0}
    llm.pause()
    plain = llm.submit("Hi", SamplingParams(max_tokens=200, ignore_eos=True))
    constrained = llm.submit(ASKED, asking(regex="ab", logit_bias=bias, frequency_penalty=100, seed=3))
    llm.resume()
    [out] = constrained.result().outputs
    plain.result()
    assert (out.content, out.finish_reason) == ("ab", "stop")
    assert out.token_ids.index(END_THINK) > 16
    single = [batch for batch in batches if batch.kind is StepKind.DECODE and batch.steps == 1]
    assert 3 <= sum(bool(batch.redrawn) for batch in batches) <= 9
    assert len(single) <= 10


def test_regexes_choices_and_grammars(llm):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)

    choices = ["", "yes", 'n"o\n', "é🌧"]
    assert {out.text for out in answers(llm, asking(choice=choices, n=24, logit_bias=None, temperature=9))} == {
        *choices
    }
    cases = [
        ({"regex": r"[0-9]{2}/(é|x)+\."}, r"[0-9]{2}/(é|x)+\."),
        ({"grammar": 'root ::= "(" [a-c] root? ")"'}, r"(\([a-c])+\)+"),
        ({"grammar": 'start: "SELECT " NAME ("," NAME)?\nNAME: /[xy]/'}, "SELECT [xy](,[xy])?"),
        ({"json": Pet}, r'(?s)\{\s*"legs"\s*:\s*[0-8]\s*[,}].*'),
    ]
    for structured, pattern in cases:
        for out in answers(llm, asking(**structured, n=3)):
            assert re.fullmatch(pattern, out.text)
    for out in answers(llm, asking(structured_outputs={"json_object": True}, n=3)):
        assert isinstance(json.loads(out.text), dict)
    streamed = "".join(delta.text for delta in llm.stream("Hi", asking(json=Pet)))
    assert streamed == answers(llm, asking(json=Pet))[0].text


def test_a_required_call_goes_back_into_the_conversation(llm):
    tools = [tool("f", strict_object(on={"type": "boolean"}))]
    [out] = llm.chat(ASKED, asking(), tools=tools, tool_choice="required", reasoning_effort="none")[0].outputs
    assert (out.content, out.reasoning, out.tool_calls[0]["function"]["name"]) == ("", None, "f")
    answer = {"role": "assistant", "content": out.content, "tool_calls": out.tool_calls[:1]}
    [result] = llm.chat([*ASKED, answer, {"role": "tool", "content": "ok"}], asking(max_tokens=1))
    assert json.dumps(out.tool_calls[0]["function"]) in result.prompt


def test_a_batch_job_and_the_command_line_keep_reasoning_and_calls_apart(llm, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(engine_options, "new_llm", lambda args: contextlib.nullcontext(llm))
    bias = dict.fromkeys(TOKENIZER.encode("x"), 120) | {THINK: 150, END_THINK: 90, EOS: 60}
    listed = ",".join(f"{token}={amount}" for token, amount in bias.items())
    flags = [f"--logit-bias={listed}", "--presence-penalty=100", "--temperature=0", "--chat"]
    assert main(["generate", "Hi", *flags]) == 0
    assert capsys.readouterr() == ("\n", "x\n\n")
    lines = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}},
        {"tools": [tool("f")], "tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"structured_outputs": {"regex": "("}},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"prompt": "Hi"} | line) + "\n" for line in lines))
    assert main(["generate", f"--input={source}", f"--output={output}", *flags]) == 1
    schema, call, bad = sorted(map(json.loads, output.read_text().splitlines()), key=lambda record: record["line"])
    assert (schema["outputs"][0]["reasoning"], schema["outputs"][0]["content"]) == ("x", "7")
    assert call["outputs"][0]["tool_calls"][0]["function"] == {"name": "f", "arguments": {}}
    assert "cannot be enforced" in bad["error"]


def test_a_chat_template_replaces_the_tokenizers(tiny, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}?", encoding="utf-8-sig")
    for given in (tmp_path / "own.jinja", "{{ messages[0].content }}?"):
        with tiny.llm(**SIZES, chat_template=given) as llm:
            assert llm.get_tokenizer().apply_chat_template(ASKED, tokenize=False) == "Hi?"
    with pytest.raises(FileNotFoundError, match="missing"):
        tiny.llm(chat_template="missing.jinja")


@pytest.mark.slow
def test_a_mesh_gives_the_same_constrained_answers(tiny, alone):
    with few_shapes(tiny.llm(**SIZES, mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",)))) as llm:
        results = llm.chat([ASKED] * 2, mixed_work()[:2], use_tqdm=False)
    assert [[out.text for out in each.outputs] for each in results] == [
        [out.text for out in each] for each in alone[:2]
    ]


def test_min_tokens_holds_until_the_grammar_is_complete(llm):
    eager = {EOS: 50.0}
    assert len(answers(llm, asking(regex="a+", logit_bias=eager, min_tokens=5))[0].text) == 5
    [out] = answers(llm, asking(regex="a{1,3}", logit_bias=eager, min_tokens=9))
    assert (out.text, out.finish_reason) == ("aaa", "stop")


def test_allowed_tokens_and_bad_words(llm, batches):
    allowed = TOKENIZER.encode("ab ")
    [out] = answers(llm, asking(allowed_token_ids=allowed, logit_bias=None, max_tokens=100))
    assert set(out.text) == set("ab ")
    assert "aa" in out.text
    assert not any(batch.redrawn for batch in batches)
    [out] = answers(llm, asking(allowed_token_ids=allowed, logit_bias=None, max_tokens=100, bad_words=["aa", "b a"]))
    assert not re.search("aa|b a", out.text)
    assert all(kept in out.text for kept in ("ab", "ba", "b ", " a"))


def test_chosen_tokens_are_reported_with_the_models_log_probabilities(llm, tiny):
    [result, other] = llm.generate(
        [{"prompt": "Hi"}, {"prompt_token_ids": [3, 4]}],
        [asking(logprob_token_ids=[7, 200, 7], max_tokens=6), asking(logprobs=2, max_tokens=6, prompt_logprobs=1)],
        use_tqdm=False,
    )
    [out] = result.outputs
    expected = tiny.logits([result.prompt_token_ids + out.token_ids[:-1]])[0, 1:].log_softmax(-1)
    for token, top, row in zip(out.token_ids, out.top_logprobs, expected, strict=True):
        assert top.keys() == {7, 200, token}
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)
    tiny.check([other])
    [out] = pickle.loads(pickle.dumps(other)).outputs
    assert out.cumulative_logprob == pytest.approx(sum(out.token_logprobs))
    for token, logprob, entries in zip(out.token_ids, out.token_logprobs, out.logprobs, strict=True):
        assert entries[token].logprob == logprob
        assert entries[token].decoded_token == TOKENIZER.decode([token])
        assert [each.rank for each in entries.values()] in ([1, 2], [1, 2, None])
    assert next(iter(other.prompt_logprobs[1].values())).rank == 1


def test_an_answer_that_cannot_go_on_ends_alone(llm):
    stuck = asking(regex="ab", allowed_token_ids=TOKENIZER.encode("a"))
    [failed], [fine] = (each.outputs for each in llm.generate(["Hi"] * 2, [stuck, asking(regex="ab")], use_tqdm=False))
    assert (failed.text, failed.finish_reason, fine.text) == ("a", "error", "ab")
    assert "every token that may come next is banned" in failed.stop_reason
    assert llm.engine.core.load().failure is None


def _chain(length):
    definitions = {f"d{i}": strict_object(a={"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "cannot be enforced: .*uniqueItems"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, "cannot be enforced: .*not"),
        ({"json": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json": {"$ref": "#"}}, "no text can match it"),
        ({"json": _chain(3000)}, "nested too deeply"),
        ({"json": {"enum": ["x" * 2**20]}}, "too large"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be an object"),
        ({"regex": "(?<=a)b"}, "cannot be enforced: .*regex"),
        ({"regex": "\ud800"}, "refused"),
        ({"grammar": ""}, "neither Lark nor valid GBNF"),
        ({"grammar": "start: missing"}, "cannot be enforced: .*missing"),
        ({"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(20000))}, "nested too deeply"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "yes"}, "one or more strings"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"structured_outputs": {"jsn": {}}}, "no field 'jsn'"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "beam_width": 2, "temperature": 0, "logit_bias": None}, "does not work with beam_width"),
        ({"allowed_token_ids": []}, "empty"),
        ({"allowed_token_ids": [VOCAB]}, "outside the vocabulary"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "banned by another setting"),
        ({"bad_words": "word"}, "list of strings"),
        ({"bad_words": ["a" * 33]}, "1 to 32 tokens"),
        ({"logprob_token_ids": [VOCAB]}, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_before_anything_runs(llm, batches, changes, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(["Hi"] * 2, [asking(), asking(**changes)], use_tqdm=False)
    assert not batches


def test_a_large_grammar_runs_unless_it_is_slow_to_compile(llm, monkeypatch):
    words = [f"word {number}" for number in range(2000)]
    assert answers(llm, asking(choice=words))[0].text in words
    numbers = {f"p{i}": {"type": "number", "multipleOf": 997 + i, "minimum": i, "maximum": 1e15} for i in range(3000)}
    monkeypatch.setattr(compiler, "MAX_COMPILE_SECONDS", 0.001)
    with pytest.raises(ValueError, match=r"more than 0\.001 s to compile"):
        answers(llm, asking(json=strict_object(**numbers)))


def test_settings_stay_hashable_and_apart_from_the_callers_schema():
    schema = {"type": "integer"}
    params = asking(json=schema)
    schema["type"] = "string"
    assert params == dataclasses.replace(asking(json='{"type": "integer"}'))
    assert hash(params) == hash(asking(json={"type": "integer"}))


def test_the_answers_under_one_grammar_are_spread_over_lexers_that_threads_can_use_at_once(monkeypatch):
    monkeypatch.setattr(compiler, "MASK_THREADS", 3)
    monkeypatch.setattr(compiler, "_QUICK_SECONDS", math.inf)
    monkeypatch.setattr(llguidance, "LLMatcher", compiled := mock.Mock(wraps=llguidance.LLMatcher))
    grammar = compiler.GrammarCompiler(TOKENIZER, VOCAB, [EOS]).compile("start: /[a-c]+/")
    counts = []
    for answers in (1, 1, 5):
        grammar.expect(answers)
        counts.append(compiled.call_count)
    assert counts == [1, 2, 3]
    first, *others = (grammar.new_matcher() for _ in range(5))
    start = first.compute_bitmask()
    assert first.consume_token(TOKENIZER.encode("a")[0])
    assert first.compute_bitmask() != start
    assert [each.compute_bitmask() for each in others] == [start] * 4
