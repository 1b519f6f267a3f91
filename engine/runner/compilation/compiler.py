"""`Compiler`, which builds and owns one engine's executables."""

import atexit
import concurrent.futures
import contextlib
import itertools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src.config import persistent_cache_min_compile_time_secs
from jax._src.interpreters.pxla import _dce_jaxpr
from tqdm.auto import tqdm

from transom.engine.api.forks import is_forked
from transom.engine.runner.compilation import key
from transom.engine.runner.compilation.disk_cache import DiskCache
from transom.engine.runner.compilation.gate import Gate, Ticket
from transom.engine.runner.compilation.policy import compiler_options, worker_count
from transom.engine.runner.compilation.workers import WorkerError, Workers
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.runner.packing.redraws import Redraw
from transom.engine.runner.programs import ProgramName, Programs

logger = logging.getLogger("transom")

# Threads that trace together race for JAX's caches, so that the text of their programs would vary from run to run.
_tracing = threading.Lock()
_compilers: weakref.WeakSet["Compiler"] = weakref.WeakSet()


class _Job(NamedTuple):
    ticket: Ticket
    thread: threading.Thread
    result: concurrent.futures.Future[jax.stages.Compiled]

    @property
    def failed(self) -> bool:
        return self.result.done() and self.result.exception() is not None


class Compiler:
    """Builds programs, each in a thread of its own: from the cache on disk, or else by lowering and compiling it.

    A program that someone waits for is built at once. The others compile `background` at a time, which starts at 0.
    One thread at a time may call it, but any may `cancel` or `close`.

    With a `leader`, the compiler of another replica with the same blueprint, it loads what that one has stored.
    """

    def __init__(self, programs: Programs, leader: "Compiler | None" = None) -> None:
        self.programs = programs
        self._leader = leader
        self._stored_as: dict[ProgramName, str] = {}
        self._starting = threading.Lock()  # Followers start jobs too.
        self._jobs: dict[ProgramName, _Job] = {}
        self._ranks = itertools.count(1)
        self._cancelled = False
        devices = programs.devices
        programs.blueprint.config.target.import_kernels()
        self._cache = DiskCache.open(devices)
        try:
            pickled = key.canonical_pickle(programs.blueprint)
        except key.UnkeyableError as error:
            logger.info("Every start will trace this model's steps: %s", error)
            pickled = None
        self._blueprint_digest = pickled and key.digest(pickled)
        count = 0 if leader and leader._cache else worker_count(devices)
        self._workers = Workers(pickled) if pickled and count else None
        self._lowering = Gate(count if self._workers else 1)
        self._compiling = Gate(0)
        _compilers.add(self)

    @property
    def has_workers(self) -> bool:
        """Whether steps are lowered in other processes, so that building them does not hold the GIL."""
        return self._workers is not None

    @property
    def background(self) -> int:
        return self._compiling.width

    @background.setter
    def background(self, count: int) -> None:
        self._compiling.resize(count)

    def is_ready(self, name: ProgramName) -> bool:
        job = self._jobs.get(name)
        return job is not None and job.result.done() and not job.failed

    def is_stored(self, name: ProgramName) -> bool:
        """Returns whether the cache on disk has an entry that would spare a program its tracing."""
        if self._leader:
            return self._leader.is_stored(name)
        if not (self._cache and self._blueprint_digest):
            return False
        return key.digest(key.environment_digest(self.programs.devices), self._blueprint_digest, name) in self._cache

    def has_failed(self, name: ProgramName) -> bool:
        return name in self._jobs and self._jobs[name].failed

    def prefetch(self, names: Iterable[ProgramName], *, urgent: bool = False) -> None:
        """Starts to build programs, after those that were asked for before, or at once if they are `urgent`."""
        # The processes of a mesh tune each program together, so they must compile one at a time and in one order.
        if self.programs.devices.spans_processes:
            return
        for name in names:
            if urgent or name not in self._jobs:
                self._job(name).ticket.urgent = urgent
        self._wake()

    def promote(self, name: ProgramName) -> None:
        """Makes a program the next to be built in the background."""
        ticket = self._job(name).ticket
        if ticket.rank > 0:
            ticket.rank = -next(self._ranks)
            self._wake()

    def get(self, name: ProgramName) -> jax.stages.Compiled:
        """Returns a program's executable, and waits for it if need be. One that has failed is tried again."""
        if not self.is_ready(name):
            self._job(name).ticket.urgent = True
            self._wake()
            self._wait([name])
        job = self._jobs[name]
        if job.failed:  # The exception's traceback will hold our caller, whose engine must still be able to die.
            del self._jobs[name]
        return job.result.result()

    def get_all(self, names: Sequence[ProgramName]) -> list[jax.stages.Compiled]:
        """Returns the executables of programs that are urgent already, or that `background` leaves room for."""
        self.prefetch(names)
        self._wait([name for name in names if name in self._jobs])
        if self._cancelled:
            raise RuntimeError("this LLM is closed")
        return [self.get(name) for name in names]

    def pause(self) -> None:
        """Sets `background` to 0, and waits for the compilations under way, since autotuning uses the GPU's memory."""
        self._compiling.drain()

    def cancel(self) -> None:
        """Abandons the programs that are neither urgent nor being compiled, without waiting."""
        if is_forked():  # The threads and the workers are the parent's.
            return
        self._cancelled = True
        self._lowering.close()
        self._compiling.close()
        if self._workers:
            self._workers.close()

    def close(self) -> None:
        """Cancels, waits for what XLA is compiling, which still reaches the cache, and frees the executables."""
        if is_forked():
            return
        jobs = list(self._jobs.values())
        for job in jobs:
            job.ticket.urgent = False
        self.cancel()
        for job in jobs:
            job.thread.join()
        self._jobs = {}

    def _wake(self) -> None:
        self._lowering.wake()
        self._compiling.wake()

    def _job(self, name: ProgramName) -> _Job:
        """Returns the job that builds a program, and starts one if there is none or the last has failed."""
        with self._starting:
            return self._job_or_new(name)

    def _job_or_new(self, name: ProgramName) -> _Job:
        if name in self._jobs and not self._jobs[name].failed:
            return self._jobs[name]
        ticket = Ticket(next(self._ranks))
        result: concurrent.futures.Future[jax.stages.Compiled] = concurrent.futures.Future()

        def run() -> None:
            try:
                with jax.default_device(self.programs.devices.local):
                    compiled = self._build(name, ticket)
                logger.debug("Built %s", name)
                result.set_result(compiled)
            except BaseException as error:
                result.set_exception(error)

        # A daemon, or the interpreter would build every program before it exits. `_close_all` joins it instead.
        thread = threading.Thread(target=run, name="transom-compiler", daemon=True)
        thread.start()
        self._jobs[name] = _Job(ticket, thread, result)
        return self._jobs[name]

    def _wait(self, names: Sequence[ProgramName]) -> None:
        """Waits for programs, with a progress bar on a terminal if that takes a while."""
        pending = {self._jobs[name].result for name in names}
        style: dict[str, Any] = {"delay": 1, "miniters": 0, "leave": False, "disable": None}
        with tqdm(total=len(pending), desc="Compiling", unit="program", **style) as bar:
            while pending:
                done, pending = concurrent.futures.wait(pending, timeout=0.5)
                bar.update(len(done))

    # Everything below runs in a program's own thread.

    def _build(self, name: ProgramName, ticket: Ticket) -> jax.stages.Compiled:
        return self._from_leader(name, ticket) or self._build_here(name, ticket)

    def _from_leader(self, name: ProgramName, ticket: Ticket) -> jax.stages.Compiled | None:
        leader = self._leader
        if leader is None or leader._cache is None:
            return None
        with self._compiling.passing(ticket):
            if not leader._cancelled:
                job = leader._job(name)
                job.ticket.urgent = True
                leader._wake()
                concurrent.futures.wait([job.result])
            stored_as = leader._stored_as.get(name)
            return leader._cache.load_onto(stored_as, self.programs.devices) if stored_as else None

    def _build_here(self, name: ProgramName, ticket: Ticket) -> jax.stages.Compiled:
        cache = self._cache
        environment = key.environment_digest(self.programs.devices)
        cache_key = self._stored_as[name] = key.digest(environment, self._blueprint_digest, name)
        if cache and self._blueprint_digest and (compiled := cache.load(cache_key)):
            return compiled
        lowered = self._lower(name, ticket)
        logger.debug("Lowered %s", name)
        if cache and not self._blueprint_digest:
            cache_key = self._stored_as[name] = key.digest(environment, key.text_digest(lowered))
            if compiled := cache.load(cache_key):
                return compiled
        with self._compiling.passing(ticket):
            logger.info("Compiling %s", name)
            # An executable from JAX's own cache is serialised without its kernels, so none that we may store enters it.
            spans_processes = self.programs.devices.spans_processes
            options = compiler_options(self.programs.blueprint, name)
            with contextlib.nullcontext() if spans_processes else persistent_cache_min_compile_time_secs(math.inf):
                compiled = cache.compile(lowered, options) if cache else lowered.compile(options)
        # If anything has changed meanwhile, even a kernel that was imported late, the key may not describe the program.
        is_unchanged = environment == key.environment_digest(self.programs.devices)
        if cache and is_unchanged and key.source_digest() == key.IMPORTED_SOURCE:
            cache.save(cache_key, compiled)
        return compiled

    def _lower(self, name: ProgramName, ticket: Ticket) -> jax.stages.Lowered:
        is_worth_a_worker = isinstance(name, Bucket | Redraw)
        try:
            with self._lowering.passing(ticket):
                return self._lower_here(name, ticket, self._from_worker(name) if is_worth_a_worker else None)
        finally:
            if self._workers and self._lowering.is_idle:
                self._workers.end_idle()

    def _from_worker(self, name: ProgramName) -> Callable[..., Any] | None:
        try:
            return self._workers.lower(name) if self._workers else None
        except WorkerError as error:  # If the fault is the step's own, it shows again when it is lowered here.
            logger.info("A worker process did not lower %s: %s", name, error)
            return None

    def _lower_here(
        self, name: ProgramName, ticket: Ticket, exported: Callable[..., Any] | None = None
    ) -> jax.stages.Lowered:
        with _tracing:
            if self._cancelled and not ticket.urgent:
                raise concurrent.futures.CancelledError
            lowered = self.programs.trace(name, exported).lower()
            # From JAX 0.11 on, an entry of this weak cache holds its own key, and through that the executable.
            _dce_jaxpr.cache_clear()
            return lowered


@atexit.register
def _close_all() -> None:
    """Joins every compiler's threads, since one that is inside JAX while the interpreter shuts down would crash it."""
    for compiler in list(_compilers):
        compiler.close()
