"""Runs whole steps of `examples/grpo.py` on a large shape with long sequences, and reports their time and memory.

Weights, prompts and rewards are random, so nothing is learnt. The first step also compiles.
"""

import argparse
import runpy
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from decode import dummy_model
from shapes import SHAPES, config_of

import transom


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--width", type=int, default=4096, help="tokens in a sequence")
    parser.add_argument("--answer", type=int, default=256, help="of which are sampled")
    args = parser.parse_args()
    model = dummy_model(config_of(args.shape))
    rewards, starts = np.random.default_rng(0), []
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo.py"))["train"].__globals__
    pack = example["pack"]

    def timed_pack(*arguments: object) -> object:
        starts.append(time.perf_counter())
        return pack(*arguments)

    example["make_problem"] = lambda rng: (rng.integers(model.vocab_size, size=args.width - args.answer).tolist(), "")
    example["reward_of"] = lambda text, solution: rewards.random()
    example["pack"] = timed_pack
    flags = f"--steps 3 --prompts 2 --answers 4 --rank 16 --width {args.width} --max-tokens {args.answer}"
    with mock.patch.object(transom, "load", return_value=model):
        _, history = example["train"](example["parse_args"](flags.split()))
    assert np.isfinite(history).all()
    device = jax.devices()[0]
    print(f"{device.device_kind}, JAX {jax.__version__}")
    print(f"A step of 8 x {args.width:,} tokens takes {starts[2] - starts[1]:.1f} s.")
    if memory := device.memory_stats():
        print(f"The peak is {memory['peak_bytes_in_use'] / 2**30:.1f} GiB, of {memory['bytes_limit'] / 2**30:.1f}.")


if __name__ == "__main__":
    main()
