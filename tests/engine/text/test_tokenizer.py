"""Tokenizers, chat templates and end-of-sequence tokens, against transformers."""

import json

import pytest
import transformers

from tests.support.sentencepiece_like import tokenizer_json
from tests.support.tiny import Tiny, params
from transom.engine.text.tokenizer import Tokenizer
from transom.models.side_files import SideFiles

SPECIAL = ["<unk>", "<s>", "</s>", "<turn>"]
PIECES = [*SPECIAL, *'▁abcdefghijklmnopqrstuvwxyz<>/:{}"', *(f"<0x{byte:02X}>" for byte in range(256))]
TEMPLATE = """{{ bos_token }}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
    {% if message.role == 'bad' %}{{ raise_exception('no such role') }}{% endif %}
<turn>{{ message.role }}:{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{%- if add_generation_prompt %}<turn>{{ speaker | default('assistant') }}:{% endif %}"""
MESSAGES = [{"role": "skip", "content": "x"}, {"role": "user", "content": " say {{ 1 }} é "}]


@pytest.fixture(scope="module")
def roomy_llama(tmp_path_factory):
    return Tiny.write(tmp_path_factory.mktemp("roomy"), "llama", vocab_size=len(PIECES), num_hidden_layers=1)


@pytest.fixture
def chatty(roomy_llama, tmp_path):
    named = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    copy = roomy_llama.copy(tmp_path).edit("tokenizer.json", **tokenizer_json(PIECES, SPECIAL))
    return copy.edit(
        "tokenizer_config.json", **named, chat_template=TEMPLATE, tokenizer_class="PreTrainedTokenizerFast"
    )


def tokenizer_of(tiny):
    return Tokenizer(SideFiles.read(tiny.folder))


def test_chat_and_completion_each_have_exactly_one_bos(chatty):
    llm = chatty.llm()
    [chat] = llm.chat(MESSAGES, params(2))
    plain, rendered = llm.generate(["hello there", chat.prompt], params(2))
    for result in (chat, plain, rendered):
        assert (result.prompt_token_ids[0], result.prompt_token_ids.count(1)) == (1, 1)
    assert rendered.prompt_token_ids == chat.prompt_token_ids
    assert len(plain.prompt_token_ids) == 12  # Not cut by the truncation saved in tokenizer.json.


def test_chat_prompts_equal_those_of_transformers(chatty):
    theirs = transformers.AutoTokenizer.from_pretrained(chatty.folder)
    tools = [{"name": "<é>", "about": "b"}]
    conversations = [MESSAGES, [*MESSAGES, {"role": "assistant", "content": "no"}, *MESSAGES]]
    results = chatty.llm().chat(conversations, params(3), tools=tools, chat_template_kwargs={"speaker": "bot"})
    chatty.check(results)
    for result, messages in zip(results, conversations, strict=True):
        options = {"tools": tools, "add_generation_prompt": True, "speaker": "bot"}
        assert result.prompt == theirs.apply_chat_template(messages, tokenize=False, **options)
        assert result.prompt_token_ids == theirs.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("place", ["chat_template.jinja", "chat_template.json", "named list"])
def test_the_template_is_found_wherever_it_was_saved(chatty, place):
    expected = tokenizer_of(chatty).apply_chat_template(MESSAGES)
    chatty.edit("tokenizer_config.json", chat_template=None)
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer_of(chatty).apply_chat_template(MESSAGES)
    if place == "chat_template.jinja":
        (chatty.folder / place).write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    elif place == "chat_template.json":
        chatty.edit(place, chat_template=TEMPLATE)
    else:
        chatty.edit("tokenizer_config.json", chat_template=[{"name": "default", "template": TEMPLATE}])
    assert tokenizer_of(chatty).apply_chat_template(MESSAGES) == expected


def test_a_template_cannot_reach_python(chatty):
    chatty.edit("tokenizer_config.json", chat_template="{{ raise_exception.__globals__.keys() }}")
    with pytest.raises(ValueError, match="unsafe"):
        tokenizer_of(chatty).apply_chat_template(MESSAGES)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "conversation 0: a conversation must be"),
        ([MESSAGES, []], "conversation 1: a conversation must be"),
        ([{"content": "x"}], "message 0 must be a dict with a 'role'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "message 0 must be text"),
        ([{"role": "bad", "content": "x"}], "no such role"),
        ([{"role": "user", "content": "\ud800"}], "lone surrogate"),
    ],
)
def test_a_bad_conversation_is_named(chatty, messages, message):
    with pytest.raises(ValueError, match=message):
        chatty.llm().chat(messages, params(1))


@pytest.mark.parametrize("text", ["one two", "a é b", "é" * 9 + " x"])
def test_prompt_and_answer_join_up(chatty, text):
    tokenizer = tokenizer_of(chatty)
    ids = tokenizer.encode(text)
    for cut in range(1, len(text)):
        length = len(tokenizer.encode(text[:cut]))
        assert tokenizer.decode_continuation(ids[:length], ids[length:], True) == text[cut:]


def test_an_id_past_the_tokenizer_decodes_to_nothing(chatty):
    assert tokenizer_of(chatty).decode([5, 1000, 6]) == "ab"


@pytest.mark.parametrize(
    ("generation_config", "ends"),
    [({"eos_token_id": [2, 7]}, {2, 7}), ({"eos_token_id": 7}, {2, 7}), ({"eos_token_id": None}, {2}), (None, {2})],
)
def test_every_end_of_sequence_id_stops_unless_ignored(chatty, generation_config, ends):
    path = chatty.folder / "generation_config.json"
    path.write_text(json.dumps(generation_config)) if generation_config else path.unlink()
    llm = chatty.llm()
    # So hot that every token is as likely as any other, and some answers meet each id.
    ignoring, heeding = (
        llm.generate([[5]] * 12, [params(60, temperature=1e6, seed=seed, ignore_eos=ignore) for seed in range(12)])
        for ignore in (True, False)
    )
    met = set()
    for seed, (whole, result) in enumerate(zip(ignoring, heeding, strict=True)):
        ids, out = whole.outputs[0].token_ids, result.outputs[0]
        assert len(ids) == 60
        end = next((i for i, token in enumerate(ids) if token in ends), None)
        if end is None:
            assert (out.token_ids, out.finish_reason) == (ids, "length")
        else:
            assert (out.token_ids, out.finish_reason, out.stop_reason) == (ids[: end + 1], "stop", ids[end])
            shorter = params(end + 1, temperature=1e6, seed=seed, ignore_eos=False, include_stop_str_in_output=True)
            assert llm.generate([5], shorter)[0].outputs[0].text == out.text + {2: "", 7: "c"}[ids[end]]
            met.add(ids[end])
    assert met == ends


def test_threads_can_open_their_first_tokenizers_at_once(chatty, python):
    """Each of them imports transformers, which replaces its own module as it loads."""
    program = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transom.engine.text.tokenizer import Tokenizer
from transom.models.side_files import SideFiles

assert "transformers" not in sys.modules
with ThreadPoolExecutor(2) as threads:
    print(*threads.map(lambda files: Tokenizer(files).decode([5, 6]), [SideFiles.read(Path(sys.argv[1]))] * 2))
"""
    done = python("-c", program, chatty.folder)
    assert done.stdout == "ab ab\n", done.stderr
