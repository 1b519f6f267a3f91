"""Each model family's logits and gradients against transformers, on tiny random checkpoints."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import transom
from tests.support.probe import Probe, admitting_whatever_fits_now, side_files
from tests.support.shapes import few_shapes
from tests.support.tiny import (
    ALTERNATING,
    GEMMA,
    GEMMA4,
    GEMMA_ROPE,
    LLAMA3_ROPE,
    MAIN_FIRST,
    MINOR,
    NEMOTRON,
    QWEN3_5,
    SIZES,
    TINY_CONFIGS,
    YARN,
    Tiny,
    params,
    random_prompts,
)
from transom.engine.text.tokenizer import configured_eos_ids

TOKENS = np.array(random_prompts(64, 64))
VARIANTS = {
    "llama-tied-group-3": ("llama", {"tie_word_embeddings": True, "num_attention_heads": 6, "hidden_size": 48}),
    "llama-biases-multi-head": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "gemma-untied-capped": (
        "gemma3_text",
        GEMMA | {"tie_word_embeddings": False, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0},
    ),
    "mistral-no-window": ("mistral", {"num_hidden_layers": 1, "sliding_window": None}),
    "ministral": ("ministral", ALTERNATING),
    "gemma2-no-caps": ("gemma2", ALTERNATING | {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "qwen3-moe-windows": (
        "qwen3_moe",
        TINY_CONFIGS["qwen3_moe"]
        | {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": False, "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 5},
    ),
    "gemma4-experts": (
        "gemma4_text",
        ALTERNATING
        | {"hidden_size_per_layer_input": 0, "global_head_dim": 32, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "phi-longrope": (
        "phi3",
        TINY_CONFIGS["phi3"]
        | {"original_max_position_embeddings": 16}
        | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.5, 2, 3] * 2}},
    ),
    "qwen3.5-yarn-tied": (
        "qwen3_5_text",
        QWEN3_5 | {"tie_word_embeddings": True, "attention_bias": True, "rope_parameters": YARN},
    ),
    "gpt2-unscaled": ("gpt2", TINY_CONFIGS["gpt2"] | {"scale_attn_weights": False, "n_inner": None}),
    "bloom-normed-residual": ("bloom", TINY_CONFIGS["bloom"] | {"apply_residual_connection_post_layernorm": True}),
    "nemotron-latent": (
        "nemotron_h",
        TINY_CONFIGS["nemotron_h"]
        | {"hybrid_override_pattern": "M*E", "moe_latent_size": 16, "mlp_bias": True, "use_bias": True}
        | {
            "use_conv_bias": False,
            "time_step_limit": [0.3, 0.9],
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
}


dense = jax.jit(lambda model, tokens: model(tokens))


def tiny_of(model_type, folder, **fields):
    """With the usual deviation, one ulp of Qwen3.5 MoE's weights moves transformers' own logits by more than 1e-4."""
    std = 0.15 if model_type == "qwen3_5_moe_text" else 0.2
    return Tiny.write(folder, model_type, std, **TINY_CONFIGS[model_type] | fields)


def assert_dense_parity(tiny, tokens=TOKENS):
    logits = dense(transom.load(tiny.folder, dtype="float32"), tokens)
    np.testing.assert_allclose(logits, tiny.logits(tokens), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_dense_and_paged_match_transformers_far_past_the_window(family, request):
    tiny = request.getfixturevalue(family)
    assert_dense_parity(tiny)
    tiny.check(tiny.llm().generate(random_prompts(1, 13, 70), params(100)))


@pytest.mark.parametrize("model_type", MAIN_FIRST)
def test_each_family_matches_transformers_in_chunks_and_mixed_batches(model_type, tmp_path):
    tiny = tiny_of(model_type, tmp_path)
    assert_dense_parity(tiny)
    llm = few_shapes(tiny.llm(max_num_batched_tokens=24))
    tiny.check(llm.generate(random_prompts(1, 13, 70, 3, 29), params(30)))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*MINOR, "qwen3_5_text"])
@admitting_whatever_fits_now()
def test_families_match_transformers_through_drafts_preemption_and_prefix_hits(model_type, tmp_path):
    unbounded = {"sliding_window": None} if model_type in ("mixtral", "phi3") else {}  # Or nothing is preempted.
    tiny = tiny_of(model_type, tmp_path, **unbounded)
    prompts = random_prompts(9, 30, 21, 2, 5, 1)
    options = {"max_model_len": 80, "max_num_batched_tokens": 32, "max_num_seqs": 6}
    options["speculative"] = transom.DraftModel(tiny.folder, back_off=False)
    with pytest.raises(ValueError, match="too small for one sequence") as refusal:
        tiny.llm(**options, kv_cache_memory_bytes=1)
    least = int(re.search(r"need ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    # Beside one sequence, a hybrid needs room for a state to continue from.
    layout = Probe(tiny.llm(**options, kv_cache_memory_bytes=least)).layout
    llm = few_shapes(tiny.llm(**options, kv_cache_memory_bytes=least + 4 * layout.slot_bytes))

    [first], [again] = (llm.generate(prompts[1] + more, params(4)) for more in ([], [7]))
    tiny.check([first, again])
    assert again.num_cached_tokens >= 20
    tiny.check(llm.generate(prompts, params(45)))
    assert llm.stats()["preemptions"] > 0
    assert llm.stats()["accepted_tokens"] > 40


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_config_variants_match_transformers(name, tmp_path):
    model_type, fields = VARIANTS[name]
    assert_dense_parity(Tiny.write(tmp_path, model_type, **fields))


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_flat_rope_spellings(type_key, llama, gemma, tmp_path):
    scaling = {type_key: "llama3"} | {key: value for key, value in LLAMA3_ROPE.items() if "rope" not in key}
    flat = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": scaling, "head_dim": None}
    assert_dense_parity(llama.copy(tmp_path / "llama").edit(**flat))
    added = {"rope_parameters": {"rope_type": "default", "rope_theta": 500}, "rope_scaling": scaling}
    assert_dense_parity(llama.copy(tmp_path / "added").edit(**added))

    fields = {
        "rope_parameters": {
            kind: settings | {"rope_theta": 300.0 + len(kind) ** 2} for kind, settings in GEMMA_ROPE.items()
        }
    }
    tiny = Tiny.write(tmp_path / "gemma", "gemma3_text", **GEMMA | fields)
    assert_dense_parity(tiny)
    thetas = {kind: settings["rope_theta"] for kind, settings in fields["rope_parameters"].items()}
    flat = {"rope_theta": thetas["full_attention"], "rope_local_base_freq": thetas["sliding_attention"]}
    flat |= {"rope_scaling": {type_key: "linear", "factor": 8}, "layer_types": None, "sliding_window_pattern": 3}
    assert_dense_parity(tiny.edit(rope_parameters=None, **flat))


def test_gemma_rope_defaults_apply_when_the_config_omits_them(gemma, tmp_path):
    changes = {"rope_parameters": None, "tie_word_embeddings": None, "rope_scaling": {"type": "linear", "factor": 8}}
    assert_dense_parity(gemma.copy(tmp_path).edit(**changes))


def test_other_spellings_of_gemma_4_and_nemotron_h(tmp_path):
    fields = {"per_layer_config": None, "global_head_dim": 32}
    assert_dense_parity(Tiny.write(tmp_path / "gemma", "gemma4_text", **GEMMA4).edit(**fields))
    fields = {"layers_block_type": None, "hybrid_override_pattern": "M*-M", "head_dim": None, "attention_head_dim": 16}
    fields |= {"n_groups": None, "mamba_n_groups": 2, "time_step_limit": [0.0, float("inf")]}
    assert_dense_parity(Tiny.write(tmp_path / "nemotron", "nemotron_h", **NEMOTRON).edit(**fields))


@pytest.mark.parametrize(("model_type", "text"), [("gemma3", GEMMA), ("gemma4", GEMMA4)])
def test_multimodal_gemma_loads_its_text_part(model_type, text, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {
        "num_key_value_heads": 1,
        "head_dim": 8,
        "image_size": 28,
        "patch_size": 14,
        "position_embedding_size": 8,
    }
    fields = {"text_config": SIZES | text | {"eos_token_id": 7}, "vision_config": vision, "mm_tokens_per_image": 1}
    tiny = Tiny.write(tmp_path, model_type, std=0.1, **dict.fromkeys(SIZES, ...), **fields)
    assert "vision_tower" in (tmp_path / "model.safetensors.index.json").read_text()
    assert_dense_parity(tiny)
    (tmp_path / "generation_config.json").unlink()
    assert configured_eos_ids(side_files(transom.load(tmp_path))) == {7}


@pytest.mark.slow
@pytest.mark.skipif("gemma4_unified" not in transformers.CONFIG_MAPPING, reason="this transformers lacks it")
def test_a_unified_gemma_4_loads_its_text_part(tmp_path):
    text = ALTERNATING | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    vision = {"mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16, "patch_size": 2}
    fields = {"text_config": SIZES | text, "vision_config": vision, "audio_config": {"audio_embed_dim": 8}}
    assert_dense_parity(Tiny.write(tmp_path, "gemma4_unified", std=0.1, **dict.fromkeys(SIZES, ...), **fields))


@pytest.mark.slow
def test_gradients_pass_through_experts_and_mamba(tmp_path):
    tiny = Tiny.write(tmp_path, "nemotron_h", **TINY_CONFIGS["nemotron_h"] | {"hybrid_override_pattern": "M*E"})
    grads = jax.jit(jax.grad(lambda model: jnp.sin(model(TOKENS)).mean()))(transom.load(tmp_path, dtype="float32"))
    mamba, _, sparse = (layer.mixer for layer in tiny.reference.model.layers)
    loss = tiny.reference(torch.tensor(TOKENS), use_cache=False).logits.sin().mean()
    rates, experts = torch.autograd.grad(loss, [mamba.A_log, sparse.experts.up_proj])
    for ours, theirs in [
        (grads.layers[0].mixer.A_log, rates),
        (grads.layers[2].mixer.experts.up_proj.weight, experts.mT),
    ]:
        np.testing.assert_allclose(ours[...], theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())
        assert theirs.abs().max() > 1e-5


def test_gradients_match_transformers(gemma):
    model = transom.load(gemma.folder, dtype="float32")
    grads = jax.jit(jax.grad(lambda model: jnp.sin(model(TOKENS)).mean()))(model)
    weight = gemma.reference.model.layers[0].self_attn.o_proj.weight
    [expected] = torch.autograd.grad(gemma.reference(torch.tensor(TOKENS)).logits.sin().mean(), weight)
    np.testing.assert_allclose(grads.layers[0].self_attn.o_proj.weight[...], expected.T, rtol=0, atol=1e-6)
    assert expected.abs().max() > 1e-4


def test_merged_leaves_are_ordered_by_kv_head(llama):
    layer, theirs = transom.load(llama.folder, dtype="float32").layers[1], llama.reference.model.layers[1]
    qkv, gate_up = layer.self_attn.qkv_proj.weight[...], layer.mlp.gate_up_proj.weight[...]
    assert (qkv.shape, gate_up.shape) == ((64, 2, 4, 16), (64, 2, 96))
    np.testing.assert_array_equal(qkv[:, 1, 0], theirs.self_attn.q_proj.weight.detach()[32:48].T)
    np.testing.assert_array_equal(qkv[:, 1, 3], theirs.self_attn.v_proj.weight.detach()[16:].T)
    np.testing.assert_array_equal(gate_up[:, 1], theirs.mlp.up_proj.weight.detach().T)


@pytest.mark.parametrize("token", [-1, 256, 2**32 + 1])
def test_an_id_outside_the_vocabulary_is_nan_in_a_dense_call(llama, token):
    logits = transom.load(llama.folder)(np.array([[token], [3]]))
    assert np.isnan(logits[0]).all()
    assert np.isfinite(logits[1]).all()
