"""Text to token ids and back, from a checkpoint's `tokenizer.json`."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from transom.engine import chat_template
from transom.engine.chat_template import Message
from transom.models.files import SideFiles

# Put inside a special token's spelling, this hides it from the tokenizer, whose normaliser then
# removes it. Unicode reserves these code points for such private use.
_VEIL = "\ufdd0\ufdef"
INCOMPLETE = "\ufffd"  # What part of a character decodes to.
CONTEXT_TOKENS = 8


class Tokenizer:
    """What `LLM.get_tokenizer` returns. Public are `encode`, `decode` and `apply_chat_template`."""

    def __init__(self, files: SideFiles) -> None:
        spec = files.json("tokenizer.json")
        unveil = {"type": "Replace", "pattern": {"String": _VEIL}, "content": ""}
        normalizers = [unveil, spec["normalizer"]] if spec.get("normalizer") else [unveil]
        # A saved truncation or padding setting would silently change prompts.
        spec |= {"truncation": None, "padding": None, "normalizer": {"type": "Sequence", "normalizers": normalizers}}
        try:
            backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._backend = backend.compile() if hasattr(backend, "compile") else backend  # Needed from 1.0 on.
        except Exception as error:  # tokenizers raises the base class.
            raise ValueError(f"tokenizer.json cannot be read: {error}") from None

        settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
        self._named_tokens = {key: text for key, text in named.items() if key.endswith("_token") and type(text) is str}
        self._bos_token_id, self.eos_token_id = (
            self._backend.token_to_id(self._named_tokens[key]) if key in self._named_tokens else None
            for key in ("bos_token", "eos_token")
        )
        special = [token["content"] for token in spec.get("added_tokens", []) if token.get("special")]
        self._special_pattern = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._templates = chat_template.find_templates(files)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Special tokens spelled out in `text` count as such. Text that starts with BOS gets no second one."""
        if not isinstance(text, str):
            raise ValueError(f"expected text, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
        ids = list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        if add_special_tokens and ids[:2] == [self._bos_token_id] * 2:
            return ids[len(ids) > len(self.encode(text, add_special_tokens=False)) :]
        return ids

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self._backend.decode([int(token) for token in token_ids], skip_special_tokens=skip_special_tokens)

    def decode_continuation(self, prompt_ids: Sequence[int], new_ids: Sequence[int], skip_special_tokens: bool) -> str:
        """The text that `new_ids` add. Decoded alone, they would lose a leading space in SentencePiece models."""
        decode = functools.partial(self.decode, skip_special_tokens=skip_special_tokens)
        context = list(prompt_ids[-CONTEXT_TOKENS:])
        while decode(context).startswith(INCOMPLETE):
            del context[0]
        before, whole = decode(context), decode([*context, *new_ids])
        # The new bytes may complete the prompt's last character, or be invalid and spoil it.
        for prefix in (before, before.rstrip(INCOMPLETE)):
            if whole.startswith(prefix):
                return whole.removeprefix(prefix)
        return decode(new_ids)

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        **template_variables: Any,
    ) -> Any:
        """The conversation as token ids, or as text if `tokenize` is false.

        In the ids, a special token that a message spells out is ordinary text, so a message cannot
        end its own turn or forge another.
        """
        variables = {"messages": chat_template.check_messages(messages), "tools": tools, "documents": None}
        if tokenize:
            variables = self._veiled(variables)
        variables |= {"add_generation_prompt": add_generation_prompt} | template_variables  # type: ignore[arg-type]
        text = chat_template.render(self._templates, self._named_tokens | variables)
        # The template writes BOS itself if the model wants one.
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def _veiled(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_pattern.sub(lambda match: match[0][0] + _VEIL + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self._veiled(key): self._veiled(item) for key, item in value.items()}
        return [self._veiled(item) for item in value] if isinstance(value, list | tuple) else value
