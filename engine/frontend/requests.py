"""The state of a running request: its sequences, their text, and the result that is made of them."""

import abc
import math
from collections.abc import Iterable
from typing import NamedTuple

from transom.engine.api import messages
from transom.engine.api.outputs import CompletionDelta, CompletionOutput, RequestOutput
from transom.engine.api.sampling_params import SamplingParams
from transom.engine.frontend.answer_builder import AnswerBuilder, ranked
from transom.engine.scheduling.sequence import Sequence
from transom.engine.text.tokenizer import Tokenizer


class Update(NamedTuple):
    """What a request makes of a sequence's progress. The core acts on it."""

    delta: CompletionDelta | None = None  # To send to the client.
    found_stop_string: bool = False  # The scheduler must end the sequence.
    following: Iterable[Sequence] = ()  # To start, now that the sequence has ended.


NO_UPDATE = Update()


class RequestState(abc.ABC):
    """A request inside the core. It reads its sequences and never changes them, and is done when all have ended."""

    sequences: list[Sequence]

    def advance(self, sequence: Sequence) -> Update:
        """Takes note that `sequence` has new samples or has ended."""
        return NO_UPDATE

    @abc.abstractmethod
    def result(self) -> RequestOutput | messages.StreamSummary | messages.PromptScores:
        """Builds the result, once every sequence has ended."""


class CompletionState(RequestState):
    """Samples `n` answers to one prompt, each in a sequence of its own. One more may score the prompt."""

    def __init__(self, request: messages.CompletionRequest, tokenizer: Tokenizer | None) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._needs_text_early = request.stream or bool(request.params.stop)
        answers = [
            Sequence(
                tokens=list(request.prompt.ids),
                params=request.params,
                max_len=request.max_len,
                stop_ids=request.stop_ids,
                key=key,
                num_top=request.params.num_top,
                constraint=request.new_constraint() if request.new_constraint else None,
                salt=request.salt,
                partition=request.partition,
                priority=request.priority,
                streams=request.stream,
                branch=len(request.prompt.ids) - 1 if request.params.n > 1 else 0,
            )
            for key in request.keys
        ]
        self._answers = {sequence: AnswerBuilder(index, request, tokenizer) for index, sequence in enumerate(answers)}
        self._scoring = None
        if (num_top := request.params.prompt_logprobs) is not None:
            scoring = messages.ScoringRequest(
                prompt=request.prompt,
                salt=request.salt,
                priority=request.priority,
                num_top=num_top,
                lora=request.params.lora,
            )
            self._scoring = ScoringState(scoring)
        # Scoring goes first. It cannot use cached pages, and leaves its own for the answers.
        self.sequences = [*(self._scoring.sequences if self._scoring else ()), *answers]

    def advance(self, sequence: Sequence) -> Update:
        if not self._needs_text_early or sequence not in self._answers:
            return NO_UPDATE
        answer = self._answers[sequence]
        answer.detokenize(sequence.samples, sequence.finish_reason)
        delta = None
        if self._request.stream and (answer.num_taken < len(sequence.samples) or sequence.finish_reason is not None):
            delta = CompletionDelta(**answer.take(sequence.samples, sequence.finish_reason, sequence.error))
        return Update(delta, answer.stop_string is not None)

    def result(self) -> RequestOutput | messages.StreamSummary:
        num_cached = self.sequences[0].num_cached or 0
        if self._request.stream:
            return messages.StreamSummary(num_cached, sum(each.num_reasoning_tokens for each in self._answers.values()))
        outputs = [answer.whole(each.samples, each.finish_reason, each.error) for each, answer in self._answers.items()]
        result = request_output(self._request.prompt, outputs, num_cached)
        if self._scoring:
            count = self._request.params.prompt_logprobs or 0
            tops = self._scoring.result().top_logprobs
            scored = [ranked(top or {}, count, self._tokenizer) for top in tops]
            rest = result.prompt_token_ids[1 + len(tops) :]
            result.prompt_logprobs = [None, *scored, *(ranked({token: math.nan}, 0, self._tokenizer) for token in rest)]
        return result


class ScoringState(RequestState):
    """Scores a prompt in one prefill. A prompt of one token has nothing to score, and needs no sequence."""

    def __init__(self, request: messages.ScoringRequest) -> None:
        ids = request.prompt.ids
        self._sequence = Sequence(
            tokens=ids[:-1],
            targets=ids[1:],
            params=SamplingParams(temperature=request.temperature, lora=request.lora),
            max_len=len(ids),
            num_top=request.num_top,
            salt=request.salt,
            priority=request.priority,
        )
        self.sequences = [self._sequence] if len(ids) > 1 else []

    def result(self) -> messages.PromptScores:
        samples = self._sequence.samples
        logprobs = [logprob for _, logprob, _, _ in samples]
        logprobs += [math.nan] * (len(self._sequence.tokens) - len(samples))
        return messages.PromptScores(logprobs, [top for _, _, top, _ in samples], self._sequence.finish_reason)


def request_output(prompt: messages.Prompt, outputs: list[CompletionOutput], num_cached: int) -> RequestOutput:
    return RequestOutput(prompt=prompt.text, prompt_token_ids=prompt.ids, outputs=outputs, num_cached_tokens=num_cached)
