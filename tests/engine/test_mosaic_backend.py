"""Whole models on the Mosaic kernel."""

import numpy as np
import pytest

from tests.engine.test_paging import around_launch, fill_free_pages
from tests.tiny import GEMMA, Tiny, params, random_prompts
from transom.engine.step_input import Bucket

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
