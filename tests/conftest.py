import gc
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

# Several test processes may share the cores and a GPU.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tuning and optimising the code of tiny models would take most of the time. JAX 0.10 also has a quicker emitter.
if importlib.util.find_spec("jax_plugins"):
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
elif importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false")
else:
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    # Each warpgroup that the interpreter runs blocks one of XLA's threads, so too few of those deadlock.
    os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count(), 8)))

import jax
import pytest
from hypothesis import settings

from tests.support.probe import building_as_on_a_gpu, share_loaded_programs, unrolling_searches
from tests.support.processes import child_env
from transom.pallas_kernels.target import Target, default_device

gc.set_threshold(50_000, 20, 20)  # Tracing makes millions of objects, and with torch loaded a collection is slow.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("it needs --slow")
    if marker := item.get_closest_marker("gpu"):
        target = Target.of(default_device())
        if obstacle := target.sm80_obstacle if marker.args == ("portable",) else target.sm90_obstacle:
            pytest.skip(obstacle)
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("HF_HUB_OFFLINE is set")


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    for_all_workers = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla"
    folder = os.environ.get("TEST_COMPILE_CACHE", str(for_all_workers))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
    os.environ["TRANSOM_TUNING_CACHE"] = str(base / "tuning.json")


@pytest.fixture(scope="session", autouse=True)
def _only_the_programs_that_run():
    """On a GPU, each of the many small engines would otherwise build all its programs.

    Unrolling the sampler's search there would double the time to compile each. The sampler's own tests do unroll it.
    """
    with building_as_on_a_gpu(workers=0, background=False), unrolling_searches():
        yield


@pytest.fixture(autouse=True)
def _shared_programs(monkeypatch):
    """The tests of the compile cache override this."""
    share_loaded_programs(monkeypatch)


@pytest.fixture(scope="module", autouse=True)
def _few_memory_maps():
    """Each compiled program takes hundreds, and XLA crashes at Linux's usual limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _quiet_fallbacks(monkeypatch):
    """Each is logged once in a process, so it would turn up in whichever test runs first."""
    monkeypatch.setattr("transom.pallas_kernels.target.log_fallback", lambda reason, costly: None)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.tiny import LLAMA3_ROPE, Tiny  # Not at the top: the kernel and cache tests run without torch.

    return Tiny.write(tmp_path_factory.mktemp("llama"), "llama", rope_parameters=LLAMA3_ROPE)


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    from tests.support.tiny import GEMMA, Tiny

    return Tiny.write(tmp_path_factory.mktemp("gemma"), "gemma3_text", **GEMMA)


@pytest.fixture
def python():
    """Runs Python in a new process that imports this checkout."""

    def run(*args, env=None, path=(), timeout=300, **options):
        command, env = [sys.executable, *map(str, args)], child_env(env or {}, path)
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)

    return run
