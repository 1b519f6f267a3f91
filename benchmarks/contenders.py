"""Transom and vLLM behind one interface, through their public APIs. Each is imported only when it is made."""

import concurrent.futures
import importlib.util
import json
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shapes import as_published

# vLLM stays on loopback and sends no usage statistics.
_LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_LOCAL |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
VLLM_PATH_HELP = "a folder with vLLM and its dependencies, if it is not installed beside Transom"


class Job(NamedTuple):
    """A request for exactly `length` tokens at temperature 1."""

    prompt: list[int]
    length: int
    logprobs: bool = False  # It wants each sampled token's log-probability.
    lora: str | None = None  # A name that `load_lora` was given.


Timeline = list[float]  # When a request was sent, and then when each of its tokens arrived.


class Contender:
    """An engine with random weights. `options` are keywords of Transom's `LLM`, which vLLM's mostly shares."""

    def __init__(self, config: dict[str, Any], options: dict[str, Any]) -> None:
        # vLLM's compile cache is keyed by the model's path, so the path must be the same at every start.
        self._folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "transom-shapes")
        self._folder /= f"{type(self).__name__}-{zlib.crc32(repr((config, options)).encode()):08x}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._config = as_published(config | {"dtype": "bfloat16", "eos_token_id": 2})
        (self._folder / "config.json").write_text(json.dumps(self._config))
        self.vocab_size = config["vocab_size"]
        self.llm = self._start(str(self._folder), options | {"load_format": "dummy"})

    def _start(self, folder: str, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _generate(self, jobs: Sequence[Job]) -> list[Any]:
        raise NotImplementedError

    def warm_up(self) -> None:
        """Returns once no request will wait for a compiler."""

    def load_lora(self, name: str, folder: Path) -> None:
        """Makes a PEFT adapter available to jobs. The folder must stay."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """Returns the engine's version, the card, and whatever else explains its figures."""
        raise NotImplementedError

    def seconds(self, jobs: Sequence[Job]) -> float:
        """Submits all jobs at once, and returns how long their answers took."""
        start = time.perf_counter()
        results = self._generate(jobs)
        elapsed = time.perf_counter() - start
        assert [len(result.outputs[0].token_ids) for result in results] == [job.length for job in jobs]
        return elapsed

    def timelines(self, jobs: Sequence[Job], arrivals: Sequence[float]) -> list[Timeline]:
        """Streams each job, starting it that many seconds from now."""
        raise NotImplementedError


class Transom(Contender):
    def _start(self, folder: str, options: dict[str, Any]) -> Any:
        import transom

        return transom.LLM(folder, **options)

    def _params(self, job: Job) -> Any:
        import transom

        # Its results always have log-probabilities.
        return transom.SamplingParams(temperature=1, max_tokens=job.length, ignore_eos=True, lora=job.lora)

    def _generate(self, jobs: Sequence[Job]) -> list[Any]:
        return self.llm.generate([job.prompt for job in jobs], list(map(self._params, jobs)), use_tqdm=False)

    def warm_up(self) -> None:
        self.llm.warmup()

    def load_lora(self, name: str, folder: Path) -> None:
        self.llm.load_lora(name, folder)

    def facts(self) -> dict[str, Any]:
        import jax

        stats = self.llm.stats()
        facts = {"version": f"JAX {jax.__version__}", "card": jax.devices()[0].device_kind}
        return facts | {name: stats[name] for name in ("kv_cache_memory_bytes", "preemptions", "attention_backend")}

    def timelines(self, jobs: Sequence[Job], arrivals: Sequence[float]) -> list[Timeline]:
        def follow(job: Job) -> Timeline:
            times = [time.perf_counter()]
            for delta in self.llm.stream(job.prompt, self._params(job)):
                times += [time.perf_counter()] * len(delta.token_ids)
            return times

        start = time.perf_counter()
        followers = []
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as threads:
            for job, arrival in zip(jobs, arrivals, strict=True):
                time.sleep(max(start + arrival - time.perf_counter(), 0))
                followers.append(threads.submit(follow, job))
        return [each.result() for each in followers]


class BiasEraser:
    """An extension of vLLM's worker. Its random biases outweigh the tokens, so all would choose the same experts."""

    def zero_biases(self: Any) -> int:
        biases = [each for name, each in self.get_model().named_parameters() if name.endswith("bias")]
        for each in biases:
            each.data.zero_()
        return len(biases)


class Vllm(Contender):
    def _start(self, folder: str, options: dict[str, Any]) -> Any:
        if options.pop("batch_invariant", False):
            os.environ["VLLM_BATCH_INVARIANT"] = "1"
        import vllm

        # With a size for the KV cache, the utilisation only says how much of the card must be free at the start.
        if "kv_cache_memory_bytes" in options:
            options["gpu_memory_utilization"] = 0.02
        if "text_config" in self._config:
            options["language_model_only"] = True
            if not importlib.util.find_spec("flashinfer"):  # On Hopper, it would prefill delta nets with that.
                options["gdn_prefill_backend"] = "triton"
        self._loras: dict[str | None, Any] = {None: None}
        if has_biased_router := self._config["model_type"] == "gpt_oss":
            options["worker_extension_cls"] = "contenders.BiasEraser"
        llm = vllm.LLM(folder, skip_tokenizer_init=True, enable_lora="max_loras" in options, **options)
        if has_biased_router:
            assert all(llm.collective_rpc("zero_biases"))
        return llm

    def load_lora(self, name: str, folder: Path) -> None:
        from vllm.lora.request import LoRARequest

        self._loras[name] = LoRARequest(name, len(self._loras), str(folder))

    def _params(self, job: Job, **more: Any) -> Any:
        import vllm

        settings = {"temperature": 1.0, "max_tokens": job.length, "ignore_eos": True, "detokenize": False}
        return vllm.SamplingParams(logprobs=0 if job.logprobs else None, **settings, **more)

    def _generate(self, jobs: Sequence[Job]) -> list[Any]:
        prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
        loras = [self._loras[job.lora] for job in jobs] if len(self._loras) > 1 else None
        return self.llm.generate(prompts, list(map(self._params, jobs)), lora_request=loras, use_tqdm=False)

    def facts(self) -> dict[str, Any]:
        import torch
        import vllm

        return {"version": vllm.__version__, "card": torch.cuda.get_device_name()}

    def timelines(self, jobs: Sequence[Job], arrivals: Sequence[float]) -> list[Timeline]:
        """A job that arrives during a step is sent after it, and its clock starts only then, which favours vLLM."""
        from vllm.sampling_params import RequestOutputKind

        engine = self.llm.llm_engine
        start = time.perf_counter()
        timelines: list[Timeline] = []
        while len(timelines) < len(jobs) or engine.has_unfinished_requests():
            sent = len(timelines)
            wait = start + arrivals[sent] - time.perf_counter() if sent < len(jobs) else float("inf")
            if wait > 0 and engine.has_unfinished_requests():
                for result in engine.step():
                    number = int(result.request_id.removeprefix("arrival"))
                    timelines[number] += [time.perf_counter()] * len(result.outputs[0].token_ids)
                continue
            time.sleep(max(wait, 0))
            timelines.append([time.perf_counter()])
            params = self._params(jobs[sent], output_kind=RequestOutputKind.DELTA)
            engine.add_request(f"arrival{sent}", {"prompt_token_ids": jobs[sent].prompt}, params)
        return timelines


CONTENDERS = {"Transom": Transom, "vLLM": Vllm}


def available(vllm_path: Path | None) -> list[str]:
    return list(CONTENDERS) if vllm_path or importlib.util.find_spec("vllm") else ["Transom"]


def environment(engine: str, vllm_path: Path | None) -> dict[str, str]:
    """Returns the environment for a process that runs one engine."""
    if engine == "Transom":
        return dict(os.environ)
    return os.environ | _LOCAL | ({"PYTHONPATH": str(vllm_path)} if vllm_path else {})
