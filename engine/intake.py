"""Checks what callers pass, and turns it into jobs. Whatever gets through can run."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from transom.engine.beam_search import BeamSearch
from transom.engine.checks import check_float, check_int, check_token_ids
from transom.engine.jobs import Completion, Prompt, Scoring, Stream
from transom.engine.request import Request
from transom.engine.sampling import MAX_TOP
from transom.engine.sampling_params import SamplingParams
from transom.engine.text_stream import TextStream
from transom.engine.tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 8  # About twice what ordinary text has.


class TooLongError(ValueError):
    """A prompt does not fit in `max_model_len`."""


class Intake:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        *,
        vocab_size: int,
        max_model_len: int,
        eos_ids: frozenset[int],
        seed: int | None,
        prefix_caching: bool,
        recurrent: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._eos_ids = eos_ids
        self._rng = _generator(seed)
        self._prefix_caching = prefix_caching
        self._recurrent = recurrent

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("the checkpoint has no tokenizer.json: pass token ids, or name a tokenizer")
        return self._tokenizer

    def reseed(self, seed: int) -> None:
        self._rng = _generator(seed)

    def read_prompt(self, prompt: Any) -> Prompt:
        if isinstance(prompt, str):
            self._check_beginning(prompt)
            return self._checked(prompt, self.tokenizer.encode(prompt) if prompt else [])
        if not _is_list(prompt):
            raise ValueError(f"expected text or a list of token ids, got {type(prompt).__name__}")
        return self._checked(None, prompt)

    def read_conversation(self, messages: Any, **options: Any) -> Prompt:
        options = {"add_generation_prompt": True} | options
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        self._check_beginning(text)
        return self._checked(text, self.tokenizer.apply_chat_template(messages, **options))

    def read_either(self, given: Any) -> Prompt:
        is_chat = isinstance(given, list | tuple) and any(isinstance(item, Mapping) for item in given[:1])
        return self.read_conversation(given) if is_chat else self.read_prompt(given)

    def completion(self, prompt: Prompt, params: SamplingParams) -> Completion:
        return Completion(prompt, self._requests(prompt, params, streams=False), self._tokenizer)

    def stream(self, prompt: Prompt, params: SamplingParams) -> Stream:
        return Stream(self._requests(prompt, params, streams=self._tokenizer is not None), self._tokenizer)

    def scoring(self, prompt: Prompt, num_top: int | None = None) -> Scoring:
        ids, params, salt = prompt.ids, SamplingParams(temperature=0), self._salt(False)
        request = Request(tokens=ids[:-1], targets=ids[1:], params=params, max_len=len(ids), num_top=num_top, salt=salt)
        return Scoring(request if len(ids) > 1 else None)

    def beam_search(self, prompt: Prompt, params: SamplingParams, width: int, length_penalty: float) -> BeamSearch:
        max_len, stop_ids = self._max_len(prompt, params), self._stop_ids(params)
        template = Request(tokens=prompt.ids, params=params, max_len=max_len, stop_ids=stop_ids, salt=self._salt(True))
        return BeamSearch(prompt, template, self._tokenizer, width=width, length_penalty=length_penalty)

    def check_beam_settings(self, width: Any, length_penalty: Any) -> tuple[int, float]:
        if self._recurrent:
            raise ValueError(
                "beam search does not work with recurrent layers: beams share pages, and cannot share states"
            )
        widest = min(MAX_TOP // 2, MAX_TOP - len(self._eos_ids))
        return check_int("beam_width", width, 1, widest), check_float("length_penalty", length_penalty, -10, 10)

    def _check_beginning(self, text: str) -> None:
        """Tokenising megabytes takes seconds, and the beginning of such a text is enough to refuse it."""
        limit = self._max_model_len
        ample = limit + 256  # Cutting a text can add a few tokens at the cut.
        size = _CHARACTERS_PER_TOKEN * ample
        if len(text) > size and len(self.tokenizer.encode(text[:size])) > ample:
            raise TooLongError(f"it is too long: {len(text)} characters make more tokens than max_model_len={limit}")

    def _checked(self, text: str | None, ids: Any) -> Prompt:
        if len(ids) == 0:
            raise ValueError("it is empty")
        if len(ids) > self._max_model_len:
            raise TooLongError(f"it is too long: {len(ids)} tokens are more than max_model_len={self._max_model_len}")
        return Prompt(text, check_token_ids(ids, self._vocab_size))

    def _max_len(self, prompt: Prompt, params: SamplingParams) -> int:
        length, limit = len(prompt.ids), self._max_model_len
        if length == limit:
            raise TooLongError(
                f"it is too long: {length} tokens leave no room to generate within max_model_len={limit}"
            )
        return min(limit, length + (params.max_tokens or limit))

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        given = frozenset(check_token_ids(params.stop_token_ids or (), self._vocab_size))
        return given if params.ignore_eos else given | self._eos_ids

    def _salt(self, branches: bool) -> bytes | None:
        """Without prefix caching, the branches of one prompt still share with each other where they can."""
        return b"" if self._prefix_caching else os.urandom(16) if branches and not self._recurrent else None

    def _requests(self, prompt: Prompt, params: SamplingParams, *, streams: bool) -> list[Request]:
        max_len, stop_ids = self._max_len(prompt, params), self._stop_ids(params)
        bias = params.logit_bias or {}
        banned = {token for token in check_token_ids(bias, self._vocab_size) if bias[token] == -math.inf}
        if len(banned | {t for t in stop_ids if params.min_tokens and 0 <= t < self._vocab_size}) == self._vocab_size:
            raise ValueError("every token is banned, by logit_bias or as a stop token before min_tokens")
        if params.stop and self._tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and the checkpoint has no tokenizer.json")
        rng, salt = self._rng if params.seed is None else _generator(params.seed), self._salt(params.n > 1)
        return [
            Request(
                tokens=list(prompt.ids),
                params=params,
                max_len=max_len,
                stop_ids=stop_ids,
                key=key,
                num_top=params.logprobs,
                text=TextStream(self.tokenizer, prompt.ids, params) if streams or params.stop else None,
                salt=salt,
                branch=len(prompt.ids) - 1 if params.n > 1 else 0,
            )
            for key in rng.integers(2**32, size=(params.n, 2), dtype=np.uint32).tolist()
        ]


def as_prompt_list(prompts: Any) -> Sequence[Any]:
    """A string, or a flat list of ids, is one prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if not _is_list(prompts) or (prompts and not any(isinstance(item, str) or _is_list(item) for item in prompts)):
        return [prompts]
    return prompts


def _is_list(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or getattr(value, "ndim", 0) > 0


def _generator(seed: int | None) -> np.random.Generator:
    """Uses all 64 bits of `seed`, where `jax.random.key` would keep 32."""
    return np.random.default_rng(None if seed is None else seed % 2**64)
