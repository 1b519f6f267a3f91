"""Shows how time and Python's memory grow with the queue and with an answer. Both should grow linearly.

The model is so small, and its window so short, that the host's work is most of what is timed.
"""

import argparse
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import transom

CONFIG = {"model_type": "gemma3_text", "vocab_size": 49152, "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": 64}
CONFIG |= {"layer_types": ["sliding_attention"], "max_position_embeddings": 32768}
CASES = [(1000, 4), (10_000, 4), (1, 3000), (1, 30_000)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        llm = transom.LLM(folder, load_format="dummy", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    llm.warmup()
    rng = np.random.default_rng(0)

    def run(requests: int, tokens: int) -> float:
        params = transom.SamplingParams(max_tokens=tokens, ignore_eos=True, stop="this is never said")
        start = time.perf_counter()
        results = llm.generate(rng.integers(49152, size=(requests, 80)), params, use_tqdm=False)
        assert sum(len(result.outputs[0].token_ids) for result in results) == requests * tokens
        return time.perf_counter() - start

    print("| requests | tokens in each answer | seconds | peak MB |\n|---|---|---|---|")
    for case in CASES:
        seconds = run(*case)
        tracemalloc.start()  # It slows Python down, so it has a run of its own.
        run(*case)
        print(
            f"| {case[0]:,} | {case[1]:,} | {seconds:.1f} | {tracemalloc.get_traced_memory()[1] / 1e6:.1f} |",
            flush=True,
        )
        tracemalloc.stop()


if __name__ == "__main__":
    main()
