"""The one way for tests and benchmarks to reach an engine's private state, so that only this file follows it."""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from unittest import mock

from transom.engine import core, in_jit
from transom.engine.api.messages import Command
from transom.engine.runner import memory
from transom.engine.runner.compilation import key, policy
from transom.engine.runner.compilation.disk_cache import DiskCache
from transom.engine.runner.packing import buckets
from transom.engine.runner.programs import Programs
from transom.engine.scheduling.admission import Admission
from transom.pallas_kernels import topk
from transom.pallas_kernels.attention import tune


def _view(path):
    """Returns a property that reads and writes the attribute at a dotted `path` from the `LLM`."""
    owner, _, name = f"llm.{path}".rpartition(".")
    find_owner = operator.attrgetter(owner)
    return property(
        lambda probe: getattr(find_owner(probe), name), lambda probe, value: setattr(find_owner(probe), name, value)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Command):
    """A command that runs any function in the engine's thread, once `allow_calls` has prepared the core."""

    work: Callable


def allow_calls(engine_core):
    def execute(command):
        return command.work() if isinstance(command, Call) else core.EngineCore._execute(engine_core, command)

    engine_core._execute = execute


def count_wakeups(async_engine):
    """Returns a list that grows by one whenever the engine wakes a server's event loop."""
    wakeups, dispatch = [], async_engine._dispatch
    async_engine._dispatch = lambda: wakeups.append(dispatch())
    return wakeups


class Probe:
    """A view of the parts of an `LLM`."""

    input_processor = _view("engine.input_processor")
    generation_config = _view("engine.generation_config")
    layout = _view("engine.step_config.layout")
    limits = _view("engine.limits")

    core = _view("engine.core")
    client = _view("_client")
    thread = _view("engine.core._thread")
    scheduler = _view("engine.core._scheduler")
    waiting = _view("engine.core._scheduler._waiting")

    runner = _view("engine.core._runner")
    model = _view("engine.core._runner.model")
    weights = _view("engine.core._runner._weights")
    buffers = _view("engine.core._runner._buffers")  # The KV cache and the decode state.
    buckets_run = _view("engine.core._runner._has_run")
    compiler = _view("engine.core._runner._compiler")
    step_config = _view("engine.core._runner._config")

    def __init__(self, llm):
        self.llm = llm

    @property
    def pending_aborts(self):
        return [item for item in self.core._inbox.copy() if isinstance(item, core._Abort)]

    def run_alone(self, work):
        """Runs `work` in the engine's thread, after earlier requests and before later ones."""
        allow_calls(self.core)
        return self.client.call(Call(work=work))

    @property
    def runners(self):
        """One for each replica."""
        return [each._runner for each in self.llm.engine.replicas]

    @property
    def buckets(self):
        return self.runners[0]._buckets

    @buckets.setter
    def buckets(self, buckets):
        for runner in self.runners:
            runner._buckets = buckets

    def limit_chunks(self, tokens):
        """Lowers the budget of tokens for the scheduler alone, so that tests share compiled steps."""
        self.scheduler._limits = dataclasses.replace(self.limits, max_num_batched_tokens=tokens)

    def around_launch(self, wrapper):
        """Calls `wrapper(launch, batch)` in place of each launch."""
        launch = self.runner.launch
        self.runner.launch = lambda batch: wrapper(launch, batch)

    def cached_pages(self, group):
        return list(self.scheduler.kv_manager.prefixes._pages[group].values())

    def around_programs(self, wrapper):
        """Calls `wrapper(name, program, *arguments)` in place of each program. The result undoes that."""
        compiler = self.compiler
        get = compiler.get
        compiler.get = lambda name: functools.partial(wrapper, name, get(name))
        return lambda: delattr(compiler, "get")

    def traced_step(self, bucket, config):
        """Traces a step as if the engine had another `StepConfig`, such as one for a GPU."""
        programs = self.compiler.programs
        return Programs(dataclasses.replace(programs.blueprint, config=config), programs.devices).trace(bucket)


@contextlib.contextmanager
def building_as_on_a_gpu(*, workers, background=True):
    """Lets engines that are made in the block lower steps in worker processes, and compile while they run."""
    platforms = {"cpu", "gpu"} if background else set()
    with mock.patch.multiple(policy, _WORKERS={"cpu": workers, "gpu": workers}, _BACKGROUND_PLATFORMS=platforms):
        yield


def near_columns(count):
    """Sets how many columns of a page table go with every call, for engines that are made and run in the block."""
    return mock.patch.multiple(buckets, _NEAR_ENTRIES=0, _NEAR_COLUMNS=count)


def unrolling_searches(*platforms):
    """Names where the sampler's search is unrolled, for steps that are traced in the block."""
    return mock.patch.object(topk, "_UNROLLING_PLATFORMS", set(platforms))


_loaded = collections.OrderedDict()


def share_loaded_programs(monkeypatch):
    """Keeps the latest executables in memory, so that equal engines need not each load them from the compile cache."""
    load, save = DiskCache.load, DiskCache.save

    def remember(cache, name, compiled):
        if compiled is not None:
            _loaded.pop((cache._folder, name), None)
            _loaded[cache._folder, name] = compiled
            if len(_loaded) > 40:
                _loaded.popitem(last=False)
        return compiled

    def recall(cache, name):
        return remember(cache, name, _loaded.get((cache._folder, name)) or load(cache, name))

    monkeypatch.setattr(DiskCache, "load", recall)
    monkeypatch.setattr(
        DiskCache, "save", lambda cache, name, compiled: save(cache, name, remember(cache, name, compiled))
    )


def disguise_environment(monkeypatch, **facts):
    """Replaces what the compile cache's key knows of `gpu_libraries` or of the `host_processor`."""
    for name, value in facts.items():
        monkeypatch.setattr(key, f"_{name}", lambda value=value: value)


def read_source_from(monkeypatch, folder):
    """Has the compile cache's key take Transom's source from another folder, as if it had been imported from there."""
    monkeypatch.setattr(key, "_PACKAGE", folder)
    monkeypatch.setattr(key, "IMPORTED_SOURCE", key.source_digest())


@contextlib.contextmanager
def steps_per_call(*, decode=None, rounds=None):
    """Sets how many decode steps or rounds of speculation one call runs, for engines that are made in the block."""
    with contextlib.ExitStack() as patches:
        for table, count in ((memory._DECODE_STEPS, decode), (memory._ROUNDS, rounds)):
            if count is not None:
                patches.enter_context(mock.patch.dict(table, cpu=count, gpu=count))
        yield


def mixed_steps():
    """Lets engines that are made in the block draft in steps that also prefill, as they do on a GPU."""
    return mock.patch.dict(memory._MIXED_SEQS, cpu=memory._MIXED_SEQS["gpu"])


def admitting_whatever_fits_now():
    """Makes engines leave no room for answers to grow, so that they preempt. Use it in `with`, or as a decorator."""
    return mock.patch.object(Admission, "_book", mock.Mock(return_value=True))  # Given, it is no argument of a test.


def prefill_tokens_in_jit(monkeypatch, tokens):
    """Sets how many prompt tokens a step of `transom.generate` takes."""
    monkeypatch.setattr(in_jit, "_PREFILL_TOKENS", tokens)


def page_sets_for_tuning(monkeypatch, count):
    """Sets the most sets of pages that the attention tuner allocates."""
    monkeypatch.setattr(tune, "MAX_SETS", count)


def side_files(model):
    return model._side_files


def change_side_files(model, changes):
    model._side_files = model._side_files.updated(changes)
