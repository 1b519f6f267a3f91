"""Tokenises prompts and conversations, and checks that they fit the model."""

import functools
from collections import abc
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from transom.engine.api.checks import check_token_ids
from transom.engine.api.messages import Prompt
from transom.engine.frontend.chat import ChatOptions, ChatPlanner, after_prompt
from transom.engine.text.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 256  # Of a prompt, for each token of max_model_len.
_USUAL_CHARACTERS_PER_TOKEN = 8  # About twice what ordinary text has.
_MAX_PIECE = 2**16  # Characters that are tokenised at a time to measure a long text.
_TOKENS_PER_CUT = 64  # What cutting a text can add to its count, as when the cut falls inside a special token.


class TooLongError(ValueError):
    """A prompt does not fit in `max_model_len`."""


class Encoding(NamedTuple):
    """How a prompt becomes tokens, where a request to the server says so."""

    add_special_tokens: bool | None = None  # By default a text gets them, and a conversation has its template's.
    truncate_to: int | None = None  # It keeps this many tokens, among them those that the tokenizer adds.
    truncation_side: Literal["left", "right"] = "left"
    must_fit: bool = True  # Without this, it may be empty or longer than `max_model_len`.


_PLAIN = Encoding()
_NO_OPTIONS = ChatOptions()


class PromptReader:
    """Turns what callers pass as a prompt into checked token ids."""

    def __init__(self, tokenizer: Tokenizer | None, *, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            message = "the checkpoint has no tokenizer.json or other vocabulary: pass token ids, or name a tokenizer"
            raise ValueError(message)
        return self._tokenizer

    @functools.cached_property
    def _planner(self) -> ChatPlanner:
        return ChatPlanner(self.tokenizer)

    def read_prompt(self, prompt: Any, encoding: Encoding = _PLAIN) -> Prompt:
        """Returns the checked token ids of a text, of a list of ids, or of vLLM's dict that holds either."""
        prompt = _unwrapped(prompt) if isinstance(prompt, Mapping) else prompt
        if isinstance(prompt, str):
            self._check_size(prompt, encoding)
            adds = encoding.add_special_tokens is not False
            ids = self.tokenizer.encode(prompt, add_special_tokens=adds) if prompt or not encoding.must_fit else []
            return self._checked(prompt, ids, encoding, has_added=adds)
        if not _is_list(prompt):
            raise ValueError(f"expected text or a list of token ids, got {type(prompt).__name__}")
        return self._checked(None, prompt, encoding, has_added=False)

    def read_conversation(
        self, messages: Any, options: ChatOptions = _NO_OPTIONS, encoding: Encoding = _PLAIN
    ) -> Prompt:
        """Returns a conversation's prompt, as the chat template renders it, with the plan for its answers."""
        conversation, plan = self._planner.prepare(messages, options)
        text, ids = self.tokenizer.encode_chat(*conversation, functools.partial(self._check_size, encoding=encoding))
        if encoding.add_special_tokens:
            before, after = self.tokenizer.added_around
            ids = [*before, *ids, *after]
        prompt = self._checked(text, ids, encoding, has_added=bool(encoding.add_special_tokens))
        return Prompt(prompt.text, prompt.ids, after_prompt(plan, conversation, text))

    def read_either(self, given: Any, options: ChatOptions = _NO_OPTIONS) -> Prompt:
        """Reads a prompt or a conversation. Only a conversation may have options."""
        if isinstance(given, list | tuple) and given and _is_message(given[0]):
            return self.read_conversation(given, options)
        if named := [name for name, value in vars(options).items() if value not in (getattr(_NO_OPTIONS, name), {})]:
            raise ValueError(f"{' and '.join(named)} need a conversation, not a prompt")
        return self.read_prompt(given)

    def _check_size(self, text: str, encoding: Encoding) -> None:
        """Refuses a text that is far too long, after tokenising no more of it than it takes to know that."""
        if encoding.truncate_to is not None or not encoding.must_fit:
            return
        limit = self._max_model_len
        if len(text) > MAX_CHARACTERS_PER_TOKEN * limit:
            raise TooLongError(
                f"it is too long: {len(text)} characters are more than {MAX_CHARACTERS_PER_TOKEN} "
                f"for each token of max_model_len={limit}"
            )
        size = min(_USUAL_CHARACTERS_PER_TOKEN * (limit + _TOKENS_PER_CUT), _MAX_PIECE)
        if len(text) <= size:
            return
        count = 0
        for start in range(0, len(text), size):
            count += len(self.tokenizer.encode(text[start : start + size], add_special_tokens=False)) - _TOKENS_PER_CUT
            if count > limit:
                message = f"it is too long: {len(text)} characters make more tokens than max_model_len={limit}"
                raise TooLongError(message)

    def _checked(self, text: str | None, ids: Any, encoding: Encoding, *, has_added: bool) -> Prompt:
        if not encoding.must_fit:
            return Prompt(text, ids)
        if encoding.truncate_to is not None and len(ids) > encoding.truncate_to:
            before, after = self.tokenizer.added_around if has_added else ([], [])
            if len(before) + len(after) > encoding.truncate_to:
                before, after = [], []
            own = ids[len(before) : len(ids) - len(after)]
            count = encoding.truncate_to - len(before) - len(after)
            kept = own[len(own) - count :] if encoding.truncation_side == "left" else own[:count]
            text = text and self.tokenizer.decode(kept)
            ids = [*before, *kept, *after]
        if len(ids) == 0:
            raise ValueError("it is empty")
        if len(ids) > self._max_model_len:
            raise TooLongError(f"it is too long: {len(ids)} tokens are more than max_model_len={self._max_model_len}")
        return Prompt(text, check_token_ids(ids, self._vocab_size))


def as_prompt_list(prompts: Any) -> abc.Sequence[Any]:
    """Returns `prompts` as a list of prompts. A string, a dict or a flat list of ids is one prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if not _is_list(prompts):
        return [prompts]
    others = (item for item in prompts if type(item) is not int)  # The checks below cost 1 ms for 1,000 ids.
    holds_prompts = not prompts or any(isinstance(item, str | Mapping) or _is_list(item) for item in others)
    return prompts if holds_prompts else [prompts]


def _unwrapped(prompt: Mapping[Any, Any]) -> Any:
    """Returns what vLLM's `TextPrompt` or `TokensPrompt` holds. Text beside ids is only their label."""
    given = {key: value for key, value in prompt.items() if value is not None}
    if unknown := given.keys() - {"prompt", "prompt_token_ids"}:
        advice = "pass a conversation to chat" if "role" in unknown else f"{min(map(str, unknown))!r} is not supported"
        raise ValueError(f'a dict must hold "prompt" or "prompt_token_ids": {advice}')
    if "prompt_token_ids" in given and _is_list(given["prompt_token_ids"]):
        return given["prompt_token_ids"]
    if given.keys() == {"prompt"} and isinstance(given["prompt"], str):
        return given["prompt"]
    raise ValueError('a dict must hold text as "prompt", or a list as "prompt_token_ids"')


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "role")


def _is_list(value: object) -> bool:
    return (isinstance(value, abc.Sequence) and not isinstance(value, str | bytes)) or getattr(value, "ndim", 0) > 0
