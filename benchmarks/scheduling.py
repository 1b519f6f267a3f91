"""Drives the scheduler, with no model, through workloads that do not fit in the KV cache at once.

For each it counts the tokens that were computed again for each one delivered, the steps, and the share of the KV cache
that was in use. These counts are exact, and need no GPU.

`host ms` is the CPU time that the scheduler took for each call. `simulated s` is no measurement: it comes from the cost
model below, which stands for an 8B model in bfloat16 on an H100.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable

import numpy as np

from transom import SamplingParams
from transom.engine.api.config import Limits, SpeculationLimits, StepKind
from transom.engine.frontend.beam_search import BeamSearchState
from transom.engine.frontend.input_processor import InputProcessor
from transom.engine.frontend.requests import CompletionState, RequestState
from transom.engine.request_tracker import RequestTracker
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.scheduling.batch import Batch
from transom.engine.scheduling.scheduler import Scheduler
from transom.engine.scheduling.sequence import Sample, Sequence
from transom.kvcache.layout import AttentionWindow, Geometry, KVLayout
from transom.pallas_kernels.target import host_device

PAGE_SIZE = 64
MAX_MODEL_LEN = 16384
VOCAB = 2**17
EOS = 0
DRAFTS = 3

# A step reads the weights or multiplies its padded tokens, whichever takes longer, and reads its sequences' KV cache.
WEIGHTS_SECONDS = 6e-3
TOKEN_SECONDS = 25e-6
KV_TOKEN_SECONDS = 45e-9

Lengths = Callable[[np.random.Generator, int], np.ndarray]


def exactly(length: int) -> Lengths:
    return lambda rng, count: np.full(count, length)


def between(low: int, high: int) -> Lengths:
    return lambda rng, count: rng.integers(low, high + 1, count)


def around(median: int, sigma: float = 0.8) -> Lengths:
    return lambda rng, count: np.ceil(rng.lognormal(np.log(median), sigma, count)).astype(int)


def changing(first: Lengths, second: Lengths) -> Lengths:
    return lambda rng, count: np.concatenate([first(rng, count // 2), second(rng, count - count // 2)])


@dataclasses.dataclass(frozen=True)
class Workload:
    """Requests that all arrive at once, at an engine that has run nothing yet."""

    requests: int
    prompts: Lengths
    answers: Lengths
    max_tokens: int | None = None  # Answers end at a stop token or at this limit. None gives each its own exact limit.
    n: int = 1  # Answers to each prompt. Their lengths scatter around that of the request.
    beam_width: int = 1
    system_prompt: int = 0
    windows: tuple[int | None, ...] = (None,)
    speculates: bool = False


WORKLOADS = {
    "1000/1000, short queue": Workload(128, exactly(1000), exactly(1000)),
    "1000/1000": Workload(400, exactly(1000), exactly(1000)),
    "128/2048": Workload(256, exactly(128), exactly(2048)),
    "mixed limits": Workload(400, between(100, 3000), between(16, 2000)),
    "stops early": Workload(1000, between(500, 1500), around(250), max_tokens=12000),
    "stops late": Workload(256, between(100, 300), around(1500), max_tokens=12000),
    "early, then late": Workload(600, exactly(500), changing(around(100), around(1000)), max_tokens=12000),
    "n=8, system prompt": Workload(64, between(200, 800), around(800, 0.6), max_tokens=8192, n=8, system_prompt=512),
    "sliding windows": Workload(400, between(200, 3000), around(600), max_tokens=8192, windows=(1024, 1024, None)),
    "speculation": Workload(400, exactly(1000), exactly(1000), speculates=True),
    "beams": Workload(100, exactly(2000), exactly(300), beam_width=2),
    "fits the cache": Workload(512, exactly(128), around(200), max_tokens=12000),
}


def make_requests(workload: Workload, rng: np.random.Generator) -> tuple[list[RequestState], dict[Sequence, int]]:
    """Returns a workload's requests, and the length of each answer that ends at a stop token."""
    inputs = InputProcessor(
        None, vocab_size=VOCAB, max_model_len=MAX_MODEL_LEN, eos_ids=frozenset([EOS]), seed=0, prefix_caching=True
    )
    system_prompt = rng.integers(1, VOCAB, workload.system_prompt).tolist()
    states, stops = [], {}
    lengths = zip(workload.prompts(rng, workload.requests), workload.answers(rng, workload.requests), strict=True)
    for prompt_len, answer_len in lengths:
        prompt = inputs.prompts.read_prompt(system_prompt + rng.integers(1, VOCAB, prompt_len).tolist())
        params = SamplingParams(
            max_tokens=workload.max_tokens or int(answer_len),
            n=workload.n,
            beam_width=workload.beam_width,
            temperature=0,
        )
        state = (BeamSearchState if workload.beam_width > 1 else CompletionState)(
            inputs.completion(prompt, params), None
        )
        states.append(state)
        if workload.max_tokens:
            answers = around(answer_len, 0.5)(rng, workload.n).tolist() if workload.n > 1 else [int(answer_len)]
            stops.update(zip(state.sequences, answers, strict=True))
    return states, stops


def make_samples(batch: Batch, stops: dict[Sequence, int], rng: np.random.Generator) -> list[list[Sample]]:
    """Returns what a model might have sampled. Under speculation, some sequences accept more drafts than others."""
    if batch.kind is StepKind.VERIFY:
        rates = [0.3 + 0.06 * (chunk.sequence.slot % 10) for chunk in batch.chunks]
        counts = (batch.steps + rng.binomial(batch.steps * DRAFTS, rates)).tolist()
    else:
        counts = [chunk.size if batch.kind is StepKind.DECODE else 1 for chunk in batch.chunks]
    tokens = rng.integers(1, VOCAB, len(counts)).tolist()
    samples = []
    for (sequence, _, _), count, token in zip(batch.chunks, counts, tokens, strict=True):
        last = stops.get(sequence, 0) - len(sequence.samples) - 1
        top = dict(enumerate((-rng.exponential(size=sequence.num_top)).tolist(), 1)) if sequence.num_top else None
        samples.append([(EOS if index == last else token, 0.0, top, 0) for index in range(count)])
    return samples


def simulated_seconds(batch: Batch, buckets: list[Bucket]) -> float:
    tokens = Bucket.holding(batch, buckets).tokens * (DRAFTS + 1 if batch.kind is StepKind.VERIFY else 1)
    kv_tokens = batch.kv_lens.sum() / len(batch.kv_lens)
    return batch.steps * (max(WEIGHTS_SECONDS, TOKEN_SECONDS * tokens) + KV_TOKEN_SECONDS * kv_tokens)


def run(workload: Workload, args: argparse.Namespace) -> str:
    """Runs a workload as the engine's loop does, one call ahead of what it has read, and returns a row of results."""
    layers = [(AttentionWindow(window), Geometry(1, 1)) for window in workload.windows]
    layout = KVLayout.plan(layers, page_size=PAGE_SIZE, dtype=np.dtype(np.float32))
    limits = Limits(
        max_model_len=MAX_MODEL_LEN,
        max_num_seqs=args.slots,
        max_num_batched_tokens=args.step_tokens,
        num_pages=args.cache_tokens // PAGE_SIZE * len(layout.groups),
        decode_steps=8,
        speculation=SpeculationLimits(4, 4 * (DRAFTS + 1), 0, args.slots, False) if workload.speculates else None,
    )
    buckets = Bucket.all(layout, limits)
    scheduler = Scheduler(layout, limits, host_device())
    scheduler.kv_manager.flush()  # This compiles the block table's program.
    tracker = RequestTracker(scheduler)
    rng = np.random.default_rng(args.seed)
    states, stops = make_requests(dataclasses.replace(workload, requests=args.scale * workload.requests), rng)
    computed = {sequence: 0 for state in states for sequence in state.sequences}
    for request_id, state in enumerate(states):
        tracker.start(request_id, state)

    recomputed = delivered = steps = pages = calls = 0
    host_seconds = device_seconds = 0.0
    unread = None
    while scheduler.busy:
        samples = make_samples(unread, stops, rng) if unread else []
        began = time.process_time()
        batch = scheduler.schedule()
        advanced = scheduler.record(unread, samples) if unread else []
        host_seconds += time.process_time() - began
        tracker.advance(advanced)
        delivered += sum(len(sequence.samples) for sequence in advanced if sequence.finish_reason)
        if unread:
            for sequence, start, stop in unread.chunks:
                known = computed.get(sequence, sequence.prompt_len - 1)  # A beam's parent computed all but one token.
                if unread.kind is StepKind.PREFILL:
                    recomputed += max(min(stop, known) - start, 0)
                if sequence in computed:
                    computed[sequence] = max(known, sequence.committed)
            calls += 1
            steps += unread.steps
            pages += unread.steps * scheduler.kv_manager.pages_in_use
            device_seconds += simulated_seconds(unread, buckets)
        unread = batch
    used = pages / steps / limits.num_pages
    return (
        f"{recomputed / delivered:10.3f} {scheduler.preemptions:11,} {steps:7,} {used:10.0%} "
        f"{1e3 * host_seconds / calls:7.2f} {device_seconds:11.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--scale", type=int, default=5, help="multiplies each workload's number of requests")
    parser.add_argument("--cache-tokens", type=int, default=400_000)
    parser.add_argument("--slots", type=int, default=512)
    parser.add_argument("--step-tokens", type=int, default=2048)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(f"{'workload':22} recomputed preemptions   steps cache used host ms simulated s")
    for name in args.workloads:
        print(f"{name:22} {run(WORKLOADS[name], args)}", flush=True)


if __name__ == "__main__":
    main()
