"""What a round of speculation costs beside a plain step, through `LLM.generate`, on random weights.

Random drafts are never accepted, so with them a token costs one whole round. For the scripted figure, a logit bias
makes the model repeat one token, and the drafts are overwritten so that exactly two are right. Qwen3.5 drafts with
its MTP head, and other shapes with EAGLE-3. A bias takes the whole sampler, as top-k and top-p do.
"""

import argparse
import gc
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from decode import dummy_model, keep_few_steps, step_seconds
from shapes import SHAPES, config_of

import transom

FORCED = 7
DRAFT_VOCAB = 32000  # As in published EAGLE-3 heads.
SCRIPT = np.array([FORCED, FORCED, FORCED + 1, FORCED + 1])


class Constant(transom.Proposer):
    """It costs nothing, which leaves the verifier's time."""

    parents, back_off = (-1, 0, 1, 2), False

    def propose(self, context: transom.DraftContext) -> jax.Array:
        return jnp.tile(SCRIPT, (len(context.lengths), 1))


def scripted(drafts: jax.Array) -> jax.Array:
    return jnp.where(drafts < 0, drafts, SCRIPT[None, : drafts.shape[1]])  # XLA must still compute them.


class ScriptedEagle(transom.Eagle3):
    def propose(self, context: transom.DraftContext) -> jax.Array:
        return scripted(super().propose(context))


class ScriptedMTP(transom.MTP):
    def propose(self, context: transom.DraftContext) -> jax.Array:
        return scripted(super().propose(context))


def token_seconds(
    llm: transom.LLM, vocab: int, batch: int, context: int, bias: dict | None = None
) -> tuple[float, str]:
    """Seconds for a token of each sequence, and what was drafted meanwhile."""

    def generate(prompts: np.ndarray, new_tokens: int) -> None:
        params = transom.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logit_bias=bias)
        assert all(result.num_cached_tokens == 0 for result in llm.generate(prompts, params, use_tqdm=False))

    # A GPU's calls yield 8 plain tokens or 12 scripted ones. With a multiple of both, neither ends on wasted steps.
    steps, before = 264 if jax.default_backend() == "gpu" else 48, llm.stats()
    seconds = step_seconds(generate, vocab, batch, context, steps=steps, repeats=3)
    rounds, accepted = (llm.stats()[name] - before[name] for name in ("draft_rounds", "accepted_tokens"))
    return seconds, f"{rounds} rounds of {1 + accepted / rounds:.2f} tokens" if rounds else ""


def has_mtp(config: dict) -> bool:
    return config["model_type"].startswith("qwen3_5")


def cases(model: transom.models.CausalLM, config: dict) -> list[tuple[transom.Proposer | None, dict]]:
    """Each proposer, and the logit bias of each of its cases."""
    if has_mtp(config):
        name, useless = "MTP", transom.MTP()
        useful = {name: ScriptedMTP(), f"MTP over {DRAFT_VOCAB:,} ids": ScriptedMTP(draft_vocab_size=DRAFT_VOCAB)}
    else:
        with tempfile.TemporaryDirectory() as folder:
            fields = config | {"num_hidden_layers": 1, "draft_vocab_size": DRAFT_VOCAB}
            (Path(folder) / "config.json").write_text(json.dumps(fields))
            name, useless = "EAGLE-3", transom.Eagle3(folder, load_format="dummy").bind(model)
            useful = {
                label: ScriptedEagle(folder, load_format="dummy", quantization=quantization).bind(model)
                for label, quantization in ((name, None), ("EAGLE-3 in FP8", "fp8"))
            }
    for proposer in useful.values():
        proposer.back_off = False
    forced = {FORCED: 100.0}
    return [
        (None, {"plain": None, "plain with the bias": forced}),
        (Constant(), {"verifying 4 drafts": None}),
        *(
            (proposer, {f"a whole round of {label}": None, f"{label}, scripted to 3 tokens a round": forced})
            for label, proposer in useful.items()
        ),
        (useless, {f"useless {name} drafts, backing off": None}),
    ]


def engine(model: transom.models.CausalLM, proposer: transom.Proposer | None, batch: int) -> transom.LLM:
    pool = 2**30 + batch * 2**28
    llm = transom.LLM(model, speculative=proposer, max_num_seqs=batch, max_model_len=4096, kv_cache_memory_bytes=pool)
    keep_few_steps(llm, batch)
    return llm


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b" if on_gpu else "smollm2-135m")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=1024 if on_gpu else 128)
    args = parser.parse_args()
    config = config_of(args.shape)
    model, plain = dummy_model(config | ({"mtp_num_hidden_layers": 1} if has_mtp(config) else {})), {}
    print(f"{args.shape} on {jax.devices()[0].device_kind}, JAX {jax.__version__}, {args.batch} x {args.context}:")
    print("| case | ms a token | speed against plain | |\n|---|---|---|---|")
    for proposer, biases in cases(model, config):
        with engine(model, proposer, args.batch) as llm:
            llm.warmup()
            for name, bias in biases.items():
                seconds, drafted = token_seconds(llm, config["vocab_size"], args.batch, args.context, bias)
                speed = plain.setdefault(bias is None, seconds) / seconds
                print(f"| {name} | {seconds * 1e3:.3f} | {speed:.2f}x | {drafted} |", flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
