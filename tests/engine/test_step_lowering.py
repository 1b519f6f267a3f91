"""Whole steps lowered for CUDA, which needs neither a GPU nor torch."""

import dataclasses
import json
import types

import pytest

import transom
from transom import LLM
from transom.engine.attention_plan import plan_attention
from transom.engine.programs import jitted_step
from transom.engine.speculative.proposer import proposer_anatomy
from transom.pallas_kernels import dispatch
from transom.pallas_kernels.jax_versions import has_mosaic

HOPPER = types.SimpleNamespace(compute_capability="9.0", device_kind="H100", core_count=132, platform="gpu")
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 64}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 40, "sliding_window_pattern": 2}


@pytest.mark.skipif(not has_mosaic(), reason="the Mosaic kernels need a newer JAX")
@pytest.mark.parametrize(
    ("model_type", "decode_steps", "options"),
    [
        ("llama", 1, {}),
        ("gemma3_text", 8, {}),
        ("gemma3_text", 0, {}),
        ("gemma3_text", 0, {"kv_cache_dtype": "int8"}),
    ],
)
def test_every_layer_uses_the_mosaic_kernels(model_type, decode_steps, options, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type}))
    sizes = {"max_model_len": 512, "kv_cache_memory_bytes": 2**22, "kv_cache_dtype": options.get("kv_cache_dtype")}
    llm = LLM(tmp_path, load_format="dummy", dtype="float16", **sizes)
    runner = llm._runner
    bucket = dataclasses.replace(runner._buckets[-1], decode_steps=decode_steps)
    monkeypatch.setattr(dispatch, "default_device", lambda: HOPPER)
    plan = plan_attention(runner.model, HOPPER, **options)
    step = jitted_step(runner._structure, dataclasses.replace(runner._config, attention=plan), bucket)
    traced = step.trace(runner._weights, *runner._buffers, bucket.pack(None, num_slots=1))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert text.count("call @mosaic_attention") == text.count("call @mosaic_write") == 3
    assert "xla_attention" not in text


@pytest.mark.skipif(not has_mosaic(), reason="the Mosaic kernels need a newer JAX")
@pytest.mark.parametrize(("kind", "drafts", "calls"), [("Medusa", True, 3), ("Eagle3", True, 5), ("Eagle3", False, 4)])
def test_speculation_uses_the_mosaic_kernels(kind, drafts, calls, tmp_path, monkeypatch):
    fields = {"model_type": "gemma3_text", "num_hidden_layers": 1, "medusa_num_heads": 3}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | fields))
    proposer = getattr(transom, kind)(tmp_path, load_format="dummy")
    options = {"config": SIZES | {"model_type": "gemma3_text"}, "max_model_len": 512, "kv_cache_memory_bytes": 2**22}
    runner = LLM(tmp_path, load_format="dummy", dtype="float16", speculative=proposer, **options)._runner
    bucket = dataclasses.replace(runner._buckets[-1], decode_steps=2, drafts=drafts)
    monkeypatch.setattr(dispatch, "default_device", lambda: HOPPER)
    plan = plan_attention(runner.model, HOPPER, guest=proposer_anatomy(*runner.modules))
    step = jitted_step(runner._structure, dataclasses.replace(runner._config, attention=plan), bucket)
    traced = step.trace(runner._weights, *runner._buffers, bucket.pack(None, num_slots=1))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("call @mosaic_attention") == text.count("call @mosaic_write") == calls
    assert "xla_attention" not in text
