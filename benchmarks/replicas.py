"""Whether one process can feed eight GPUs, by simulation: the real router, cores and schedulers, and no model.

A stand-in for each GPU packs a call's inputs as the runner does, and then takes the time that the 8B shape took on an
H100. Every replica adds the same number of grouped rollouts. Launching programs and decoding text are left out.
"""

import argparse
import time
import types
from typing import Any

import numpy as np

from transom import SamplingParams
from transom.engine.api.config import Limits, StepKind
from transom.engine.api.loras import LoRATable
from transom.engine.api.sampling_params import PROBE_PARAMS
from transom.engine.core import EngineCore
from transom.engine.frontend.client import FutureClient
from transom.engine.frontend.input_processor import InputProcessor
from transom.engine.replicas.router import Router
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.scheduling.batch import Batch
from transom.engine.scheduling.scheduler import Scheduler
from transom.kvcache.layout import AttentionWindow, Geometry, KVLayout
from transom.pallas_kernels.target import host_device

# They fit decode steps of 5.43 ms at 1 x 1,024 and 11.56 ms at 64 x 2,048, and a prefill of 8,192 tokens in 235 ms.
WEIGHTS_SECONDS, KEY_SECONDS, TOKEN_SECONDS = 5.38e-3, 47e-9, 28.7e-6
VOCAB = 2**17
LAYOUT = KVLayout.plan([(AttentionWindow(None), Geometry(8, 128))], page_size=64, dtype=np.float16)
LIMITS = Limits(max_model_len=8192, max_num_seqs=512, max_num_batched_tokens=2048, num_pages=6250, decode_steps=8)


class StandIn:
    """Takes the place of a `ModelRunner`, and of the GPU behind it."""

    weight_version = 0

    def __init__(self) -> None:
        self.loras, self._buckets = LoRATable(), Bucket.all(LAYOUT, LIMITS)
        self.steps, self.busy_seconds, self._free_at = 0, 0.0, 0.0

    def launch(self, batch: Batch) -> Any:
        Bucket.holding(batch, self._buckets).pack(batch, num_slots=LIMITS.max_num_seqs, loras=self.loras)
        tokens = sum(chunk.size for chunk in batch.chunks) / batch.steps
        keys = sum(chunk.stop for chunk in batch.chunks)
        seconds = batch.steps * (max(WEIGHTS_SECONDS, tokens * TOKEN_SECONDS) + keys * KEY_SECONDS)
        self.steps += batch.steps
        self.busy_seconds += seconds
        done_at = self._free_at = max(self._free_at, time.perf_counter()) + seconds

        def read() -> list[list[Any]]:
            time.sleep(max(done_at - time.perf_counter(), 0))
            counts = (chunk.size if batch.kind is StepKind.DECODE else 1 for chunk in batch.chunks)
            return [[(1, -1.0, None, 0) for _ in range(count)] for count in counts]

        return types.SimpleNamespace(
            batch=batch, read=read, has_ended=lambda: time.perf_counter() > done_at, first_run=False, padded=False
        )

    def remember(self, sequences: object) -> None:
        """It has no proposer."""


def run(replicas: int, rollouts: int, longest: int) -> tuple[float, str]:
    """Returns tokens per second, and the other columns of a row."""
    inputs = InputProcessor(
        None, vocab_size=VOCAB, max_model_len=8192, eos_ids=frozenset(), seed=0, prefix_caching=True
    )
    read = inputs.prompts.read_prompt
    runners = [StandIn() for _ in range(replicas)]
    cores = [EngineCore(Scheduler(LAYOUT, LIMITS, host_device()), runner, None, None) for runner in runners]
    router = Router(cores, LIMITS, 64, lambda: inputs.completion(read([0]), PROBE_PARAMS)) if replicas > 1 else cores[0]
    client = FutureClient(router)
    client.run([inputs.completion(read([n] * 200), SamplingParams(max_tokens=20)) for n in range(replicas)])

    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(longest / 5), 0.8, replicas * rollouts).clip(16, longest).astype(int).tolist()
    system = rng.integers(VOCAB, size=512).tolist()
    questions = [read(system + rng.integers(VOCAB, size=rng.integers(32, 257)).tolist()) for _ in lengths[::8]]
    requests = [inputs.completion(questions[n // 8], SamplingParams(max_tokens=each)) for n, each in enumerate(lengths)]
    for runner in runners:
        runner.steps, runner.busy_seconds = 0, 0.0
    start, cpu_start = time.perf_counter(), time.process_time()
    results = client.run(requests)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    cached = sum(each.num_cached_tokens for each in results) / sum(len(each.prompt_token_ids) for each in results)
    busy = sum(runner.busy_seconds for runner in runners) / (replicas * seconds)
    host = cpu_seconds / sum(runner.steps for runner in runners)
    return sum(lengths) / seconds, f"{busy:.0%} | {cached:.1%} | {1e3 * host:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--rollouts", type=int, default=256, help="for each replica")
    parser.add_argument("--longest", type=int, default=2048)
    args = parser.parse_args()
    print("| replicas | simulated tokens/s | against one | GPUs busy | prompt tokens cached | host ms a step |")
    print("|---" * 6 + "|")
    alone = None
    for replicas in (1, args.replicas):
        speed, others = run(replicas, args.rollouts, args.longest)
        alone = alone or speed
        print(f"| {replicas} | {speed:,.0f} | {speed / alone:.2f}x | {others} |", flush=True)


if __name__ == "__main__":
    main()
