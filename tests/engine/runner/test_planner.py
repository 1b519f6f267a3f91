"""The KV cache's size, where it follows from the device's free memory and XLA's account of the largest programs."""

import pytest

from tests.support.probe import Probe
from tests.support.shapes import jax_setting, lowered_by
from tests.support.tiny import params, random_prompts
from transom.engine.runner.devices import Devices
from transom.engine.runner.planner import workspace_bytes

MIB = 2**20


@pytest.fixture
def start(llama, monkeypatch, tmp_path):
    """Returns a function that makes an engine on a device with this much memory, and also says what it lowered."""

    def start(limit, in_use=0, **options):
        monkeypatch.setattr(Devices, "memory_stats", lambda _: {"bytes_limit": limit, "bytes_in_use": in_use})
        sizes = {"kv_cache_memory_bytes": None, "max_num_batched_tokens": 16, "attention_window": 128}
        engines = []
        lowered = lowered_by(lambda: engines.append(llama.llm(**sizes, **options)))
        return engines[0], lowered

    with jax_setting("jax_compilation_cache_dir", str(tmp_path)):
        yield start


def test_the_programs_that_size_the_kv_cache_are_those_that_run_and_a_few_bytes_change_none(start, llama, monkeypatch):
    monkeypatch.setattr("transom.engine.runner.planner.workspace_bytes", lambda each: min(workspace_bytes(each), 1000))
    llm, lowered = start(MIB + MIB // 8)
    assert lowered == ["allocate", "decode", "prefill", "redraw", "score"]
    assert lowered_by(lambda: llama.check(llm.generate(random_prompts(3, 3, 3, 3), params(3)))) == [
        "allocate_logits_state"
    ]
    other, lowered = start(MIB + MIB // 8, in_use=1000)
    assert (other.stats()["num_pages"], lowered) == (llm.stats()["num_pages"], [])


@pytest.mark.slow
def test_a_step_that_needs_more_than_is_left_free_shrinks_the_kv_cache(start, llama, monkeypatch):
    needs = []
    monkeypatch.setattr(
        "transom.engine.runner.planner.workspace_bytes", lambda each: needs.append(workspace_bytes(each)) or MIB
    )
    llm, lowered = start(2 * MIB + MIB // 4, gpu_memory_utilization=1.0)
    assert (lowered.count("prefill"), len(needs), needs[0] > 0) == (2, 1, True)
    spare = MIB - sum(leaf.nbytes for leaf in Probe(llm).weights)
    assert 0.9 * spare < llm.stats()["kv_cache_memory_bytes"] <= spare
    llama.check(llm.generate(random_prompts(3, 3, 3, 3), params(3)))
