"""How a family's published tensors differ from Hugging Face's Llama."""

import dataclasses
import re
from collections.abc import Container


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorNames:
    renames: tuple[tuple[str, str], ...] = ()  # A pattern in a leaf's path, and what the checkpoint has there.
    misspelt: tuple[tuple[str, str], ...] = ()  # Parts of stored names, and what some writers have there instead.
    unused: tuple[str, ...] = ()  # Patterns in the names of tensors that generation does not need.
    interleaved_experts: bool = False  # Experts are `[expert, in, out]`, with gates in the even outputs.

    def stored(self, leaf: str) -> str:
        for pattern, replacement in self.renames:
            leaf = re.sub(pattern, replacement, leaf)
        return leaf

    def spelling(self, name: str, tensors: Container[str]) -> str:
        return next(
            (each for each in (name, *(name.replace(*pair) for pair in self.misspelt)) if each in tensors), name
        )

    def ignores(self, tensor: str) -> bool:
        return any(re.search(pattern, tensor) for pattern in self.unused)
