"""Programs are built behind the work."""

import gc
import re
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import transom
from tests.engine.cli.test_main import MODEL
from tests.engine.forward.test_step_lowering import HOPPER, SIZES
from tests.support.probe import Probe, building_as_on_a_gpu
from tests.support.shapes import few_shapes, lowered_by
from tests.support.tiny import Tiny, params, random_prompts
from transom.engine.api.config import AttentionOptions, StepKind
from transom.engine.api.messages import WarmUp
from transom.engine.build import plan_step
from transom.engine.runner.compilation import key
from transom.engine.runner.compilation.disk_cache import DiskCache
from transom.engine.runner.compilation.workers import Workers
from transom.engine.runner.devices import Devices
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.runner.programs import Blueprint, Programs
from transom.pallas_kernels.target import has_mosaic

FEW = {"max_num_seqs": 2, "max_num_batched_tokens": 16}


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_building():
    return any(thread.name == "transom-compiler" for thread in threading.enumerate())


@pytest.fixture
def engine(llama, monkeypatch):
    """An engine that compiles in the background. Only its largest programs are ready, and XLA waits for `release`."""
    with building_as_on_a_gpu(workers=0):
        llm = llama.llm(**FEW)
        probe = Probe(llm)
        probe.compiler.get_all(probe.compiler.programs.stand_ins)
        probe.release, probe.decoded, compile = threading.Event(), [], DiskCache.compile

        def note(name, program, *arguments):
            if isinstance(name, Bucket) and name.kind is StepKind.DECODE:
                probe.decoded.append(name.seqs)
            return program(*arguments)

        probe.around_programs(note)
        monkeypatch.setattr(DiskCache, "compile", lambda *args: probe.release.wait(300) and compile(*args))
        yield probe
        probe.release.set()
        llm.close()


def test_a_batch_is_padded_until_its_own_program_is_ready(engine, llama):
    llama.check(engine.llm.generate(random_prompts(5), params(4, seed=None)))
    assert engine.decoded == [2, 2, 2]
    engine.release.set()
    until(lambda: not is_building())
    llama.check(engine.llm.generate(random_prompts(5, seed=1), params(2, seed=None)))
    assert engine.decoded[3:] == [1]


@pytest.mark.parametrize(
    "settings", [{"seed": 1}, pytest.param({"seed": None, "temperature": 0}, marks=pytest.mark.slow)]
)
def test_a_repeatable_request_waits_for_its_own_program(engine, settings):
    future = engine.llm.submit(random_prompts(5)[0], params(3, **settings))
    until(is_building)
    engine.release.set()
    future.result()
    assert engine.decoded == [1, 1]


@pytest.mark.slow
def test_sleep_waits_for_the_compiler_and_stops_it_until_the_next_request(engine, caplog):
    with caplog.at_level("INFO", "transom"):
        engine.llm.generate(random_prompts(5), params(2, seed=None))
        until(lambda: "Compiling 1 temperature-only decode" in caplog.text)
    sleeping = threading.Thread(target=engine.llm.sleep)
    sleeping.start()
    until(lambda: engine.compiler.background == 0)
    assert sleeping.is_alive()
    engine.release.set()
    sleeping.join()
    engine.llm.generate(random_prompts(5), params(1))
    assert engine.compiler.background > 0


@pytest.mark.slow
def test_a_program_that_failed_in_the_background_is_tried_again_and_its_error_shows(engine, llama, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(DiskCache, "compile", fail)
        smallest = next(bucket for bucket in engine.buckets if bucket.kind is StepKind.DECODE)
        engine.compiler.promote(smallest)
        until(lambda: engine.compiler.has_failed(smallest))
        with pytest.raises(RuntimeError, match="out of memory"):
            engine.llm.generate(random_prompts(5), params(2, seed=None))
    engine.release.set()
    llama.check(engine.llm.generate(random_prompts(5), params(2, seed=None)))


def test_an_engine_whose_compilation_failed_can_die(llama, monkeypatch):
    llm = llama.llm()
    runner = weakref.ref(Probe(llm).runner)
    monkeypatch.setattr(DiskCache, "compile", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.score([1, 2, 3])
    del llm
    until(lambda: gc.collect() >= 0 and runner() is None)


def test_closing_ends_a_warmup_without_building_the_rest(llama, monkeypatch):
    llm, started, release, compile = llama.llm(**FEW), [], threading.Event(), DiskCache.compile
    monkeypatch.setattr(DiskCache, "compile", lambda *args: started.append(1) or (release.wait(300) and compile(*args)))
    monkeypatch.setattr("transom.engine.runner.model_runner.background_compilations", lambda *_: 1)
    with ThreadPoolExecutor() as threads:
        warming = threads.submit(llm.warmup)
        until(lambda: started)
        closing = threads.submit(llm.close)
        until(lambda: sum(thread.name == "transom-compiler" for thread in threading.enumerate()) == 1)
        release.set()
        closing.result()
    assert (len(started), str(warming.exception())) == (1, "this LLM is closed")


@pytest.mark.slow
def test_workers_lower_every_step_and_then_end(gemma, caplog, monkeypatch):
    started, popen = [], subprocess.Popen

    def start(*args, **options):
        started.append(popen(*args, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    with caplog.at_level("INFO", "transom"), building_as_on_a_gpu(workers=1), gemma.llm(**FEW) as llm:
        until(lambda: Probe(llm).runner.is_compiled)  # With no request, and no call of `warmup`.
        assert started
        assert all(worker.poll() is not None for worker in started)
        gemma.check(llm.generate(random_prompts(21, 3), params(12)))
    assert "did not lower" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no interpreter", "it exits", "other source"])
def test_without_a_sound_worker_a_step_is_lowered_here(llama, caplog, monkeypatch, fault):
    if fault == "other source":
        monkeypatch.setattr(key, "IMPORTED_SOURCE", "that of an earlier install")
    else:
        monkeypatch.setattr(sys, "executable", "/bin/false" if fault == "it exits" else "")
    with caplog.at_level("INFO", "transom"), building_as_on_a_gpu(workers=1, background=False):
        llama.check(llama.llm().generate(random_prompts(5), params(1)))
    assert "A worker process did not lower" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not has_mosaic(), reason="the Mosaic kernels need a newer JAX")
def test_a_worker_lowers_the_mosaic_kernels_without_a_gpu(tmp_path):
    config = SIZES | {"model_type": "llama", "sliding_window": None, "hidden_size": 512, "intermediate_size": 512}
    probe = Probe(
        transom.LLM(
            tmp_path,
            config=config,
            load_format="dummy",
            dtype="bfloat16",
            max_model_len=512,
            kv_cache_memory_bytes=2**25,
        )
    )
    modules = probe.runner.modules
    blueprint = Blueprint.of(modules, plan_step(*modules, HOPPER, AttentionOptions()), probe.limits)
    programs = Programs(blueprint, Devices(jax.devices()[0]))
    bucket = next(bucket for bucket in probe.buckets if bucket.kind is StepKind.DECODE)
    workers = Workers(key.canonical_pickle(blueprint))
    traces = programs.trace(bucket, workers.lower(bucket)), programs.trace(bucket)
    workers.close()
    there, here = (traced.lower(lowering_platforms=("cuda",)).as_text() for traced in traces)
    assert there.count("mosaic_gpu_v2") == here.count("mosaic_gpu_v2") > 2
    # The worker has only a CPU, whose matmuls are written differently.
    matmuls = [sorted(re.findall(r"dot_general.* : (.*)", text)) for text in (there, here)]
    assert matmuls[0] == matmuls[1] != []
    assert all(types.startswith("(tensor<1x") for types in matmuls[0])
    assert there.count("tf.aliasing_output") == here.count("tf.aliasing_output") > 0


@pytest.mark.gpu
def test_kernels_from_a_worker_and_then_from_the_cache_give_the_same_bits(tmp_path, caplog):
    tiny = Tiny.write(tmp_path / "model", "llama", std=0.02, head_dim=64, hidden_size=256, intermediate_size=384)
    options = {"dtype": "bfloat16", "page_size": 16, "kv_cache_memory_bytes": 2**24, "decode_steps": 8, **FEW}
    results = []

    def answer():
        with building_as_on_a_gpu(workers=1, background=False), few_shapes(tiny.llm(**options)) as llm:
            assert llm.stats()["attention_backend"] == "mosaic"
            results.append(llm.generate(random_prompts(5, 21), params(17)))

    with caplog.at_level("INFO", "transom"):
        assert "decode" in lowered_by(answer)
    assert "did not lower" not in caplog.text
    assert lowered_by(answer) == []
    tiny.check(results[0], atol=0.025)
    assert results[0] == results[1]


@pytest.mark.slow
def test_a_process_ends_without_building_the_rest(python, tmp_path):
    script = f"""
import transom
from tests.support.probe import Probe, building_as_on_a_gpu
with building_as_on_a_gpu(workers=1):
    llm = transom.LLM({str(MODEL)!r})
print(len(Probe(llm).buckets))
"""
    done = python("-c", script, env={"JAX_COMPILATION_CACHE_DIR": tmp_path}, path=[Path(__file__).parents[4]])
    assert (done.returncode, done.stderr) == (0, "")
    # A step takes about 100 KB, and any other program half of that. A slow start leaves time for the first few.
    steps = [entry for entry in (tmp_path / "transom").glob("*.xz") if entry.stat().st_size > 75_000]
    assert len(steps) < int(done.stdout) / 2


@pytest.mark.slow
def test_a_server_on_a_cpu_compiles_what_the_cache_lacks_and_loads_the_rest_when_needed(llama):
    def start():
        probe = Probe(few_shapes(llama.llm(**FEW)))
        probe.client.call(WarmUp(lazy_on_cpu=True))
        engines.append(probe)

    engines = []
    assert {"prefill", "decode", "score"} <= set(lowered_by(start))
    assert lowered_by(start) == []
    assert [probe.runner.is_compiled for probe in engines] == [True, False]
    assert lowered_by(lambda: llama.check(engines[1].llm.generate(random_prompts(5), params(2)))) == []
