"""Measures how far log-probabilities move with rounding, on SmolLM2-135M-Instruct.

One gap is between the sampled distribution, as `LLM` reports it, and the same recomputed from `model(tokens)`,
which is what an importance ratio sees. The other is between a greedy answer alone and among 15 others.
"""

import argparse

import jax
import numpy as np

import transom

QUESTIONS = ["Why is the sky blue?", "Write a poem about rain.", "Explain quicksort.", "Describe a lighthouse."]
TEMPERATURE, TOKENS = 0.8, 64


def summary(gaps: list[float]) -> str:
    return f"{np.mean(np.abs(gaps)):.1e}, {np.max(np.abs(gaps)):.1e}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    dense = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens)[0] / TEMPERATURE))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    print("| dtype | against model(tokens): mean, most | alone against in company: mean, most | answers that part |")
    print("|---|---|---|---|")
    for dtype in ("float32", "bfloat16"):
        model = transom.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
        options = {"max_num_seqs": 16, "enable_prefix_caching": False}
        llm, gaps = transom.LLM(model, logprobs_mode="processed_logprobs", **options), []
        params = transom.SamplingParams(n=4, temperature=TEMPERATURE, max_tokens=TOKENS, ignore_eos=True, seed=0)
        for result in llm.chat(chats, params, use_tqdm=False):
            for out in result.outputs:
                tokens, first = (
                    np.resize(result.prompt_token_ids + out.token_ids, (1, 128)),
                    len(result.prompt_token_ids),
                )
                expected = np.asarray(dense(model, tokens))[np.arange(TOKENS) + first - 1, out.token_ids]
                gaps += list(expected - out.token_logprobs)

        llm, shifts, parted = transom.LLM(model, **options), [], 0
        greedy = transom.SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
        for chat, crowded in zip(chats, llm.chat(chats * 4, greedy, use_tqdm=False), strict=False):
            one, other = llm.chat(chat, greedy, use_tqdm=False)[0].outputs[0], crowded.outputs[0]
            same = int(np.cumprod(np.equal(one.token_ids, other.token_ids)).sum())
            shifts += list(np.subtract(one.token_logprobs, other.token_logprobs)[:same])
            parted += same < TOKENS
        print(f"| {dtype} | {summary(gaps)} | {summary(shifts)} | {parted} of {len(chats)} |", flush=True)


if __name__ == "__main__":
    main()
