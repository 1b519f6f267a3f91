"""Times whole decode steps through `LLM.generate`, on random weights, against the time to read their bytes.

A step's time is the difference between a long and a short answer, divided by the extra steps, whose mean context is
the one stated. Both answers outlast the feeding of the prompts, so the extra steps have the full batch. The bare step
is the engine's own, 64 times in one jitted loop with no scheduler. On a CPU, transformers' `generate` is timed too, in
float32. For a peer on a GPU, see `compare.py`.
"""

import argparse
import gc
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from internals import Probe
from shapes import LLAMA_SHAPES, config_of
from timing import read_ceiling, seconds_per_call

import transom
from transom.engine.api.config import StepKind
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.scheduling.batch import Batch, Chunk
from transom.engine.scheduling.sequence import Sequence

GPU_CASES = ["llama-3.1-8b:1:1024", "llama-3.1-8b:64:2048", "llama-3.2-1b:1:1024", "llama-3.2-1b:64:1024"]
GPU_CASES += ["llama-3.1-8b+fp8:1:1024"]
CPU_CASES = ["smollm2-135m:1:128", "smollm2-135m:8:128"]
BARE_STEPS = 64

Generate = Callable[[np.ndarray, int], None]  # Prompts, and how many tokens to add to each.


def dummy_model(config: dict[str, Any], quantization: str | None = None) -> transom.models.CausalLM:
    with tempfile.TemporaryDirectory() as folder:
        return transom.load(folder, config=config, load_format="dummy", quantization=quantization)


def keep_few_steps(llm: transom.LLM, batch: int) -> None:
    """Only those that `batch` sequences need are compiled."""
    buckets = Probe(llm).buckets
    largest = {each.kind: each for each in buckets if each.kind.takes_prompts}
    others = [each for each in buckets if not each.kind.takes_prompts]
    seqs = min(each.seqs for each in others if each.seqs >= batch)
    Probe(llm).buckets = [*largest.values(), *(each for each in others if each.seqs == seqs)]


def kv_elements_per_token(config: dict[str, Any]) -> int:
    return 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]


def step_seconds(generate: Generate, vocab_size: int, batch: int, context: int, steps: int, repeats: int) -> float:
    rng = np.random.default_rng()
    # The first prompt is this many tokens into its answer when the last one has been fed.
    lead = batch * context // (512 if jax.default_backend() == "cpu" else 2048)
    short = lead + 24 if jax.default_backend() == "gpu" else lead + 4

    def seconds(new_tokens: int) -> float:
        prompts = rng.integers(vocab_size, size=(batch, context - short + lead // 2 - steps // 2))
        start = time.perf_counter()
        generate(prompts, new_tokens)
        return time.perf_counter() - start

    seconds(short + 16)
    return statistics.median(seconds(short + steps) - seconds(short) for _ in range(repeats)) / steps


def bare_step_seconds(llm: transom.LLM, batch: int, context: int) -> float:
    """It overwrites the pool's first pages, which earlier answers have filled, and so ends by dropping the pool."""
    probe, length = Probe(llm), context + BARE_STEPS // 2
    bucket = Bucket(
        kind=StepKind.DECODE,
        tokens=batch,
        seqs=batch,
        steps=BARE_STEPS,
        widths=probe.buckets[0].widths,
        temperature_only=True,
    )
    params, start = transom.SamplingParams(temperature=0), length - BARE_STEPS
    sequences = [
        Sequence(tokens=[0] * (start + 1), params=params, max_len=length + 1, slot=row) for row in range(batch)
    ]
    table = np.arange(batch * -(-length // probe.layout.page_size)).reshape(batch, -1)
    chunks = [Chunk(sequence, start, length) for sequence in sequences]
    work = Batch(StepKind.DECODE, chunks, BARE_STEPS, [table], np.full((1, batch), length), np.zeros(0), [], [], [], [])
    step, inputs = probe.compiler.get(bucket), jax.device_put(bucket.pack(work, num_slots=0))

    def call() -> jax.Array:
        *probe.buffers, output = step(probe.weights, *probe.buffers, *inputs)
        return output.samples

    seconds = seconds_per_call(call, jax.block_until_ready, calls=2) / BARE_STEPS
    assert np.isfinite(np.asarray(call())[1].view(np.float32)).all()
    llm.sleep()
    return seconds


def transom_generate(llm: transom.LLM) -> Generate:
    def generate(prompts: np.ndarray, new_tokens: int) -> None:
        params = transom.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        results = llm.generate(prompts, params, use_tqdm=False)
        assert all(len(r.outputs[0].token_ids) == new_tokens and r.num_cached_tokens == 0 for r in results)
        assert llm.stats()["preemptions"] == 0

    return generate


def transformers_generate(config: dict[str, Any]) -> Generate:
    import torch
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, eos_token_id=None)).eval()

    def generate(prompts: np.ndarray, new_tokens: int) -> None:
        ids = torch.from_numpy(prompts)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)
        assert out.shape[1] == ids.shape[1] + new_tokens

    return generate


def bytes_per_step(model: Any, config: dict[str, Any], batch: int, context: int) -> int:
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    unread = 0 if config["tie_word_embeddings"] else model.embed_tokens.weight.nbytes
    return weights - unread + batch * context * kv_elements_per_token(config) * model.dtype.itemsize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="SHAPE[+fp8]:BATCH:CONTEXT", help=", ".join(LLAMA_SHAPES))
    parser.add_argument("--backend", default="auto", help="as attention_backend")
    parser.add_argument("--mesh", action="store_true", help="run on a mesh of one device")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of answers to take the median of")
    args = parser.parse_args()
    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    cases = [case.split(":") for case in args.cases or (GPU_CASES if on_gpu else CPU_CASES)]
    cases = [(name, int(batch), int(context)) for name, batch, context in cases]
    configs = {name: config_of(name.partition("+")[0]) for name, _, _ in cases}
    timing = {"steps": 256 if on_gpu else 64, "repeats": args.repeats}
    mesh = jax.sharding.Mesh([device], ("tensor",)) if args.mesh else None

    peers = {}
    if not on_gpu and importlib.util.find_spec("torch"):
        for name, *size in (case for case in cases if case[0] in LLAMA_SHAPES):  # It has no FP8.
            config = configs[name]
            peers[name, *size] = step_seconds(transformers_generate(config), config["vocab_size"], *size, **timing)
    ceiling = read_ceiling()

    print(f"{device.device_kind}, JAX {jax.__version__}, read ceiling {ceiling / 1e12:.3g} TB/s. Milliseconds a step:")
    print("| shape | batch x context | attention | floor | bare | Transom | peer | speed against peer |")
    print("|" + "---|" * 8)
    for name, config in configs.items():
        model = dummy_model(config, name.partition("+")[2] or None)
        with transom.LLM(model, attention_backend=args.backend, mesh=mesh) as llm:
            if on_gpu:
                llm.warmup()
            for size in (size for case_name, *size in cases if case_name == name):
                ours = step_seconds(transom_generate(llm), config["vocab_size"], *size, **timing)
                floor, peer = bytes_per_step(model, config, *size) / ceiling, peers.get((name, *size))
                row = [name, f"{size[0]} x {size[1]:,}", llm.stats()["attention_backend"]]
                row += [f"{floor * 1e3:.2f}", f"{bare_step_seconds(llm, *size) * 1e3:.3f}" if on_gpu else ""]
                row += [f"{ours * 1e3:.3f}"]
                row += [f"{peer * 1e3:.3f}", f"{peer / ours:.2f}x"] if peer else ["none", ""]
                print(f"| {' | '.join(row)} |", flush=True)
        del model
        gc.collect()


if __name__ == "__main__":
    main()
