"""Whole models on the Mosaic kernel."""

import types

import numpy as np
import pytest

from tests.engine.test_paging import around_launch, fill_free_pages
from tests.tiny import GEMMA, Tiny, params, random_prompts
from transom.engine.step import jitted_step
from transom.engine.step_input import Bucket
from transom.pallas_kernels import dispatch
from transom.pallas_kernels.jax_versions import has_mosaic

MODELS = {
    "llama": {"head_dim": 64, "num_attention_heads": 6, "hidden_size": 96},
    "gemma3_text": GEMMA | {"head_dim": 128, "sliding_window": 40, "query_pre_attn_scalar": 100},
}


@pytest.fixture(params=MODELS)
def tiny(request, tmp_path):
    return Tiny.write(tmp_path, request.param, std=0.1, **MODELS[request.param])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "page_size", "atol"), [("bfloat16", 16, 0.15), ("float16", 64, 0.02)])
def test_mosaic_generates_what_xla_does(tiny, dtype, page_size, atol):
    options = {"dtype": dtype, "page_size": page_size, "kv_cache_memory_bytes": 2**24}
    llm, steps = tiny.llm(**options), set()
    assert llm.stats()["attention_backend"] == "mosaic"

    def poison(launch, batch):
        fill_free_pages(llm, np.nan)
        steps.add(Bucket.holding(batch, llm._limits))
        return launch(batch)

    around_launch(llm, poison)
    results = llm.generate(random_prompts(2, 31, 150), params(100))
    tiny.check(results, atol=atol)
    assert {bucket.decode for bucket in steps} == {True, False}

    # Near ties make the two backends' answers part, so XLA replays Mosaic's at a few points.
    xla = tiny.llm(**options, attention_backend="xla")
    for result in results:
        out = result.outputs[0]
        for step in (1, 20, 64, 99):
            [replay] = xla.generate(result.prompt_token_ids + out.token_ids[:step], params(1))
            ours, theirs = out.top_logprobs[step], replay.outputs[0].top_logprobs[0]
            shared = ours.keys() & theirs.keys()
            assert len(shared) >= 15
            np.testing.assert_allclose([ours[t] for t in shared], [theirs[t] for t in shared], rtol=0, atol=atol)


@pytest.mark.skipif(not has_mosaic(), reason="the Mosaic kernels need a newer JAX")
def test_every_layer_of_a_decode_step_calls_the_kernel(tiny, monkeypatch):
    llm, batches = tiny.llm(dtype="float16", page_size=16, attention_backend="xla"), []
    around_launch(llm, lambda launch, batch: batches.append(batch) or launch(batch))
    llm.generate([1], params(1))
    hopper = types.SimpleNamespace(compute_capability="9.0", device_kind="H100", core_count=132, platform="gpu")
    monkeypatch.setattr(dispatch, "default_device", lambda: hopper)
    runner, bucket = llm._runner, Bucket.holding(batches[0], llm._limits)
    step = jitted_step(runner._structure, llm._layout, bucket, "mosaic")
    traced = step.trace(runner._weights, *runner._buffers, bucket.pack(batches[0], num_slots=4))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert text.count("call @mosaic_decode") == 4
    assert "xla_attention" not in text
