"""How one request is sampled and when it stops."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

from transom.engine.checks import check_flag, check_float, check_int

MAX_LOGPROBS = 20
_INTS = {"n": (1, 2**14), "top_k": (-1, 2**31 - 1), "min_tokens": (0, 2**31 - 1)}
_OPTIONAL_INTS = {"max_tokens": (1,), "seed": (-(2**63), 2**63 - 1), "logprobs": (0, MAX_LOGPROBS)}
_FLOATS = {"temperature": (0, 1e30), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (1e-3, 1e3)}
_FLOATS |= {"presence_penalty": (-1e3, 1e3), "frequency_penalty": (-1e3, 1e3)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings for one prompt. The defaults sample from the model's own distribution.

    Logits pass through `logit_bias`, the penalties, `temperature`, `top_k`, `top_p` and `min_p`, in that order.

    Attributes:
        n: How many answers to draw.
        temperature: Divides the logits. 0 picks the likeliest token.
        top_k: Keep this many of the likeliest tokens. 0 or -1 keeps all.
        top_p: Keep the fewest of the likeliest tokens whose probabilities add up to this.
        min_p: Keep the tokens that are at least this fraction as likely as the likeliest.
        max_tokens: Most tokens to generate. None runs to `max_model_len`.
        min_tokens: Generate this many tokens before one may stop the answer.
        stop: A string, or several, that end generation.
        stop_token_ids: Tokens that end generation, besides the model's end-of-sequence tokens.
        ignore_eos: Carry on past the model's end-of-sequence tokens. Other stops still apply.
        include_stop_str_in_output: Keep the string or token that stopped the answer in its text.
        skip_special_tokens: Leave special tokens out of the text.
        seed: A signed 64-bit integer that makes this request's random draws repeatable.
        logprobs: Also report this many of the likeliest tokens at each step, up to 20.
        presence_penalty: Subtracted from the logit of each token that is in the answer so far.
        frequency_penalty: Subtracted once for every time that it is.
        repetition_penalty: For tokens in the prompt or the answer, divides a positive logit and multiplies a
            negative one.
        logit_bias: `{token id: amount}`, added to the logits. `-math.inf` bans a token.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    seed: int | None = None
    logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        given = vars(self)  # Written directly, since the class is frozen.
        given |= {name: check_int(name, given[name], *bounds) for name, bounds in _INTS.items()}
        given |= {name: check_float(name, given[name], *bounds) for name, bounds in _FLOATS.items()}
        for name, bounds in _OPTIONAL_INTS.items():
            given[name] = None if given[name] is None else check_int(name, given[name], *bounds)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            given[name] = check_flag(name, given[name])
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}")
        if self.stop is not None:
            is_list = isinstance(self.stop, Iterable) and not isinstance(self.stop, str)
            given["stop"] = stops = tuple(self.stop) if is_list else (self.stop,)
            if not all(isinstance(stop, str) and stop for stop in stops):
                raise ValueError(f"stop must be one or more strings that are not empty, got {list(stops)!r}")
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, Iterable):
                raise ValueError(f"stop_token_ids must be a list of token ids, got {self.stop_token_ids!r}")
            given["stop_token_ids"] = tuple(check_int("each of stop_token_ids", t, 0) for t in self.stop_token_ids)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise ValueError(f"logit_bias must map token ids to numbers, got {self.logit_bias!r}")
            given["logit_bias"] = {
                check_int("each key of logit_bias", token, 0): check_float("each logit_bias", bias, -math.inf, 1e30)
                for token, bias in self.logit_bias.items()
            }
