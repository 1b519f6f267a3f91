"""What bfloat16 costs a trained model on a GPU's kernels, beside what it costs in transformers."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from tests.support.tiny import SMOL
from transom import LLM, SamplingParams

PROMPTS = ["Once upon a time", "def fibonacci(n):\n", "The lighthouse keeper wound the clockwork each evening. " * 20]


def logprobs_in_transformers(results, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
    rows = []
    for result in results:
        for out in result.outputs:
            with torch.no_grad():
                logits = model(torch.tensor([result.prompt_token_ids + out.token_ids[:-1]])).logits[0]
            logprobs = logits[-len(out.token_ids) :].float().log_softmax(-1)
            rows.append(logprobs[range(len(out.token_ids)), out.token_ids].numpy())
    return np.array(rows)


@pytest.mark.gpu("portable")
def test_bfloat16_is_as_close_to_float32_as_transformers_own_is():
    if not isinstance(try_to_load_from_cache(SMOL, "model.safetensors"), str):
        pytest.skip(f"{SMOL} has not been downloaded")
    with LLM(SMOL, dtype="bfloat16", max_model_len=512, max_num_seqs=8, seed=0) as llm:
        assert llm.stats()["attention_backend"] != "xla"
        results = llm.generate(PROMPTS, SamplingParams(n=2, temperature=1, max_tokens=128, ignore_eos=True))
    ours = np.array([out.token_logprobs for result in results for out in result.outputs])
    exact, theirs = (logprobs_in_transformers(results, dtype) for dtype in (torch.float32, torch.bfloat16))
    assert abs(ours - exact).mean() <= abs(theirs - exact).mean()
    assert np.quantile(abs(ours - exact), 0.99) <= np.quantile(abs(theirs - exact), 0.99)
