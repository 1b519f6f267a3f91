"""The small files that travel with a model's weights: its config, generation config and tokenizer."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
SIDE_FILES = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES)


def parse_json_object(data: bytes, name: object) -> dict[str, Any]:
    """Parses a JSON object from bytes, in any Unicode encoding and with or without a BOM."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object, not {type(value).__name__}")
    return value


@dataclasses.dataclass(frozen=True)
class SideFiles:
    """File contents by name. Held in memory, so a model can be saved after its source is gone."""

    contents: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def read(cls, folder: Path) -> "SideFiles":
        return cls().updated({name: (folder / name).read_bytes() for name in SIDE_FILES if (folder / name).is_file()})

    def write(self, folder: Path) -> None:
        for name, data in self.contents:
            (folder / name).write_bytes(data)

    def get(self, name: str) -> bytes | None:
        return dict(self.contents).get(name)

    def json(self, name: str) -> dict[str, Any]:
        """The named file, parsed. A missing one is empty."""
        data = self.get(name)
        return {} if data is None else parse_json_object(data, name)

    def updated(self, changes: Mapping[str, bytes | None]) -> "SideFiles":
        """A copy with files replaced, or removed where the change is None."""
        merged = {**dict(self.contents), **changes}
        return SideFiles(tuple(sorted((name, data) for name, data in merged.items() if data is not None)))

    def with_tokenizer_of(self, other: "SideFiles") -> "SideFiles":
        return self.updated({name: other.get(name) for name in TOKENIZER_FILES})
