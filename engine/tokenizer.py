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
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and numbers the others from U+0100.
_INVISIBLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_SPELLED_BYTES = {0x100 + place: byte for place, byte in enumerate(_INVISIBLE)}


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
        self._token_bytes: dict[tuple[int, bool], bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Special tokens spelled out in `text` count as such. Text that starts with BOS gets no second one."""
        if not isinstance(text, str):
            raise ValueError(f"expected text, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
        # As a batch, since before tokenizers 1.0 only that lets other threads, such as the engine's, run meanwhile.
        ids = list(self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)
        if add_special_tokens and ids[:2] == [self._bos_token_id] * 2:
            return ids[len(ids) > len(self.encode(text, add_special_tokens=False)) :]
        return ids

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self._backend.decode([int(token) for token in token_ids], skip_special_tokens=skip_special_tokens)

    def decode_continuation(self, prompt_ids: Sequence[int], new_ids: Sequence[int], skip_special_tokens: bool) -> str:
        """The text that `new_ids` add. Decoded alone, they would lose a leading space in SentencePiece models."""
        decode = functools.partial(self.decode, skip_special_tokens=skip_special_tokens)
        context = list(prompt_ids[-CONTEXT_TOKENS:])
        while (before := decode(context)).startswith(INCOMPLETE):
            del context[0]
        whole = decode([*context, *new_ids])
        # The new bytes may complete the prompt's last character, or be invalid and spoil it.
        for prefix in (before, before.rstrip(INCOMPLETE)):
            if whole.startswith(prefix):
                return whole.removeprefix(prefix)
        return decode(new_ids)

    def token_bytes(self, token: int, *, skip_special_tokens: bool = False) -> bytes:
        """What `token` adds in the middle of a text, as UTF-8. It may be part of a character."""
        key = token, skip_special_tokens
        if key not in self._token_bytes:
            self._token_bytes[key] = self._find_bytes(*key)
        return self._token_bytes[key]

    def _find_bytes(self, token: int, skip_special_tokens: bool) -> bytes:
        text = self.decode([token], skip_special_tokens=skip_special_tokens)
        if INCOMPLETE not in text:
            return self.decode_continuation([token], [token], skip_special_tokens).encode()
        piece = self._backend.id_to_token(token)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        try:
            return piece.translate(_SPELLED_BYTES).encode("latin-1")
        except UnicodeEncodeError:  # The token holds U+FFFD itself.
            return text.encode()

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
