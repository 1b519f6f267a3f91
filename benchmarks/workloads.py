"""The workloads on which `compare.py` times an engine. Each draws fresh random prompts, the same for every engine."""

import dataclasses
import statistics
from typing import NamedTuple, Protocol

import numpy as np
from contenders import Contender, Job

SPEED = "tokens/s"
_FIRST_PLAIN_ID = 3  # Lower ids may be special.


class Figure(NamedTuple):
    label: str
    unit: str
    value: float


class Prompts:
    """A source of random prompts."""

    def __init__(self, vocab_size: int, seed: int) -> None:
        self.vocab_size = vocab_size
        self.rng = np.random.default_rng(seed)

    def __call__(self, length: int) -> list[int]:
        return self.rng.integers(_FIRST_PLAIN_ID, self.vocab_size, length).tolist()


class Workload(Protocol):
    def measure(self, engine: Contender, prompts: Prompts) -> list[Figure]: ...


def _output_speed(label: str, engine: Contender, jobs: list[Job]) -> list[Figure]:
    return [Figure(label, SPEED, sum(job.length for job in jobs) / engine.seconds(jobs))]


@dataclasses.dataclass
class Decode:
    """Steady decoding: the time of a long answer less that of a short one. Both outlast the batch's prefill.

    Each sequence has its own prompt, which a first run leaves in the prefix cache. Prefill is then a small part of
    the times that are subtracted, and adds little noise.
    """

    batch: int
    context: int  # The mean over the steps that count.
    steps: int = 192

    def measure(self, engine: Contender, prompts: Prompts) -> list[Figure]:
        short = self.batch * self.context // 2048 + 24
        batch = [prompts(self.context - short - self.steps // 2) for _ in range(self.batch)]

        def seconds(length: int) -> float:
            return engine.seconds([Job(prompt, length) for prompt in batch])

        seconds(1)
        extra = statistics.median(seconds(short + self.steps) - seconds(short) for _ in range(3))
        return [Figure(f"decode {self.batch} x {self.context:,}", SPEED, self.batch * self.steps / extra)]


@dataclasses.dataclass
class Queue:
    """Many requests of one size, submitted at once."""

    count: int
    prompt: int
    answer: int

    def measure(self, engine: Contender, prompts: Prompts) -> list[Figure]:
        jobs = [Job(prompts(self.prompt), self.answer) for _ in range(self.count)]
        return _output_speed(f"{self.count:,} requests of {self.prompt}/{self.answer}", engine, jobs)


@dataclasses.dataclass
class SharedPrompt:
    """Many answers to one long prompt."""

    count: int
    prompt: int
    answer: int

    def measure(self, engine: Contender, prompts: Prompts) -> list[Figure]:
        jobs = [Job(prompts(self.prompt), self.answer)] * self.count
        return _output_speed(f"{self.count} answers of {self.answer} to one prompt of {self.prompt:,}", engine, jobs)


@dataclasses.dataclass
class Rollouts:
    """Groups of 8 answers with log-probabilities, behind one system prompt. Their lengths have a long tail."""

    count: int
    longest: int

    def measure(self, engine: Contender, prompts: Prompts) -> list[Figure]:
        system = prompts(512)
        questions = [system + prompts(length) for length in prompts.rng.integers(32, 257, self.count // 8)]
        lengths = prompts.rng.lognormal(np.log(self.longest / 5), 0.8, self.count).clip(16, self.longest)
        jobs = [Job(questions[number // 8], int(length), logprobs=True) for number, length in enumerate(lengths)]
        return _output_speed(f"{self.count} rollouts of up to {self.longest:,}", engine, jobs)


@dataclasses.dataclass
class Arrivals:
    """Streamed requests that arrive at random, at a steady mean rate.

    An engine may deliver several tokens at once, so the pauses between deliveries are reported beside the mean
    inter-token latency.
    """

    rate: float  # Requests per second.
    count: int
    prompt: int
    answer: int

    def measure(self, engine: Contender, prompts: Prompts) -> list[Figure]:
        jobs = [Job(prompts(self.prompt), self.answer) for _ in range(self.count)]
        arrivals = prompts.rng.exponential(1 / self.rate, self.count).cumsum().tolist()
        gaps = np.diff(engine.timelines(jobs, arrivals), axis=1)
        assert gaps.shape == (self.count, self.answer)
        first, later = gaps[:, 0], gaps[:, 1:]
        seconds = {
            "median TTFT": np.median(first),
            "99th percentile of TTFT": np.percentile(first, 99),
            "mean inter-token latency": later.mean(),
            "99th percentile of pauses": np.percentile(later[later > 0], 99),
        }
        label = f"{self.rate:g} requests of {self.prompt}/{self.answer} a second"
        return [Figure(f"{label}: {name}", "ms", float(value) * 1e3) for name, value in seconds.items()]
