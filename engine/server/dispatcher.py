"""Between the event loop and the engine's thread: admits requests, and hands out what each step has produced."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from transom.engine.jobs import Job, Stream
from transom.engine.llm import LLM
from transom.engine.server.bodies import Body
from transom.engine.server.errors import ApiError
from transom.engine.server.exchange import Exchange, plan
from transom.engine.server.metrics import Metrics

logger = logging.getLogger("transom")

STALL_SECONDS = 120.0  # Far longer than a step, which never compiles once the engine is warmed up.


class Dispatcher:
    """The two threads share the GIL, so the event loop is woken once a step, and not once for each sequence."""

    def __init__(self, llm: LLM, *, max_queue_len: int) -> None:
        self._intake, self._engine = llm._intake, llm._loop
        self._capacity = llm.stats()["max_num_seqs"] + max_queue_len
        self._admitted = 0  # Choices of the requests that are being planned or answered.
        self._exchanges: dict[Job, Exchange] = {}  # Of the jobs whose end has not been collected.
        self._events: asyncio.AbstractEventLoop | None = None
        self._woken = False
        self.metrics = Metrics(llm.stats, self._load)
        self._engine.after_turn = self._wake

    def trouble(self) -> str | None:
        return self._engine.trouble(STALL_SECONDS)

    @contextlib.asynccontextmanager
    async def running(self, body: Body) -> AsyncIterator[Exchange]:
        """Refuses a request, or starts it. Whatever of it still runs at the end of the block is aborted."""
        choices = body.count_choices()
        limit = f"the server holds up to {self._capacity} sequences, running or waiting"
        if choices > self._capacity:
            raise ApiError(400, f"{choices} choices are too many: {limit}", param="n")
        if self._admitted + choices > self._capacity:
            raise ApiError(429, f"the queue is full: {limit}", code="queue_full")
        self._admitted += choices
        try:
            self._events = asyncio.get_running_loop()
            exchange = await asyncio.to_thread(self._start, body)
            self._exchanges |= dict.fromkeys(exchange.jobs, exchange)
            self._wake()  # The engine may have been quicker.
            try:
                yield exchange
            finally:
                for job in exchange.unended:
                    self._engine.abort(job.future)
        finally:
            self._admitted -= choices

    def _start(self, body: Body) -> Exchange:
        """In a worker thread. It submits too, since in a burst the event loop would first read all other requests."""
        exchange = plan(self._intake, body)
        try:
            self._engine.submit(exchange.jobs)
        except RuntimeError as error:
            raise ApiError(503, str(error)) from None
        return exchange

    def _wake(self) -> None:
        """Any thread may call it."""
        if self._events and not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                self._events.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._woken = False  # First, so that a step that ends meanwhile is not missed.
        ended: list[Job] = []
        generated = 0
        for job, exchange in self._exchanges.items():
            if isinstance(job, Stream):
                while not job.deltas.empty():
                    if (delta := job.deltas.get()) is None:
                        ended.append(job)
                    else:
                        exchange.add(job, delta)
                        generated += len(delta.token_ids)
            elif job.future.done():
                ended.append(job)
        self.metrics.generated_tokens.inc(generated)
        for error in {job.future.exception() for job in ended} - {None}:
            logger.error("The engine failed", exc_info=error)
        for job in ended:
            exchange = self._exchanges.pop(job)
            exchange.end(job)
            if not exchange.unended:
                self.metrics.record(exchange)

    def _load(self) -> tuple[int, int]:
        """How many sequences run, and how many wait."""
        slots = [each.slot for job in self._exchanges for each in job.requests if each.finish_reason is None]
        running = sum(slot >= 0 for slot in slots)
        return running, len(slots) - running
