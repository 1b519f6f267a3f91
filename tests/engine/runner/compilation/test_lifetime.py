"""Programs die with their engine. That depends on JAX's caches, so these need no torch and run with every JAX."""

import gc
import os
import time
from pathlib import Path

import jax
import pytest

import transom
from tests.engine.forward.test_step_lowering import SIZES

CONFIG = SIZES | {"model_type": "llama", "sliding_window": None, "num_hidden_layers": 1}
ONE_TOKEN = transom.SamplingParams(max_tokens=1)


@pytest.mark.parametrize("how", ["closed", pytest.param("dropped", marks=pytest.mark.slow)])
def test_programs_die_with_their_engine(tmp_path, how):
    def steps():
        gc.collect()
        live = jax.devices()[0].client.live_executables()
        return sum(each.hlo_modules()[0].name == "jit_transom_prefill" for each in live)

    before = steps()
    llm = transom.LLM(tmp_path, config=CONFIG, load_format="dummy", max_model_len=64, kv_cache_memory_bytes=2**20)
    llm.generate([1, 2, 3], ONE_TOKEN, use_tqdm=False)
    assert steps() == before + 1
    if how == "closed":
        llm.close()
    else:
        del llm
    deadline = time.monotonic() + 60
    while steps() > before:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_two_hundred_engines_leave_memory_and_mappings_flat(tmp_path):
    def use_engines(numbers):
        for number in numbers:
            config = CONFIG | {"vocab_size": 64 + number, "intermediate_size": 16 + number}
            sizes = {"max_num_seqs": 2, "max_model_len": 64 + number // 8, "kv_cache_memory_bytes": 2**20}
            with transom.LLM(tmp_path, config=config, load_format="dummy", **sizes) as llm:
                llm.generate([1, 2, 3], ONE_TOKEN, use_tqdm=False)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return Path("/proc/self/maps").read_text().count("\n"), resident

    maps, resident = use_engines(range(50))  # The caches that are bounded fill first.
    later_maps, later_resident = use_engines(range(50, 200))
    assert later_maps - maps < 500
    # JAX keeps its traces of `jax.numpy`'s functions for every shape that it has seen, 2 to 3 MB for each new config.
    assert (later_resident - resident) / 150 < (3 if jax.__version_info__ < (0, 11) else 4) * 2**20
