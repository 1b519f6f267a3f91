"""lm-evaluation-harness scores four small tasks through the server, and with its own transformers backend."""

import importlib.util
import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from tests.engine.server.harness import MODEL, server_process

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="it needs lm-eval[api] and accelerate")
def test_local_completions_agrees_with_transformers(python, tmp_path):
    model = huggingface_hub.snapshot_download(
        SMOL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 256}
    with server_process(model, tmp_path / "stderr", "key", dtype="float32", **sizes) as (_, client):
        url = f"http://127.0.0.1:{client.port}/v1/completions"
        served = f"local-completions=base_url={url},model={MODEL},tokenizer={model},tokenizer_backend=huggingface"
        # In a process of its own, where the libraries are told to stay offline before they are imported.
        env = {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_HOME": tmp_path / "cache"}
        env |= {"OPENAI_API_KEY": "key", "OMP_NUM_THREADS": 1}
        script = Path(__file__).with_name("lm_eval_tasks.py")
        done = python(script, served, f"hf=pretrained={model},dtype=float32", env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (scores, said), (their_scores, they_said) = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("local-completions", "hf")
    )
    print(scores, their_scores, sep="\n")
    assert scores == pytest.approx(their_scores, rel=1e-4)
    assert 0 < scores["greedy acc"] < 1
    assert said["written"] == they_said["written"]
    for task in ("choice", "greedy"):
        # A log-likelihood for each ending, and whether it is the greedy one.
        np.testing.assert_allclose(np.array(said[task], float), np.array(they_said[task], float), rtol=0, atol=1e-3)
