"""Tiny random checkpoints written by transformers, and its eager attention as the reference."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.probe import Probe, steps_per_call
from transom import LLM, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 256
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}
SMALL = {"dtype": "float32", "page_size": 4, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**20}
SMALL |= {"max_num_batched_tokens": 128}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 24,
    "rope_parameters": GEMMA_ROPE,
}
ALTERNATING = {"sliding_window": 8, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 8,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 5.0,
}
NEMOTRON = {"num_hidden_layers": ..., "hybrid_override_pattern": "M*-M", "mamba_num_heads": 4, "mamba_head_dim": 8}
NEMOTRON |= {"n_groups": 2, "ssm_state_size": 6, "chunk_size": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}
QWEN3_5 = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 0.5}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
TINY_CONFIGS = {
    "mistral": {"num_hidden_layers": 2, "sliding_window": 8},
    "qwen2": {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"num_hidden_layers": 2, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"num_hidden_layers": 2, "num_experts": 6, "mlp_only_layers": [0], "norm_topk_prob": True},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "gemma4_text": GEMMA4,
    "gpt_oss": ALTERNATING
    | {"num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 32}
    | {"swiglu_limit": 1.0},
    "bloom": dict.fromkeys(("head_dim", "num_key_value_heads", "max_position_embeddings"), ...)
    | {"num_hidden_layers": 2, "num_attention_heads": 6, "hidden_size": 96},
    "nemotron_h": NEMOTRON
    | _EXPERTS
    | {"hybrid_override_pattern": "M*EM-", "moe_shared_expert_intermediate_size": 24, "n_routed_experts": 8}
    | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 0.5},
    "mixtral": {"num_hidden_layers": 1, "num_local_experts": 4, "intermediate_size": 32, "sliding_window": 8},
    "ministral3": {"num_hidden_layers": 1, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "phi3": {"num_hidden_layers": 1, "sliding_window": 8, "partial_rotary_factor": 0.75, "pad_token_id": None},
    "olmo3": ALTERNATING | {"rope_parameters": GEMMA_ROPE | {"full_attention": YARN}, "pad_token_id": None},
    "smollm3": {"num_hidden_layers": 2, "no_rope_layer_interval": 2, "pad_token_id": None, "bos_token_id": None},
    "gpt2": dict.fromkeys(("head_dim", "num_key_value_heads", "intermediate_size"), ...)
    | {"num_hidden_layers": 2, "n_inner": 96, "scale_attn_by_inverse_layer_idx": True, "bos_token_id": None},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | _SHARED_EXPERT | {"intermediate_size": ...},
    "qwen3_next": QWEN3_5 | _SHARED_EXPERT | {"mlp_only_layers": [0], "norm_topk_prob": False},
}
# They add no new kind of layer to the engine, so tests of the engine's own features run them only with `--slow`.
MINOR = ("mixtral", "ministral3", "phi3", "olmo3", "smollm3", "gpt2", "qwen3_5_moe_text", "qwen3_next")
MAIN_FIRST = [pytest.param(name, marks=pytest.mark.slow) if name in MINOR else name for name in TINY_CONFIGS]


@dataclasses.dataclass
class Tiny:
    """A checkpoint's folder, and the transformers model that wrote it."""

    folder: Path
    reference: transformers.PreTrainedModel

    @classmethod
    def write(cls, folder, model_type, std=0.2, **fields):
        """Writes a checkpoint with `SIZES` and `fields` as its config. A value of `...` omits a field.

        The weights are large enough that a mistake in attention moves the logits.
        """
        fields = {key: value for key, value in (SIZES | fields).items() if value is not ...}
        config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(fields)))
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        set_limits(model, fields)
        gains = () if model_type in ("gemma2", "gemma3", "gemma3_text") else ("norm", "ln_", "scal")
        if model_type.startswith(("qwen3_5", "qwen3_next")):  # Their other norms add 1 to the weight, as Gemma's do.
            gains = ("linear_attn.norm",)
        stored = [(name, buffer) for name, buffer in model.named_buffers() if name in model.state_dict()]
        for name, tensor in (*model.named_parameters(), *stored):
            torch.nn.init.normal_(tensor, any(each in name for each in gains) and "bias" not in name, std)
        model.save_pretrained(folder, max_shard_size="250KB")
        return cls(folder, model)

    def copy(self, parent):
        return Tiny(shutil.copytree(self.folder, parent / "copy"), self.reference)

    def edit(self, name="config.json", **changes):
        """Changes fields of one of the checkpoint's JSON files."""
        path = self.folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
        return self

    def llm(self, decode_steps=1, chunk=None, **options):
        """Returns a small engine. `chunk` lowers only the scheduler's token budget, so that tests share programs."""
        with steps_per_call(decode=decode_steps):
            llm = LLM(self.folder, **SMALL | options)
        if chunk:
            Probe(llm).limit_chunks(chunk)
        return llm

    def logits(self, tokens):
        with torch.no_grad():
            return self.reference(torch.tensor(np.asarray(tokens)), use_cache=False).logits

    def check(self, results, atol=1e-4):
        """Asserts that every log-probability that Transom reported, at every step, equals the reference's."""
        assert results
        for result, out in ((each, out) for each in results for out in each.outputs):
            assert out.finish_reason in ("stop", "length")
            logits = self.logits([result.prompt_token_ids + out.token_ids[:-1]])[0, len(result.prompt_token_ids) - 1 :]
            steps = zip(
                logits.log_softmax(-1).numpy(), out.token_ids, out.token_logprobs, out.top_logprobs, strict=True
            )
            for expected, token, logprob, top in steps:
                np.testing.assert_allclose([logprob, *top.values()], expected[[token, *top]], rtol=0, atol=atol)
                assert max(top.values()) >= expected.max() - atol


def set_limits(model, fields):
    """Sets two limits from the config. transformers 5.17 has constants in their place, and later versions read them."""
    for field, attribute in (("swiglu_limit", "limit"), ("time_step_limit", "time_step_limit")):
        for module in model.modules():
            if field in fields and hasattr(module, attribute):
                setattr(module, attribute, fields[field])


def random_prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCAB, size=length).tolist() for length in lengths]


def params(max_tokens, **changes):
    """Returns seeded sampling parameters. They are not greedy, since a tiny model would then repeat one token."""
    return SamplingParams(**{"max_tokens": max_tokens, "logprobs": 20, "ignore_eos": True, "seed": 0} | changes)
