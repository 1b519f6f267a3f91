"""A trained checkpoint, from the hub, against transformers."""

import pytest
import torch
import transformers

from tests.tiny import SMOL, Tiny
from transom import LLM, SamplingParams
from transom.engine.cli import main

pytestmark = pytest.mark.hub

PROMPTS = [
    "Once upon a time",
    "def fibonacci(n):\n    '''Return the n-th Fibonacci number.'''\n",
    "The lighthouse keeper climbed the stairs each evening, wound the clockwork and trimmed the wick. " * 4
    + "One night in 1899, a ship from 上海",
]
GREEDY = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True, logprobs=5)


@pytest.fixture(scope="module")
def theirs():
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, **options)
    model.generation_config.eos_token_id = None
    return model, transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def expected_ids(theirs):
    model, tokenizer = theirs
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    return [model.generate(**each, max_new_tokens=64, do_sample=False)[0].tolist() for each in inputs]


@pytest.mark.parametrize("converted", [False, True])
def test_64_greedy_tokens_equal_those_of_transformers(theirs, expected_ids, converted, tmp_path):
    model, tokenizer = theirs
    if converted:
        assert main(["convert", SMOL, str(tmp_path / "orbax")]) == 0
    results = LLM(tmp_path / "orbax" if converted else SMOL, dtype="float32").generate(PROMPTS, GREEDY)
    assert [result.prompt_token_ids + result.outputs[0].token_ids for result in results] == expected_ids
    Tiny(None, model).check(results, atol=1e-3)
    for result in results:
        assert result.outputs[0].text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)


def test_chat_answers_and_ends_its_turn(theirs):
    questions = ["What is the capital of France?", "Say hello."]
    conversations = [[{"role": "user", "content": question}] for question in questions * 2]
    results = LLM(SMOL, dtype="float32").chat(conversations, SamplingParams(temperature=0, max_tokens=64))
    for result, messages in zip(results, conversations, strict=True):
        assert (
            result.prompt_token_ids == theirs[1].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    out = results[0].outputs[0]
    assert (out.text, out.finish_reason, out.token_ids[-1]) == ("The capital of France is Paris.", "stop", 2)
