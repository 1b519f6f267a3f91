"""Measures what 8-bit pages, FP8 weights and a short window cost in perplexity, on the first tokens of a text file."""

import argparse
import math
import statistics
from pathlib import Path

import transom

SETTINGS = {
    "bfloat16 pages": {},
    "FP8 pages": {"kv_cache_dtype": "fp8"},
    "INT8 pages": {"kv_cache_dtype": "int8"},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 weights and pages": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "window 256, 4 sink tokens": {"attention_window": 256, "sink_tokens": 4},
    "window 256, no sinks": {"attention_window": 256},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8 prose; line breaks and runs of spaces become one space")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    args = parser.parse_args()
    text = " ".join(args.text.read_text("utf-8-sig").split())
    model, baseline = transom.load(args.model), None
    print("| Setting | Perplexity | Against the first |\n|---|---|---|")
    for name, options in SETTINGS.items():
        with transom.LLM(model, max_model_len=args.tokens, **{"kv_cache_dtype": "bfloat16"} | options) as llm:
            tokens = llm.get_tokenizer().encode(text)[: args.tokens]
            if len(tokens) < args.tokens:
                raise SystemExit(f"{args.text} has only {len(tokens)} tokens")
            perplexity = math.exp(-statistics.fmean(llm.score(tokens, use_tqdm=False)[0]))
        baseline = baseline or perplexity
        print(f"| {name} | {perplexity:.2f} | {perplexity / baseline:.3f}x |", flush=True)


if __name__ == "__main__":
    main()
