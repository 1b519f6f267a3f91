"""What `Suffix` does for epochs of grouped rollouts, with trained weights, beside plain decoding.

Every epoch samples the same questions with new seeds. An epoch is short, so each figure is a median over several runs,
which have engines and seeds of their own.
"""

import argparse
import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

import transom

_PRICES = [(3, 14, 50), (7, 6, 100), (12, 4, 60), (5, 17, 90), (9, 8, 80), (4, 23, 100), (6, 11, 70), (8, 9, 75)]
QUESTIONS = [
    *(
        f"A lamp costs {price} dollars. I buy {count}, and pay {paid} dollars. What is my change? Show each step."
        for count, price, paid in _PRICES
    ),
    *(
        f"Write a Python function that {task}, and explain it."
        for task in ("merges two sorted lists", "counts the words of a file", "tests for a prime", "reverses a string")
    ),
    *(f"Explain {topic}." for topic in ("why the sky is blue", "how tides arise", "what a vaccine does", "inflation")),
]
PROPOSERS: dict[str, Callable[[], transom.Proposer | None]] = {
    "None": lambda: None,
    "Suffix()": transom.Suffix,
    "Suffix(back_off=False)": lambda: transom.Suffix(back_off=False),
}
_COUNTS = ("accepted_tokens", "drafted_tokens", "draft_rounds")


def epoch(llm: transom.LLM, questions: list[str], args: argparse.Namespace, seed: int) -> list[float]:
    """Returns tokens per second, and then the epoch's `_COUNTS`."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    settings = {"n": args.group, "temperature": 0.7, "max_tokens": args.length}
    params = [transom.SamplingParams(seed=1000 * seed + row, **settings) for row in range(len(chats))]
    before, start = llm.stats(), time.perf_counter()
    results = llm.chat(chats, params, use_tqdm=False)
    speed = sum(len(out.token_ids) for result in results for out in result.outputs) / (time.perf_counter() - start)
    return [speed, *(llm.stats()[name] - before[name] for name in _COUNTS)]


def print_table(results: dict[str, np.ndarray]) -> None:
    """Takes each proposer's results of `epoch`, as `[runs, epochs, 4]`."""
    print("| drafts | epoch | tokens/s | speed | least, most | accepted | tokens a round |\n" + "|---" * 7 + "|")
    for name, figures in results.items():
        for number, runs in enumerate(figures.swapaxes(0, 1)):
            ratios = runs[:, 0] / results["None"][:, number, 0]
            speeds = f"{np.median(runs[:, 0]):,.0f} | {np.median(ratios):.2f}x | {min(ratios):.2f}, {max(ratios):.2f}"
            accepted, drafted, rounds = runs[:, 1:].sum(axis=0)
            rates = f"{accepted / max(drafted, 1):.0%} | {1 + accepted / rounds:.2f}" if rounds else "|"
            print(f"| {name} | {number + 1} | {speeds} | {rates} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--every", type=int, default=1, help="take every nth question")
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    model, questions = transom.load(args.model), QUESTIONS[:: args.every]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {len(questions)} questions x {args.group}")
    options = {"max_model_len": args.length + 128, "max_num_seqs": len(questions) * args.group}
    results = {name: np.zeros((args.runs, args.epochs, 4)) for name in PROPOSERS}
    for run, (name, proposer) in itertools.product(range(args.runs), PROPOSERS.items()):
        with transom.LLM(model, speculative=proposer(), **options) as llm:
            llm.warmup()
            for number in range(args.epochs):
                results[name][run, number] = epoch(llm, questions, args, seed=run * args.epochs + number)
    print_table(results)


if __name__ == "__main__":
    main()
