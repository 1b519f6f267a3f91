"""One sequence on its way through the engine, and the messages between scheduler and runner."""

import dataclasses
from typing import NamedTuple

import numpy as np

from transom.engine.outputs import FinishReason
from transom.engine.sampling_params import SamplingParams


class Sample(NamedTuple):
    token: int
    logprob: float
    top_logprobs: dict[int, float] | None = None


@dataclasses.dataclass(eq=False, kw_only=True)
class Request:
    tokens: list[int]  # The prompt, then every sample read so far.
    params: SamplingParams
    max_len: int  # Of prompt and answer together.
    stop_ids: frozenset[int]
    key: np.ndarray  # [2] uint32. With a token's position, it decides that token's random draw.
    samples: list[Sample] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    # The scheduler's bookkeeping.
    slot: int = -1
    launched: int = 0  # Tokens fed to a step, read or not.
    committed: int = 0  # Tokens fed to a step that has been read.

    @property
    def prompt_ids(self) -> list[int]:
        return self.tokens[: len(self.tokens) - len(self.samples)]

    def append(self, sample: Sample) -> None:
        if not np.isfinite(sample.logprob):  # Sampling NaN logits gives token 0 without complaint.
            self.finish_reason = "error"
            return
        self.tokens.append(sample.token)
        self.samples.append(sample)
        if sample.token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_len:
            self.finish_reason = "length"


class Chunk(NamedTuple):
    """The tokens `[start, stop)` of a request, which one step feeds to the model.

    A token that the host has not read yet is taken from the decode state on the device.
    """

    request: Request
    start: int
    stop: int


class Batch(NamedTuple):
    """The work of one step. Its arrays have one row per chunk."""

    chunks: list[Chunk]
    page_tables: list[np.ndarray]  # [chunks, width] for each group.
    kv_lens: np.ndarray  # [groups, chunks]
