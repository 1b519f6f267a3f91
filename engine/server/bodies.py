"""The JSON that clients send. A field is honoured or refused, and null means that it was left out.

Types are checked here. Ranges and token ids are left to `SamplingParams` and the intake, as for `LLM`.
"""

import abc
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import pydantic

from transom.engine.checks import check_int
from transom.engine.intake import Intake
from transom.engine.jobs import Prompt
from transom.engine.sampling_params import MAX_LOGPROBS, SamplingParams
from transom.engine.server.errors import ApiError

MAX_CHOICES = 128
# The engine's thread searches for every stop string after every token.
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
_COMPLETION_TOKENS = 16  # OpenAI's default.
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}

# OpenAI's fields that Transom does not implement, each with the values that ask for nothing.
_Idle = dict[str, tuple[Any, ...]]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")
    unsupported: ClassVar[_Idle] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        for name, idle in cls.unsupported.items():
            if given.get(name) not in (None, *idle):
                other = f", other than as {' or '.join(map(json.dumps, idle))}" if idle else ""
                raise ApiError(400, f"{name} is not supported{other}", param=name, code="unsupported_parameter")
        return {name: value for name, value in given.items() if value is not None and name not in cls.unsupported}


class StreamOptions(_Object):
    unsupported: ClassVar[_Idle] = {"include_obfuscation": (False,)}
    include_usage: bool = False


class Body(_Object):
    """What the two routes have in common. Sampling fields that are None keep the default of `SamplingParams`."""

    noun: ClassVar[str]  # The field that holds the prompts.

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # A label, which asks for nothing.
    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Any = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    # Not OpenAI's.
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    stop_token_ids: list[int] | None = pydantic.Field(None, fail_fast=True)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        try:
            return cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not a known field", param=param, code="unknown_parameter")
        raise ApiError(400, f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param=param)

    @property
    def echoes(self) -> bool:
        return False

    @property
    def generates(self) -> bool:
        return not (self.echoes and self.max_tokens == 0)

    @abc.abstractmethod
    def prompts(self) -> Sequence[Any]: ...

    @abc.abstractmethod
    def read(self, intake: Intake, prompt: Any) -> Prompt:
        """One of `prompts`."""

    @abc.abstractmethod
    def _own_settings(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that each route spells in its own way."""

    def count_choices(self) -> int:
        prompts = len(self.prompts())
        if not prompts:
            raise ApiError(400, f"{self.noun} is empty", param=self.noun)
        if not 1 <= self.n <= MAX_CHOICES:
            raise ApiError(400, f"n must be from 1 to {MAX_CHOICES}, got {self.n}", param="n")
        if prompts * self.n > MAX_CHOICES:
            message = f"{prompts} prompts with n={self.n} are more than {MAX_CHOICES} choices"
            raise ApiError(400, message, param=self.noun)
        return prompts * self.n

    def sampling_params(self) -> SamplingParams:
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ApiError(400, "stream_options needs stream=true", param="stream_options")
        stops = self.stop if isinstance(self.stop, list) else [] if self.stop is None else [self.stop]
        if len(stops) > MAX_STOPS or any(isinstance(stop, str) and len(stop) > MAX_STOP_LENGTH for stop in stops):
            message = f"stop may have up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters"
            raise ApiError(400, message, param="stop")
        for key in self.logit_bias:
            if not re.fullmatch("-?[0-9]{1,20}", key):
                raise ApiError(400, f"each key of logit_bias must be a token id, got {key!r}", param="logit_bias")
        bias = {int(key): amount for key, amount in self.logit_bias.items()}
        settings = {name: getattr(self, name) for name in _SAMPLING_FIELDS & self.model_fields_set}
        settings |= {"stop": stops, "logit_bias": bias}
        try:
            return SamplingParams(**settings | self._own_settings())
        except ValueError as error:
            named = (word for word in re.findall(r"\w+", str(error)) if word in self.model_fields_set)
            raise ApiError(400, str(error), param=next(named, None)) from None


class CompletionBody(Body):
    noun: ClassVar = "prompt"
    unsupported: ClassVar[_Idle] = {"best_of": (1,), "suffix": ("",)}

    prompt: Any
    echo: bool = False
    logprobs: int | None = None

    @property
    def echoes(self) -> bool:
        return self.echo

    def prompts(self) -> Sequence[Any]:
        """Only the first item is looked at, since this runs in the event loop and there may be millions."""
        several = isinstance(self.prompt, list) and all(isinstance(item, str | list) for item in self.prompt[:1])
        return self.prompt if several else [self.prompt]

    def read(self, intake: Intake, prompt: Any) -> Prompt:
        return intake.read_prompt(prompt)

    def _own_settings(self) -> dict[str, Any]:
        given = _COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens
        return {"max_tokens": given if self.generates else None}


class _TextPart(_Object):
    unsupported: ClassVar[_Idle] = dict.fromkeys(["image_url", "input_audio", "file", "prompt_cache_breakpoint"], ())
    type: Literal["text"]
    text: str


class _Message(_Object):
    # A client may send back the message that it got, with these fields empty.
    unsupported: ClassVar[_Idle] = {
        **dict.fromkeys(["tool_calls", "annotations"], ([],)),
        **dict.fromkeys(["tool_call_id", "function_call", "audio", "refusal"], ()),
    }
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_TextPart] = pydantic.Field(fail_fast=True)
    name: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("expected text or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, Any]:
        """Few templates know `developer`, OpenAI's newer name for `system`."""
        return self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})


class ChatBody(Body):
    noun: ClassVar = "messages"
    unsupported: ClassVar[_Idle] = {
        **dict.fromkeys(["tools", "functions"], ([],)),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        "parallel_tool_calls": (False, True),  # Without tools, neither asks for anything.
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "prompt_cache_retention": ("in_memory",),
        **dict.fromkeys(["audio", "moderation", "prediction", "prompt_cache_options"], ()),
        **dict.fromkeys(["reasoning_effort", "verbosity", "web_search_options"], ()),
    }

    messages: list[_Message] = pydantic.Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    # Labels, like `user`.
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def prompts(self) -> Sequence[Any]:
        return [self.messages]

    def read(self, intake: Intake, prompt: Any) -> Prompt:
        return intake.read_conversation([message.for_template() for message in prompt])

    def _own_settings(self) -> dict[str, Any]:
        if check_int("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS) and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        settings: dict[str, Any] = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ValueError("max_completion_tokens and max_tokens differ: give one of them")
            settings["max_tokens"] = check_int("max_completion_tokens", self.max_completion_tokens, 1)
        return settings
