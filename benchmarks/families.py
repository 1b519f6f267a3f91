"""Decoding with sliding windows, experts and Mamba layers, through `LLM.generate`, on random weights.

A step's floor is the bytes that a token needs over the read ceiling: the weights without unchosen experts or unread
embeddings, the keys and values in view, and the recurrent states, which it also writes.
"""

import argparse
import gc
import os
from unittest import mock

import jax
from decode import dummy_model, step_seconds, transom_generate
from timing import read_ceiling

import transom
from transom.kvcache.layout import KVLayout, Reach
from transom.models.causal_lm import anatomy
from transom.models.weights import parameters

FIELDS = ("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
FIELDS += ("num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {
    "gemma-3-27b": (("gemma3_text", 62, 5376, 21504, 32, 16, 128, 262208), {"sliding_window": 1024}),
    "gpt-oss-20b": (
        ("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088),
        {"num_local_experts": 32, "num_experts_per_tok": 4},
    ),
    "nemotron-h-8b": (
        ("nemotron_h", 52, 4096, 21504, 32, 8, 128, 131072),
        {"hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-"},
    ),
}
STEPS = 128


def bytes_per_token(model: transom.models.CausalLM, config: dict, context: int) -> int:
    total, found = 0, anatomy(model)
    for name, leaf in parameters(model).items():
        share = config["num_experts_per_tok"] / len(leaf) if ".experts." in name else 1
        total += 0 if name == "embed_tokens.weight" and model.lm_head is not None else int(leaf.nbytes * share)
    vectors = sum(min(context, spec.window or context) * spec.kv_heads * spec.head_dim for spec in found.attention)
    return total + 2 * vectors * model.dtype.itemsize + 2 * sum(spec.state_bytes for spec in found.recurrent)


def decode(llm: transom.LLM, vocab: int, batch: int, context: int, repeats: int) -> float:
    seqs = min(each.seqs for each in llm._runner._buckets if each.decode_steps and each.seqs >= batch)
    prompts = [each for each in llm._runner._buckets if not each.decode_steps][-1:]
    llm._runner._buckets = prompts + [each for each in llm._runner._buckets if each.decode_steps and each.seqs == seqs]
    return step_seconds(transom_generate(llm), vocab, batch, context, steps=STEPS, repeats=repeats)


def windows(model: transom.models.CausalLM, context: int) -> None:
    """Both ways attend to the same keys, each at the largest batch that the same pool holds."""
    plan, budget, speeds = KVLayout.plan, None, []

    def full_length(layers: list, **options: object) -> KVLayout:
        return plan([(Reach(None), geometry) for _, geometry in layers], **options)

    for name, planner in (("per-window", plan), ("full-length", full_length)):
        with mock.patch.object(KVLayout, "plan", planner):
            llm = transom.LLM(model, max_model_len=context + 4 * STEPS, max_num_seqs=64, kv_cache_memory_bytes=budget)
        with llm:
            budget, limits = llm.stats()["kv_cache_memory_bytes"], llm._limits
            feeding, decoding = (
                llm._layout.sequence_pages(limits.max_model_len, unread)
                for unread in (limits.max_uncommitted, 2 * limits.decode_steps)
            )
            batch = min(1 + (limits.num_pages - feeding) // decoding, limits.max_num_seqs)
            speeds.append(batch / decode(llm, model.vocab_size, batch, context, repeats=1))
        print(f"{name} pages in {budget / 2**30:.1f} GiB: {batch} x {context:,}, {speeds[-1]:.1f} tokens/s", flush=True)
    print(f"Per-window pages give {speeds[0] / speeds[1]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--windows", type=int, metavar="CONTEXT", help="also compare with full-length pages")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # Gemma-3-27B is two thirds of an H100.
    ceiling = read_ceiling()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, read ceiling {ceiling / 1e12:.3g} TB/s")
    for name in args.shapes or SHAPES:
        config = dict(zip(FIELDS, SHAPES[name][0], strict=True)) | SHAPES[name][1]
        model = dummy_model(config)
        with transom.LLM(model, max_model_len=4096, max_num_seqs=1, kv_cache_memory_bytes=2**32) as llm:
            seconds, backend = (
                decode(llm, model.vocab_size, 1, args.context, repeats=3),
                llm.stats()["attention_backend"],
            )
        floor = bytes_per_token(model, config, args.context) / ceiling
        print(f"{name}, {backend}: {seconds * 1e3:.2f} ms a token, {floor / seconds:.0%} of the ceiling", flush=True)
        if args.windows and "sliding_window" in config:
            windows(model, args.windows)
        del model, llm
        gc.collect()


if __name__ == "__main__":
    main()
