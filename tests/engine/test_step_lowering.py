"""Whole steps lowered for CUDA, which needs neither a GPU nor torch."""

import json
import types

import pytest

from transom import LLM, SamplingParams
from transom.engine.step import jitted_step
from transom.engine.step_input import Bucket
from transom.pallas_kernels import dispatch
from transom.pallas_kernels.jax_versions import has_mosaic

HOPPER = types.SimpleNamespace(compute_capability="9.0", device_kind="H100", core_count=132, platform="gpu")
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 64}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 40, "sliding_window_pattern": 2}


@pytest.mark.skipif(not has_mosaic(), reason="the Mosaic kernels need a newer JAX")
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_every_layer_of_a_decode_step_calls_the_mosaic_kernel(model_type, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type}))
    llm = LLM(tmp_path, load_format="dummy", dtype="float16", max_model_len=512)
    llm._scheduler.add(llm._new_request([1], SamplingParams()))
    batch, runner = llm._scheduler.schedule(), llm._runner
    bucket = Bucket.holding(batch, llm._limits)
    monkeypatch.setattr(dispatch, "default_device", lambda: HOPPER)
    step = jitted_step(runner._structure, llm._layout, bucket, "mosaic")
    traced = step.trace(runner._weights, *runner._buffers, bucket.pack(batch, num_slots=1))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert text.count("call @mosaic_decode") == 3
    assert "xla_attention" not in text
