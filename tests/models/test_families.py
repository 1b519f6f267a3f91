import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import transom
from tests.tiny import GEMMA, GEMMA_ROPE, LLAMA3_ROPE, Tiny, params, random_prompts

TOKENS = np.array(random_prompts(64, 64))
VARIANTS = {
    "llama-tied-group-3": ("llama", {"tie_word_embeddings": True, "num_attention_heads": 6, "hidden_size": 48}),
    "llama-biases-multi-head": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "gemma-untied-capped": (
        "gemma3_text",
        GEMMA | {"tie_word_embeddings": False, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0},
    ),
}


def assert_dense_parity(tiny):
    logits = jax.jit(lambda model, tokens: model(tokens))(transom.load(tiny.folder, dtype="float32"), TOKENS)
    np.testing.assert_allclose(logits, tiny.logits(TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_dense_and_paged_match_transformers_far_past_the_window(family, request):
    tiny = request.getfixturevalue(family)
    assert_dense_parity(tiny)
    tiny.check(tiny.llm().generate(random_prompts(1, 13, 70), params(100)))


@pytest.mark.parametrize("name", VARIANTS)
def test_config_variants_match_transformers(name, tmp_path):
    model_type, fields = VARIANTS[name]
    assert_dense_parity(Tiny.write(tmp_path, model_type, **fields))


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_older_flat_rope_spellings(type_key, llama, gemma, tmp_path):
    scaling = {type_key: "llama3"} | {key: value for key, value in LLAMA3_ROPE.items() if "rope" not in key}
    flat = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": scaling, "head_dim": None}
    assert_dense_parity(llama.copy(tmp_path / "llama").edit(**flat))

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
