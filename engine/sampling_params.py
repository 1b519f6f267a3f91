"""How one request is sampled and when it stops."""

import dataclasses
from collections.abc import Iterable, Sequence

from transom.engine.checks import check_float, check_int

MAX_LOGPROBS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings for one prompt. The defaults sample from the model's own distribution.

    Attributes:
        temperature: Divides the logits. 0 picks the likeliest token.
        max_tokens: Most tokens to generate. None runs to `max_model_len`.
        stop_token_ids: Tokens that end generation, besides the model's end-of-sequence tokens.
        ignore_eos: Carry on past the model's end-of-sequence tokens. `stop_token_ids` still apply.
        skip_special_tokens: Leave special tokens out of the text.
        seed: A signed 64-bit integer that makes this request's random draws repeatable.
        logprobs: Also report this many of the likeliest tokens at each step, up to 20.
    """

    temperature: float = 1.0
    max_tokens: int | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    seed: int | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "temperature", check_float("temperature", self.temperature, 0, 1e30))
        limits = {"max_tokens": (1,), "seed": (-(2**63), 2**63 - 1), "logprobs": (0, MAX_LOGPROBS)}
        for name, bounds in limits.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), *bounds))
        for name in ("ignore_eos", "skip_special_tokens"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, Iterable):
                raise ValueError(f"stop_token_ids must be a list of token ids, got {self.stop_token_ids!r}")
            ids = tuple(check_int("each of stop_token_ids", token, 0) for token in self.stop_token_ids)
            object.__setattr__(self, "stop_token_ids", ids)
