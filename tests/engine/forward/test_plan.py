"""Which kernels an engine chooses, and the reasons that it reports."""

import types

import pytest

import transom
from transom.engine.api.config import AttentionOptions
from transom.engine.build import plan_step
from transom.engine.cli.main import main

HOPPER = types.SimpleNamespace(compute_capability="9.0", device_kind="H100", core_count=132, platform="gpu")
CONFIG = {"model_type": "gpt_oss", "vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "head_dim": 64}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG |= {"num_local_experts": 4, "num_experts_per_tok": 2}
OPERATIONS = {"attention", "kv_write", "linear", "moe"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return transom.load(tmp_path_factory.mktemp("empty"), config=CONFIG, load_format="dummy", dtype="bfloat16")


@pytest.mark.parametrize(
    ("options", "devices", "in_mosaic", "reason"),
    [
        ({}, 1, OPERATIONS, "multiples of 8 up to 64"),
        ({"page_size": 8}, 1, {"linear", "moe"}, "multiples of 16 tokens, not 8"),
        ({}, 2, OPERATIONS, "multiples of 8 up to 64"),
        ({}, 8, OPERATIONS - {"linear"}, "no tiles of the fused kernels fit a matrix of 16 x 128"),
        ({"attention_backend": "xla"}, 1, set(), "asked for by name"),
    ],
)
def test_each_operation_is_chosen_on_its_own_and_says_why(model, monkeypatch, options, devices, in_mosaic, reason):
    monkeypatch.setattr("transom.pallas_kernels.target.has_mosaic", lambda: True)
    split = {"sharded": devices > 1, "tensor_parallel_size": devices}
    kernels = plan_step(model, None, HOPPER, AttentionOptions(**options), **split).attention.kernels
    assert {choice.operation for choice in kernels} == OPERATIONS
    assert {choice.operation for choice in kernels if choice.backend == "mosaic"} == in_mosaic
    assert any(reason in choice.reason for choice in kernels if choice.backend == "xla")


def test_stats_and_info_list_every_choice(model, tmp_path, capsys):
    with transom.LLM(model, attention_backend="xla", max_model_len=8, kv_cache_memory_bytes=2**20) as llm:
        listed = {each.pop("operation"): each for each in llm.stats()["kernels"]}
    assert listed == {name: {"backend": "xla", "reason": "asked for by name"} for name in OPERATIONS}
    transom.save(model, tmp_path / "saved")
    assert main(["info", "--model", str(tmp_path / "saved"), "--attention-backend", "xla"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {line.partition(":")[0] for line in lines if line.endswith("xla (asked for by name)")} == OPERATIONS
