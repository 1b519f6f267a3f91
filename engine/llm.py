"""`LLM`: prompts in, results out."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from tqdm.auto import tqdm

from transom.engine import generation_config
from transom.engine.chat_template import Message
from transom.engine.checks import check_int, check_token_ids
from transom.engine.compile_cache import enable_compile_cache
from transom.engine.limits import plan_limits
from transom.engine.loop import run_to_completion
from transom.engine.model_source import choose_decode_backend, open_model, plan_layout
from transom.engine.outputs import CompletionOutput, RequestOutput
from transom.engine.request import Request
from transom.engine.runner import Runner
from transom.engine.sampling_params import SamplingParams
from transom.engine.scheduler import Scheduler
from transom.engine.tokenizer import Tokenizer
from transom.models import CausalLM, save
from transom.models.hub import Source
from transom.models.loading import ConfigSource

logger = logging.getLogger("transom")

Prompt = str | Sequence[int] | np.ndarray | jax.Array
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model with a paged KV cache, ready to generate. Calls from several threads take turns.

    Args:
        model: A Hugging Face hub id, a Hugging Face or orbax folder, or a model from `transom.load`.
        tokenizer: A hub id or folder whose tokenizer replaces the model's own.
        config: As for `transom.load`.
        revision: As for `transom.load`.
        dtype: As for `transom.load`. A loaded model keeps its own by default.
        kv_cache_dtype: `"float32"`, `"bfloat16"` or `"float16"`. Defaults to `dtype`.
        page_size: Tokens per page.
        max_model_len: Most tokens in a prompt and its answer together. Defaults to the model's
            limit, or to what the KV cache holds if that is less.
        max_num_seqs: Most sequences that run at once.
        max_num_batched_tokens: Most tokens in a step. Longer prompts are fed in chunks.
        kv_cache_memory_bytes: Size of the KV cache.
        gpu_memory_utilization: Without `kv_cache_memory_bytes`, the share of JAX's GPU memory
            that is in use once the cache exists.
        attention_backend: `"auto"`, `"mosaic"` or `"xla"`, for decode steps. Prompts use XLA.
        seed: Makes the draws of requests that have no seed of their own repeatable.
        load_format: As for `transom.load`.
    """

    def __init__(
        self,
        model: Source | CausalLM,
        *,
        tokenizer: Source | None = None,
        config: ConfigSource | None = None,
        revision: str | None = None,
        dtype: str | None = None,
        kv_cache_dtype: str | None = None,
        page_size: int = 64,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        gpu_memory_utilization: float = 0.9,
        attention_backend: str = "auto",
        seed: int | None = None,
        load_format: str = "auto",
    ) -> None:
        self._rng = _generator(None if seed is None else check_int("seed", seed, -(2**63), 2**63 - 1))
        enable_compile_cache()
        # Everything that can be refused is settled before the weights are read.
        source = open_model(
            model, tokenizer=tokenizer, config=config, revision=revision, dtype=dtype, load_format=load_format
        )
        self._vocab_size, self._files = source.model.vocab_size, source.model.side_files
        self._layout = plan_layout(source.model, page_size=page_size, kv_cache_dtype=kv_cache_dtype)
        self._backend = choose_decode_backend(attention_backend, source, self._layout)
        self._limits = plan_limits(
            self._layout,
            source.device,
            model_len=source.model.max_len,
            pending_weight_bytes=source.pending_bytes,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            gpu_memory_utilization=gpu_memory_utilization,
        )
        self._tokenizer = None if self._files.get("tokenizer.json") is None else Tokenizer(self._files)
        self._eos_ids = generation_config.eos_token_ids(self._files, self._tokenizer)

        self._lock = threading.Lock()
        self._scheduler = Scheduler(self._layout, self._limits)
        self._runner: Runner | None = Runner(
            source.load(), self._layout, self._limits, source.device, self._backend.backend
        )
        logger.info(
            "%s on %s, %.2f GiB of KV cache, max_model_len %d, %s attention (%s)",
            source.model.dtype,
            source.device.device_kind,
            self.stats()["kv_cache_memory_bytes"] / 2**30,
            self._limits.max_model_len,
            self._backend.backend,
            self._backend.reason,
        )

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continues one prompt or each of a list, and returns a list of results in the same order.

        A prompt is text or token ids. All are checked before any runs. `sampling_params` is one
        `SamplingParams`, one per prompt, or None for the checkpoint's `generation_config.json`.
        """
        return self._complete(_as_prompt_list(prompts), self._read_prompt, "prompt", sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, through the model's chat template."""
        tokenizer = self.get_tokenizer()
        options: dict[str, Any] = {"tools": tools, "add_generation_prompt": True, **(chat_template_kwargs or {})}

        def read_conversation(conversation: Any) -> tuple[str, list[int]]:
            text = tokenizer.apply_chat_template(conversation, tokenize=False, **options)
            return text, tokenizer.apply_chat_template(conversation, **options)

        is_list = isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)
        return self._complete(
            messages if is_list else [messages], read_conversation, "conversation", sampling_params, use_tqdm
        )

    def get_tokenizer(self) -> Tokenizer:
        """An object with `encode`, `decode` and `apply_chat_template`."""
        if self._tokenizer is None:
            raise ValueError("the checkpoint has no tokenizer.json: pass token ids, or name a tokenizer")
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the checkpoint's `generation_config.json` asks for."""
        return generation_config.default_sampling_params(self._files)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """`transom.save` of the weights and the tokenizer in use."""
        with self._open_runner() as runner:
            save(runner.model, path, overwrite=overwrite)

    def stats(self) -> dict[str, Any]:
        """Settings as they were resolved, and counts since the start."""
        return {
            "attention_backend": self._backend.backend,
            "attention_backend_reason": self._backend.reason,
            "max_model_len": self._limits.max_model_len,
            "kv_cache_memory_bytes": self._limits.num_pages * self._layout.page_bytes,
            "peak_kv_bytes_used": self._scheduler.peak_pages * self._layout.page_bytes,
            "num_pages": self._limits.num_pages,
            "pages_in_use": self._scheduler.pages_in_use,
            "preemptions": self._scheduler.preemptions,
            "drafted_tokens": 0,
            "accepted_tokens": 0,
        }

    def close(self) -> None:
        """Frees the KV cache and lets go of the weights."""
        with self._lock:
            if self._runner is not None:
                self._runner.reset()
            self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _open_runner(self) -> Iterator[Runner]:
        with self._lock:
            if self._runner is None:
                raise RuntimeError("this LLM is closed")
            yield self._runner

    def _read_prompt(self, prompt: Any) -> tuple[str | None, Any]:
        if isinstance(prompt, str):
            return prompt, self.get_tokenizer().encode(prompt) if prompt else []
        if not _is_list(prompt):
            raise ValueError(f"expected text or a list of token ids, got {type(prompt).__name__}")
        return None, prompt

    def _complete(
        self,
        items: Sequence[Any],
        read: Callable[[Any], tuple[str | None, Any]],
        noun: str,
        sampling_params: Params,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """`read` turns one of `items` into its text, if it has one, and its token ids."""
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params = params if isinstance(params, Sequence) else [params] * len(items)
        if len(params) != len(items) or not all(isinstance(each, SamplingParams) for each in params):
            raise ValueError(f"sampling_params must be one SamplingParams, or one for each of {len(items)} {noun}s")
        texts, requests = [], []
        for index, (item, each) in enumerate(zip(items, params, strict=True)):
            try:
                text, ids = read(item)
                requests.append(self._new_request(ids, each))
            except ValueError as error:
                raise ValueError(f"{noun} {index}: {error}") from None
            texts.append(text)

        with (
            self._open_runner() as runner,
            tqdm(total=len(requests), desc="Generating", unit=noun, miniters=0, disable=not use_tqdm) as bar,
        ):
            run_to_completion(self._scheduler, runner, requests, lambda finished: bar.update(len(finished)))
        return [self._result(text, request) for text, request in zip(texts, requests, strict=True)]

    def _new_request(self, ids: Any, params: SamplingParams) -> Request:
        limit = self._limits.max_model_len
        if len(ids) == 0:
            raise ValueError("it is empty")
        if len(ids) >= limit:
            raise ValueError(
                f"it is too long: {len(ids)} tokens leave no room to generate within max_model_len={limit}"
            )
        stop_ids = frozenset(check_token_ids(params.stop_token_ids or (), self._vocab_size))
        return Request(
            tokens=check_token_ids(ids, self._vocab_size),
            params=params,
            max_len=min(limit, len(ids) + (params.max_tokens or limit)),
            stop_ids=stop_ids if params.ignore_eos else stop_ids | self._eos_ids,
            key=(self._rng if params.seed is None else _generator(params.seed)).integers(
                2**32, size=2, dtype=np.uint32
            ),
        )

    def _result(self, prompt: str | None, request: Request) -> RequestOutput:
        assert request.finish_reason is not None
        prompt_ids, ids = request.prompt_ids, [sample.token for sample in request.samples]
        stopped = request.finish_reason == "stop"
        text = ""
        if self._tokenizer is not None:
            shown = ids[:-1] if stopped else ids
            text = self._tokenizer.decode_continuation(prompt_ids, shown, request.params.skip_special_tokens)
        output = CompletionOutput(
            index=0,
            text=text,
            token_ids=ids,
            token_logprobs=[sample.logprob for sample in request.samples],
            top_logprobs=None if request.params.logprobs is None else [s.top_logprobs or {} for s in request.samples],
            finish_reason=request.finish_reason,
            stop_reason=ids[-1] if stopped else None,
        )
        return RequestOutput(prompt=prompt, prompt_token_ids=prompt_ids, outputs=[output])


def _generator(seed: int | None) -> np.random.Generator:
    """Uses all 64 bits of `seed`, where `jax.random.key` would keep 32."""
    return np.random.default_rng(None if seed is None else seed % 2**64)


def _is_list(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or getattr(value, "ndim", 0) > 0


def _as_prompt_list(prompts: Any) -> Sequence[Any]:
    """A string, or a flat list of ids, is one prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if not _is_list(prompts) or (prompts and not any(isinstance(item, str) or _is_list(item) for item in prompts)):
        return [prompts]
    return prompts
