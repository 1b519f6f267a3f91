"""One HTTP request inside the engine: its jobs, and what they have produced that the client has not been sent."""

import asyncio
import dataclasses
import math
import time
from typing import NamedTuple

from transom.engine.intake import Intake, TooLongError
from transom.engine.jobs import Job, Prompt, Scoring, Stream
from transom.engine.outputs import NOT_FINITE, CompletionDelta
from transom.engine.request import Sample
from transom.engine.sampling_params import SamplingParams
from transom.engine.server.bodies import Body
from transom.engine.server.errors import ApiError


class Part(NamedTuple):
    """The work for one prompt. Its `n` choices follow those of the prompt before."""

    prompt: Prompt
    scoring: Scoring | None  # To echo the prompt with log-probabilities.
    stream: Stream | None

    @property
    def scores(self) -> list[Sample]:
        """Of each token after the first, once `scoring` is done."""
        return [sample for request in self.scoring.requests for sample in request.samples] if self.scoring else []

    @property
    def num_cached(self) -> int:
        """A prompt that is scored is computed in full, although its answers then find it cached."""
        return 0 if self.scoring or not self.stream else self.stream.requests[0].num_cached or 0


class Exchange:
    """Once it is made, only the event loop's thread changes it."""

    def __init__(self, parts: list[Part], params: SamplingParams, arrived: float) -> None:
        self.parts = parts
        self.params = params
        self.jobs: list[Job] = [job for part in parts for job in (part.scoring, part.stream) if job]
        self.unended = set(self.jobs)
        self.arrived = arrived
        self.first_token_at: float | None = None
        self.generated = 0
        self.error: ApiError | None = None
        self._first_choice = {part.stream: index * params.n for index, part in enumerate(parts)}
        self._unsent: dict[int, list[CompletionDelta]] = {}
        self._changed = asyncio.Event()

    def add(self, stream: Stream, delta: CompletionDelta) -> None:
        if delta.finish_reason == "error":
            self.fail(ApiError(500, NOT_FINITE))
        elif delta.finish_reason == "abort":
            self.fail(ApiError(503, "the engine was closed"))
        if delta.token_ids:
            self.generated += len(delta.token_ids)
            self.first_token_at = self.first_token_at or time.monotonic()
        delta.index += self._first_choice[stream]
        self._unsent.setdefault(delta.index, []).append(delta)
        self._changed.set()

    def end(self, job: Job) -> None:
        self.unended.remove(job)
        if error := job.future.exception():
            self.fail(ApiError(500, f"the engine failed: {type(error).__name__}: {error}"))
        elif isinstance(job, Scoring) and any(map(math.isnan, job.future.result())):
            self.fail(ApiError(500, NOT_FINITE))
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._changed.set()

    async def scored(self) -> None:
        while any(part.scoring in self.unended for part in self.parts):
            await self._change()
        self._check()

    async def ended(self) -> None:
        while self.unended:
            await self._change()
        self._check()

    async def news(self) -> list[CompletionDelta]:
        """One delta for each choice that has grown, however far the client lags. None are left at the end."""
        while self.unended and not self._unsent:
            await self._change()
        self._check()
        unsent, self._unsent = self._unsent, {}
        return [_joined(deltas) for deltas in unsent.values()]

    async def _change(self) -> None:
        self._check()
        self._changed.clear()
        await self._changed.wait()

    def _check(self) -> None:
        if self.error:
            raise self.error


def plan(intake: Intake, body: Body) -> Exchange:
    """Checks the settings and every prompt before any runs. It may take long, and any thread may call it."""
    arrived, params, prompts, parts = time.monotonic(), body.sampling_params(), body.prompts(), []
    for index, given in enumerate(prompts):
        try:
            prompt = body.read(intake, given)
            scoring = intake.scoring(prompt, params.logprobs) if body.echoes and params.logprobs is not None else None
            parts.append(Part(prompt, scoring, intake.stream(prompt, params) if body.generates else None))
        except ValueError as error:
            place = f"{body.noun} {index}" if len(prompts) > 1 else body.noun
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            raise ApiError(400, f"{place}: {error}", param=body.noun, code=code) from None
    return Exchange(parts, params, arrived)


def _joined(deltas: list[CompletionDelta]) -> CompletionDelta:
    last = deltas[-1]
    if len(deltas) == 1:
        return last
    tops = [top for delta in deltas for top in delta.top_logprobs or ()]
    return dataclasses.replace(
        last,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        token_logprobs=[logprob for delta in deltas for logprob in delta.token_logprobs],
        top_logprobs=None if last.top_logprobs is None else tops,
    )
