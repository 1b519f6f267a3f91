"""Connects the scheduler's sequences with their requests, and keeps one request's failure from the others."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from transom.engine.api.messages import Finished, NewTokens, Output
from transom.engine.frontend.requests import RequestState
from transom.engine.scheduling.batch import Batch
from transom.engine.scheduling.scheduler import Scheduler
from transom.engine.scheduling.sequence import Sequence
from transom.engine.text.grammars.constraint import AnswerConstraint, next_masks


@dataclasses.dataclass
class _Tracked:
    id: int
    state: RequestState
    unended: dict[Sequence, None] = dataclasses.field(default_factory=dict)  # An ordered set.


class RequestTracker:
    """Runs each request's own code after a step, and collects the outputs. Only the engine's thread uses it.

    That code is the detokenizer, stop strings, beam search and the building of results. It changes neither the
    scheduler nor the device, so an exception in it fails that request alone. This holds for any `BaseException`,
    which is what a panic in the tokenizer's Rust code raises.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._requests: dict[int, _Tracked] = {}
        self._owners: dict[Sequence, _Tracked] = {}
        self.outputs: list[Output] = []  # The core empties it when it delivers them.

    def start(self, request_id: int, state: RequestState) -> None:
        """Hands a request's first sequences to the scheduler."""
        request = _Tracked(request_id, state)
        self._requests[request_id] = request
        self._continue(request, state.sequences, previous=None)

    def advance(self, sequences: Iterable[Sequence]) -> None:
        """Tells each sequence's request that the sequence has new samples or has ended."""
        for sequence in sequences:
            request = self._owners.get(sequence)
            if request is None:  # Its request has just failed, on another of its sequences.
                continue
            try:
                delta, found_stop_string, following = request.state.advance(sequence)
            except BaseException as error:
                self._fail(request, error)
                continue
            if delta is not None:
                self.outputs.append(NewTokens(request.id, delta))
            if found_stop_string:
                self._scheduler.finish(sequence, "stop")
            if sequence.finish_reason is not None:
                del self._owners[sequence], request.unended[sequence]
                self._continue(request, following, previous=sequence)

    def masks(self, batch: Batch) -> dict[int, np.ndarray | None]:
        """Returns the mask of each row that a batch redraws, or None for a row that needs none.

        The batch before it must have been recorded. An answer in which no token can follow ends with an error.
        """
        sequences = {row: batch.chunks[row].sequence for row in batch.redrawn}
        masks: dict[int, np.ndarray | None] = {row: None for row, each in sequences.items() if each.slot >= 0}
        constraints = {row: each for row in masks if isinstance(each := sequences[row].constraint, AnswerConstraint)}
        constraints = {row: each for row, each in constraints.items() if each.needs_mask}
        for row, mask in zip(constraints, next_masks(list(constraints.values())), strict=True):
            if isinstance(mask, str):
                del masks[row]
                sequences[row].error = mask
                self._scheduler.finish(sequences[row], "error")
                self.advance([sequences[row]])
            else:
                masks[row] = mask
        return masks

    def abort(self, request_id: int) -> None:
        """Ends a request with the tokens that it has so far, unless it has finished."""
        if request := self._requests.get(request_id):
            self._abort_sequences(request)
            self.advance(list(request.unended))

    def fail_all(self, error: BaseException) -> None:
        """Fails every request, after a failed step has emptied the scheduler."""
        self.outputs += [Finished(request_id, error=error) for request_id in self._requests]
        self._requests.clear()
        self._owners.clear()

    def _continue(self, request: _Tracked, sequences: Iterable[Sequence], *, previous: Sequence | None) -> None:
        """Adds sequences to a request, and finishes the request if none is left to run."""
        for sequence in sequences:
            self._owners[sequence] = request
            request.unended[sequence] = None
            self._scheduler.add(sequence, continuing=previous)
        if request.unended:
            return
        del self._requests[request.id]
        try:
            self.outputs.append(Finished(request.id, request.state.result()))
        except BaseException as error:
            self.outputs.append(Finished(request.id, error=error))

    def _fail(self, request: _Tracked, error: BaseException) -> None:
        self._abort_sequences(request)
        for sequence in request.unended:
            del self._owners[sequence]
        del self._requests[request.id]
        self.outputs.append(Finished(request.id, error=error))

    def _abort_sequences(self, request: _Tracked) -> None:
        for sequence in request.unended:
            self._scheduler.finish(sequence, "abort")
