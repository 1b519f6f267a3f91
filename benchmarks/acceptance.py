"""How many drafts trained models accept: SmolLM2-135M drafting for -360M, and `NGram` on a text to edit.

Each case runs plainly, with drafts in every round, and with the default backing off. A first pass compiles.
"""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import transom

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
    "Give me a recipe for tomato soup.",
]
EDITS = [
    "Correct the spelling in this text and change nothing else:\n\n"
    "The ferry leavs the harbour at seven every morning and reaches the island an hour later. In winter the crossing "
    "is often cancelled becuase of high winds, so the islanders keep enough food for two weeks. The shop by the pier "
    "sells bread, fuel and stamps, and its owner also looks after the libary and the weather station.",
    "Rename `total` to `subtotal` in this function:\n\n"
    "def price(items, tax_rate):\n    total = 0\n    for item in items:\n        if item.quantity > 0:\n"
    "            total += item.unit_price * item.quantity\n    tax = round(total * tax_rate, 2)\n"
    "    return total + tax\n",
]


def answer(llm: transom.LLM, prompts: list[str], params: transom.SamplingParams) -> list[transom.RequestOutput]:
    """One at a time, each with a seed of its own."""
    seeded = [dataclasses.replace(params, seed=seed) for seed in range(len(prompts))]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return [llm.chat(chat, each, use_tqdm=False)[0] for chat, each in zip(chats, seeded, strict=True)]


def measure(llm: transom.LLM, prompts: list[str], params: transom.SamplingParams) -> tuple[list, float, np.ndarray]:
    """Results, tokens per second, and the counts of accepted tokens, drafted tokens and rounds."""

    def counts() -> np.ndarray:
        return np.array([llm.stats()[name] for name in ("accepted_tokens", "drafted_tokens", "draft_rounds")])

    answer(llm, prompts, params)
    before, start = counts(), time.perf_counter()
    results = answer(llm, prompts, params)
    speed = sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - start)
    return results, speed, counts() - before


def agreement(model, draft, results: list[transom.RequestOutput], temperature: float) -> float:
    """The mean chance that the best possible rule accepts a first draft: the overlap of the two distributions."""
    overlaps, dense = [], jax.jit(lambda each, x: each(x))
    for result in results:
        start, text = len(result.prompt_token_ids) - 1, result.prompt_token_ids + result.outputs[0].token_ids
        tokens = np.pad(text, (0, 256 - len(text)))[None]
        logits = (dense(each, tokens)[0, start : len(text) - 1] for each in (model, draft))
        overlaps += jnp.minimum(*(jax.nn.softmax(each / temperature) for each in logits)).sum(axis=1).tolist()
    return float(np.mean(overlaps))


def main() -> None:
    model, draft = transom.load(TARGET), transom.load(DRAFT)
    engine = functools.partial(transom.LLM, model, max_model_len=512, max_num_seqs=1, enable_prefix_caching=False)
    small = functools.partial(transom.DraftModel, draft)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {model.dtype}")
    print("| proposer | temperature | accepted | tokens a round | same answers | tokens/s: plain, always, default |")
    for name, proposer, prompts, temperature in [
        ("135M", small, QUESTIONS, 0),
        ("135M", small, QUESTIONS, 0.8),
        ("NGram", transom.NGram, EDITS, 0),
    ]:
        params = transom.SamplingParams(temperature=temperature, max_tokens=96)
        runs = [
            measure(engine(speculative=each), prompts, params) for each in (None, proposer(back_off=False), proposer())
        ]
        texts = {tuple(result.outputs[0].text for result in results) for results, _, _ in runs}
        accepted, drafted, rounds = runs[1][2]
        speeds = ", ".join(f"{speed:.1f}" for _, speed, _ in runs)
        rates = f"{accepted} of {drafted}, {accepted / drafted:.0%} | {1 + accepted / rounds:.2f}"
        print(f"| {name} | {temperature} | {rates} | {len(texts) == 1} | {speeds} |", flush=True)

    params, llm = transom.SamplingParams(temperature=0.8, max_tokens=96), engine(speculative=small(1, back_off=False))
    best = agreement(model, draft, answer(llm, QUESTIONS * 3, params), params.temperature)
    ours = llm.stats()["accepted_tokens"] / llm.stats()["drafted_tokens"]
    print(
        f"Single drafts at temperature 0.8: {ours:.1%} of {llm.stats()['drafted_tokens']} accepted, {best:.1%} at best"
    )


if __name__ == "__main__":
    main()
