"""Times `transom.generate` with each attention backend, prefill included, on random weights.

On Hopper, "portable" turns off every Hopper kernel, so it runs the programs that other GPUs get.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import numpy as np
from decode import dummy_model
from shapes import SHAPES, config_of
from timing import seconds_per_call

import transom


def compiled_call(
    model: transom.models.CausalLM, backend: str, batch: int, prompt: int, answer: int
) -> Callable[[], object]:
    """Returns a function that samples `answer` tokens after each of `batch` random prompts."""
    generate = functools.partial(transom.generate, max_new_tokens=answer, ignore_eos=True, attention_backend=backend)
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=(batch, prompt), dtype=np.int32)
    inputs = model, jax.device_put(tokens), jax.device_put(np.full(batch, prompt, np.int32))
    call = functools.partial(jax.jit(generate), *inputs, key=jax.random.key(0))
    assert (np.asarray(call().lengths) == answer).all()
    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--backends", nargs="+", default=["auto", "portable", "xla"], help="the first is the baseline")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--prompt", type=int, default=1024, help="tokens in each prompt")
    parser.add_argument("--answer", type=int, default=256, help="tokens in each answer")
    args = parser.parse_args()
    model = dummy_model(config_of(args.shape))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print("| batch | backend | output tokens/s | against the first |\n" + "|---" * 4 + "|")
    for batch in args.batch:
        first = None
        for backend in args.backends:
            call = compiled_call(model, backend, batch, args.prompt, args.answer)
            speed = batch * args.answer / seconds_per_call(call, jax.block_until_ready, calls=1)
            first = first or speed
            print(f"| {batch} | {backend} | {speed:,.0f} | {speed / first:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
