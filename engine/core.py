"""`EngineCore`: the loop that schedules, launches and reads steps, behind a surface of plain messages.

One thread runs the loop, for as long as there is work. A turn of the loop launches one call on the device, and then
reads the call before it.
"""

import atexit
import collections
import contextlib
import logging
import threading
import time
import weakref
from collections import abc
from typing import NamedTuple

from transom.engine.api import messages
from transom.engine.api.forks import check_not_forked, is_forked
from transom.engine.api.outputs import NOT_FINITE
from transom.engine.frontend.beam_search import BeamSearchState
from transom.engine.frontend.multihost import AllGatherFunction
from transom.engine.frontend.requests import CompletionState, RequestState, ScoringState
from transom.engine.request_tracker import RequestTracker
from transom.engine.runner.launch import Launch
from transom.engine.runner.model_runner import ModelRunner
from transom.engine.scheduling.scheduler import Scheduler
from transom.engine.scheduling.sequence import Sequence
from transom.engine.text.tokenizer import Tokenizer
from transom.models.checkpoint.digest import weights_digest

logger = logging.getLogger("transom")

_PAUSED_POLL_SECONDS = 0.02  # An abort takes no lock, so it cannot wake a paused engine's thread.

_cores: weakref.WeakSet["EngineCore"] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class _Submission(NamedTuple):
    """The requests of one `add`, or one command, by id. They are taken together, so that they start together."""

    client: int
    work: abc.Mapping[int, RequestState | messages.Command]


class _Abort(NamedTuple):
    ids: list[int] | None  # None stands for every request.


class _Close(messages.Command):
    """Frees the KV cache and the weights for good. It follows an abort of every request, so it never waits for one."""

    def overtakes(self, *, paused: bool) -> bool:
        return False


class EngineCore:
    """Runs requests by continuous batching. Any thread may call it.

    Only its own thread touches the scheduler and the runner. So a caller's thread-local JAX settings, such as a mesh,
    neither reach a step nor recompile it.
    """

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, tokenizer: Tokenizer | None, all_gather: AllGatherFunction
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._tokenizer = tokenizer
        self.after_turn: abc.Callable[[], None] = lambda: None  # The thread calls it before it looks for more work.
        self._all_gather = all_gather
        self._inbox: collections.deque[_Submission | _Abort] = collections.deque()
        self._submitted = threading.Event()  # A paused engine's thread waits for it.

        self._lock = threading.Lock()  # Guards changes to the next four.
        self._thread: threading.Thread | None = None
        self._closed = False
        self._num_queued = 0  # Sequences that were added, and that the scheduler does not have yet.
        self._receivers: list[messages.Receiver] = [lambda outputs: None]  # Client 0 is the core itself.

        # Work stays in the backlog while a command ahead of it waits for the running requests.
        self._backlog: collections.OrderedDict[int, RequestState | messages.Command] = collections.OrderedDict()
        self._overtaking: collections.OrderedDict[int, messages.Command] = collections.OrderedDict()
        self._paused = False
        self._clients: dict[int, int] = {}  # The client of each unfinished request and command.
        self._tracker = RequestTracker(scheduler)
        self._unread: Launch | None = None
        self._progressed_at = 0.0  # When a step was last read, or work came to an idle engine.
        self._failure: str | None = None
        _cores.add(self)

    def outputs(self, receiver: messages.Receiver) -> int:
        """Subscribes a new client to the outputs of its own requests and commands, and returns its number.

        The engine's thread calls `receiver` with all of a step's outputs at once, so it must be quick.
        """
        with self._lock:
            self._receivers.append(receiver)
            return len(self._receivers) - 1

    def add(self, client: int, requests: abc.Sequence[messages.Request]) -> None:
        """Queues all of `requests`, or raises and queues none."""
        states = {request.id: self._new_state(request) for request in requests}
        self._submit(_Submission(client, states), sum(len(state.sequences) for state in states.values()))

    def control(self, client: int, command: messages.Command) -> None:
        """Queues a command, which waits for earlier requests and holds later ones back, unless it overtakes them."""
        self._submit(_Submission(client, {command.id: command}), 0)

    def abort(self, ids: abc.Iterable[int]) -> None:
        """Ends requests at the next turn, and withdraws commands that have not begun. Finished ones are ignored.

        It takes no lock, so a finaliser may call it.
        """
        if not self._closed:
            self._inbox.append(_Abort(list(ids)))

    def load(self) -> messages.Load:
        """Returns the present counts, without waiting for the engine's thread."""
        scheduler = self._scheduler
        policy = scheduler.speculation
        is_stepping = self._thread is not None and not self._paused
        return messages.Load(
            running=scheduler.num_running,
            waiting=scheduler.num_waiting + self._num_queued,
            pages_in_use=scheduler.kv_manager.pages_in_use,
            peak_pages=scheduler.peak_pages,
            preemptions=scheduler.preemptions,
            recomputed_tokens=scheduler.recomputed_tokens,
            drafted_tokens=policy.drafted if policy else 0,
            accepted_tokens=policy.accepted if policy else 0,
            draft_rounds=policy.rounds if policy else 0,
            weight_version=self._runner.weight_version,
            paused=self._paused,
            closed=self._closed,
            failure=self._failure,
            seconds_without_step=time.perf_counter() - self._progressed_at if is_stepping else 0.0,
        )

    def in_engine_thread(self) -> bool:
        """Returns whether the caller runs in the engine's thread, where waiting for an output would deadlock."""
        return threading.current_thread() is self._thread

    def close(self) -> None:
        """Aborts every request, frees the KV cache and the weights, and waits for the engine's thread to end."""
        if is_forked():  # The engine is the parent's, and its lock may have been held during the fork.
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                command = _Close()
                self._inbox.extend([_Abort(None), _Submission(0, {command.id: command})])
                self._wake()
            thread = self._thread
        self._runner.stop_warming_up()
        if thread is not None:
            thread.join()

    def _new_state(self, request: messages.Request) -> RequestState:
        """Builds a request's sequences. This copies prompts, so it runs in the caller's thread."""
        if isinstance(request, messages.CompletionRequest):
            return CompletionState(request, self._tokenizer)
        if isinstance(request, messages.BeamSearchRequest):
            return BeamSearchState(request, self._tokenizer)
        if isinstance(request, messages.ScoringRequest):
            return ScoringState(request)
        raise TypeError(f"{type(request).__name__} is not a request that the engine runs")

    def _submit(self, submission: _Submission, num_sequences: int) -> None:
        check_not_forked()
        with self._lock:
            if self._closed:
                raise RuntimeError("this LLM is closed")
            self._num_queued += num_sequences
            self._inbox.append(submission)
            self._wake()

    def _wake(self) -> None:
        """Starts the engine's thread unless it is running. The caller holds the lock."""
        self._submitted.set()
        if self._thread is None or not self._thread.is_alive():
            self._progressed_at = time.perf_counter()
            self._thread = threading.Thread(target=self._run, name="transom-engine", daemon=True)
            self._thread.start()
            _threads.add(self._thread)

    # Everything below runs in the engine's thread.

    def _run(self) -> None:
        while True:
            self._turn_and_recover()
            with self._lock:
                if not self._has_work():
                    self._thread = None
                    return
            if self._paused:
                self._submitted.wait(_PAUSED_POLL_SECONDS)
                self._submitted.clear()

    def _turn_and_recover(self) -> None:
        try:
            self._turn()
        except BaseException as error:  # The block table and the KV cache are donated, so either may be gone.
            self._failure = f"the engine's last step failed with {type(error).__name__}"
            self._unread = None
            with contextlib.suppress(Exception):  # A device in trouble must not keep the clients from hearing.
                self._scheduler.reset()
                self._runner.free_kv_cache()
            self._tracker.fail_all(error)
            self._deliver()
        self.after_turn()

    def _has_work(self) -> bool:
        return bool(self._inbox or self._overtaking or self._backlog or self._scheduler.busy)

    def _turn(self) -> None:
        """Launches call n + 1 and then reads call n, so that the device does not wait for the host."""
        self._take_inbox()
        self._run_overtaking()
        self._start_backlog()
        self._deliver()
        if self._paused:
            return
        previous = self._unread
        # One new shape is often followed by another, and results should not wait for that one to compile.
        batch = None if previous and previous.first_run else self._scheduler.schedule()
        self._unread = self._runner.launch(batch) if batch else None
        if previous and batch and previous.batch.is_one_decode_step and batch.is_one_decode_step:
            self._scheduler.streams.record_launch(late=previous.has_ended())
        if previous:
            self._read(previous)
        if self._unread and self._unread.batch.redrawn:  # The masks are computed while the forward pass runs.
            self._unread = self._runner.redraw(self._unread, self._tracker.masks(self._unread.batch))
            self._deliver()

    def _read(self, launch: Launch) -> None:
        """Waits for a call's samples, and passes them through the scheduler and the requests to the clients."""
        samples = launch.read()
        self._progressed_at = time.perf_counter()
        if policy := self._scheduler.speculation:
            delayed = launch.first_run or (self._unread is not None and self._unread.first_run)
            policy.record_call(launch.batch, samples, launch.drafted, atypical=delayed or launch.padded)
        advanced = self._scheduler.record(launch.batch, samples)
        self._tracker.advance(advanced)
        finished = [each for each in advanced if each.finish_reason in ("stop", "length") and each.targets is None]
        self._runner.remember(finished)
        self._update_failure(advanced)
        self._deliver()

    def _update_failure(self, advanced: list[Sequence]) -> None:
        """Judges the engine's health by the sequences that a step advanced.

        One that ended well or is past its first token shows that the engine works. A first token alone
        does not, since it may be that only decode steps fail.
        """
        for sequence in advanced:
            if sequence.finish_reason == "error":
                self._failure = NOT_FINITE
            elif sequence.finish_reason is not None or len(sequence.samples) > 1:
                self._failure = None
                return

    def _take_inbox(self) -> None:
        """Queues submissions and carries out aborts, in the order in which they came."""
        for _ in range(len(self._inbox)):
            item = self._inbox.popleft()
            if isinstance(item, _Abort):
                self._abort(item.ids)
                continue
            for key, work in item.work.items():
                self._clients[key] = item.client
                if isinstance(work, messages.Command) and work.overtakes(paused=self._paused):
                    self._overtaking[key] = work
                else:
                    self._backlog[key] = work

    def _abort(self, ids: list[int] | None) -> None:
        if ids is None:
            queued = {**self._backlog, **self._overtaking}
            ids = [key for key in self._clients if not isinstance(queued.get(key), messages.Command)]
        for key in ids:
            work = self._backlog.pop(key, None) or self._overtaking.pop(key, None)
            if isinstance(work, messages.Command):
                self._tracker.outputs.append(messages.Finished(key, error=RuntimeError("the command was withdrawn")))
                continue
            if work is not None:  # It ends as a running request does, with an empty answer.
                self._start(key, work)
            self._tracker.abort(key)

    def _run_overtaking(self) -> None:
        """Runs the commands that do not wait for requests, in order."""
        while self._overtaking:
            key, command = next(iter(self._overtaking.items()))
            # A launched call keeps the weights that it was given, so an update need not wait for it.
            if self._unread is not None and not isinstance(command, messages.Update):
                unread, self._unread = self._unread, None
                self._read(unread)
            del self._overtaking[key]
            self._run_command(key, command)

    def _start_backlog(self) -> None:
        """Starts requests and runs commands in order, until a command has to wait for running requests."""
        while self._backlog:
            key, work = next(iter(self._backlog.items()))
            if isinstance(work, messages.Command) and self._scheduler.busy:
                return
            del self._backlog[key]
            if isinstance(work, RequestState):
                self._start(key, work)
            else:
                self._run_command(key, work)

    def _run_command(self, key: int, command: messages.Command) -> None:
        self._deliver()  # A command may take minutes.
        try:
            self._tracker.outputs.append(messages.Finished(key, self._execute(command)))
        except BaseException as error:
            self._tracker.outputs.append(messages.Finished(key, error=error))
        self._take_inbox()  # Meanwhile, the next command may have been withdrawn.

    def _start(self, request_id: int, state: RequestState) -> None:
        with self._lock:
            self._num_queued -= len(state.sequences)
        try:
            for sequence in state.sequences[:1]:  # Its adapter may have been unloaded since the request was made.
                self._runner.loras.check(sequence.params.lora)
        except ValueError as error:
            self._tracker.outputs.append(messages.Finished(request_id, error=error))
        else:
            self._tracker.start(request_id, state)

    def _execute(self, command: messages.Command) -> object:
        match command:
            case messages.UpdateWeights():
                self._runner.set_weights(command.arrays, block=command.wait)
                self._runner.weight_version = max(self._runner.weight_version, command.least_version)
                self._scheduler.retire_pages()
                return self._runner.weight_version
            case messages.UpdateProposer():
                self._runner.set_proposer(command.proposer)
                self._scheduler.retire_pages()
            case messages.LoadLoRA():
                self._load_lora(command)
            case messages.UnloadLoRA():
                self._unload_lora(command.name)
            case messages.Pause():
                self._paused = True
            case messages.Resume():
                self._resume()
            case messages.Sleep():
                self._drop_kv_cache()
                if command.drop_weights:
                    self._runner.drop_weights()
            case messages.WarmUp():
                self._warm_up(command)
            case messages.GetModel():
                return self._runner.model
            case messages.GetWeightsDigest():
                return weights_digest(self._runner.model)
            case messages.AllGather():
                return self._all_gather(command.numbers)
            case _Close():
                self._runner.close()
            case _:
                raise TypeError(f"{type(command).__name__} is not a command that the engine runs")
        return None

    def _load_lora(self, command: messages.LoadLoRA) -> None:
        loras = self._runner.loras
        self._runner.set_lora(loras.id_for(command.name), command.leaves)
        if command.name in loras.names:
            self._runner.weight_version += 1
            self._scheduler.retire_pages()
        loras.add(command.name)

    def _unload_lora(self, name: str) -> None:
        self._runner.loras.check(name)
        if any(sequence.params.lora == name for sequence in self._scheduler.sequences()):
            raise RuntimeError(f"a paused request still uses the adapter {name!r}: resume or abort it first")
        self._runner.loras.remove(name)
        self._scheduler.retire_pages()  # Pages are keyed by the name, which another adapter may get.

    def _resume(self) -> None:
        """Ends a pause. If the next step would fail every request, it raises instead, and they stay paused."""
        if self._paused and (self._scheduler.busy or self._backlog):
            self._runner.wake()
        self._paused = False
        self._progressed_at = time.perf_counter()

    def _warm_up(self, command: messages.WarmUp) -> None:
        try:
            if self._runner.warm_up_needs_memory:
                self._drop_kv_cache(keep_compiling=True)
            self._scheduler.kv_manager.flush()
            self._runner.warm_up(lazy_on_cpu=command.lazy_on_cpu)
        except BaseException:
            self._drop_kv_cache()
            raise

    def _drop_kv_cache(self, *, keep_compiling: bool = False) -> None:
        """Frees the KV cache while no call is unread. Sequences keep their tokens, and will compute them again."""
        self._scheduler.preempt_all()
        self._runner.free_kv_cache(keep_compiling=keep_compiling)

    def _deliver(self) -> None:
        """Hands each client its new outputs, in one call."""
        by_client = collections.defaultdict(list)
        for output in self._tracker.outputs:
            by_client[self._clients[output.id]].append(output)
            if isinstance(output, messages.Finished):
                del self._clients[output.id]
        self._tracker.outputs.clear()
        for client, outputs in by_client.items():
            try:
                self._receivers[client](outputs)
            except BaseException:  # One client's fault is no reason to drop the others' requests.
                logger.exception("A client of the engine failed to take its outputs")


@atexit.register
def _close_all() -> None:
    """Stops every engine's thread, since one that is inside JAX while the interpreter shuts down would crash it."""
    for core in list(_cores):
        if core._thread is not None:
            core.close()
    for thread in list(_threads):  # One that held the last reference to its engine may still be freeing the arrays.
        thread.join()
