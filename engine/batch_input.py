"""A file of prompts: JSON Lines, or plain text with one prompt a line."""

import codecs
import dataclasses
import json
from pathlib import Path
from typing import Any

from transom.engine.sampling_params import SamplingParams


@dataclasses.dataclass(frozen=True)
class InputFile:
    lines: dict[int, bytes]  # By number from 1, without the blank ones.
    is_json: bool

    @classmethod
    def read(cls, path: Path) -> "InputFile":
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
        # Bytes are split only at CR and LF. Text would also be split at U+2028, which JSON strings may hold.
        numbered = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
        lines = {number: line for number, line in numbered if line.strip()}
        if not lines:
            raise ValueError(f"{path} holds no prompts")
        known = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}
        return cls(lines, known.get(path.suffix.lower(), next(iter(lines.values())).lstrip().startswith(b'{"')))

    def fields(self, number: int) -> dict[str, Any]:
        try:
            text = self.lines[number].decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8 (at byte {error.start})") from None
        try:
            value = json.loads(text) if self.is_json else text
            fields = value if isinstance(value, dict) else {"prompt": value}
            json.dumps(fields.get("id"), allow_nan=False)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON: {getattr(error, 'msg', error)}") from None
        return fields


def prompt_of(fields: dict[str, Any], *, chat: bool) -> Any:
    """What `LLM.submit` takes."""
    given = [name for name in ("prompt", "prompt_token_ids", "messages") if fields.get(name) is not None]
    if len(given) != 1:
        raise ValueError('it needs exactly one of "prompt", "prompt_token_ids" and "messages"')
    prompt = fields[given[0]]
    if given == ["messages"] and not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        raise ValueError('"messages" must be a list of objects with a role and content')
    return [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt


def params_of(fields: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    own = fields.get("sampling_params") or {}
    if not isinstance(own, dict):
        raise ValueError('"sampling_params" must be an object')
    if unknown := sorted(own.keys() - vars(defaults).keys()):
        raise ValueError(f'"sampling_params" has no field {unknown[0]!r}')
    own = {name: fields[name] for name in vars(defaults) if fields.get(name) is not None} | own
    if isinstance(bias := own.get("logit_bias"), dict):  # The keys of a JSON object are strings.
        own = own | {"logit_bias": {int(key) if key.isdecimal() else key: value for key, value in bias.items()}}
    return dataclasses.replace(defaults, **own)
