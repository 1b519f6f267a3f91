"""Times two starts with default settings and random weights, from `LLM(...)` to the first token.

Each is a new process. The first finds an empty compile cache, and leaves it for the second.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
from decode import SHAPES, config_of

import transom


def start(folder: str, shape: str | None) -> tuple[str, float, float]:
    """What ran where, and the seconds until the engine and until its first token."""
    began = time.perf_counter()  # Before JAX has touched the device.
    shape = shape or ("llama-3.1-8b" if jax.default_backend() == "gpu" else "smollm2-135m")
    with transom.LLM(folder, config={"model_type": "llama"} | config_of(shape), load_format="dummy") as llm:
        ready = time.perf_counter() - began
        [result] = llm.generate(list(range(16)), transom.SamplingParams(max_tokens=1), use_tqdm=False)
        assert len(result.outputs[0].token_ids) == 1
        return f"{shape} on {jax.devices()[0].device_kind}", ready, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="default: llama-3.1-8b on a GPU, and else smollm2-135m")
    shape = parser.parse_args().shape
    print("| start | shape and device | engine ready, s | first token, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/cache"
        for name in ("first", "second"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                where, ready, token = process.submit(start, folder, shape).result()
            print(f"| {name} | {where} | {ready:.1f} | {token:.1f} |", flush=True)


if __name__ == "__main__":
    main()
