import json
import re
import shutil
import types

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import transom
from tests.support.tiny import SIZES, TINY_CONFIGS, Tiny
from transom.models.checkpoint import load as loading
from transom.pallas_kernels.moe.api import Grouping

NORM = "model.layers.1.input_layernorm.weight"


def assert_same_weights(a, b):
    assert jax.tree.structure(a.layers) == jax.tree.structure(b.layers)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def rewrite(tiny, change):
    """Replaces the shards by a single file of `change(tensors)`."""
    tensors = {}
    for path in tiny.folder.glob("model*.safetensors"):
        tensors |= load_file(path)
        path.unlink()
    save_file(change(tensors), tiny.folder / "model.safetensors")
    return tiny.folder


@pytest.fixture
def copy(llama, tmp_path):
    return llama.copy(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
    ],
)
def test_a_damaged_shard_is_named(copy, damage, message):
    _, shard, _ = sorted(copy.folder.glob("*.safetensors"))
    damage(shard)
    with pytest.raises((ValueError, FileNotFoundError), match=f"{shard.name} {message}"):
        transom.load(copy.folder)


def test_a_stray_safetensors_file_is_ignored(llama, copy):
    for name in ("consolidated.safetensors", "z.safetensors"):
        save_file({NORM: np.zeros(64, np.float32)}, copy.folder / name)
    assert_same_weights(transom.load(copy.folder), transom.load(llama.folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {NORM: t[NORM][:60]}, rf"{NORM} has shape \[60\], but the config needs \[64\]"),
        (lambda t: {k: v for k, v in t.items() if k != NORM}, f"lacks the tensor {NORM}"),
        (lambda t: t | {"model.extra.weight": t[NORM]}, "no place for: model.extra.weight"),
        (lambda t: t | {NORM: t[NORM].astype(np.int8)}, f"{NORM} is stored as I8"),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, message):
    with pytest.raises(ValueError, match=message):
        transom.load(rewrite(copy, change))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].copy()},
        lambda t: {k.replace("model.embed_tokens", "lm_head"): v for k, v in t.items()},
        lambda t: {k.removeprefix("model."): v for k, v in t.items()},
        lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)},
    ],
)
def test_other_ways_to_store_the_same_weights(gemma, tmp_path, change):
    assert_same_weights(transom.load(rewrite(gemma.copy(tmp_path), change)), transom.load(gemma.folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not a supported architecture"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not a supported RoPE type"),
        ({"rope_scaling": {"type": "linear"}}, "has no 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "xielu"}, "'xielu' is not a supported activation"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"hidden_size": "64"}, "hidden_size = '64' must be a positive number"),
        ({"num_key_value_heads": 3}, "not a multiple of 3"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq' cannot be read"),
    ],
)
def test_a_bad_config_is_named(copy, changes, message):
    with pytest.raises(ValueError, match=message):
        transom.load(copy.edit(**changes).folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(llama, copy, encoding):
    for path in copy.folder.glob("*.json"):
        path.write_text(f"\n{path.read_text()}\n\n", encoding=encoding, newline="\r\n")
    assert_same_weights(transom.load(copy.folder), transom.load(llama.folder))


def test_an_index_cannot_point_outside_its_folder(copy):
    copy.edit("model.safetensors.index.json", weight_map={NORM: "../other.safetensors"})
    with pytest.raises(ValueError, match="not a file in its folder"):
        transom.load(copy.folder)


def test_experts_load_fused_or_one_by_one(tmp_path):
    tiny = Tiny.write(tmp_path, "qwen3_moe", **TINY_CONFIGS["qwen3_moe"])
    apart = transom.load(tmp_path)
    fused = {name: x.numpy() for name, x in tiny.reference.state_dict().items()}
    missing = "model.layers.1.mlp.experts.4.up_proj.weight"
    with pytest.raises(ValueError, match=f"lacks the tensor {missing}"):
        transom.load(rewrite(tiny, lambda tensors: {name: x for name, x in tensors.items() if name != missing}))
    assert_same_weights(transom.load(rewrite(tiny, lambda _: fused)), apart)


def test_mxfp4_expands_as_in_transformers_and_saves_unquantised(tmp_path):
    tiny = Tiny.write(tmp_path / "plain", "gpt_oss", **TINY_CONFIGS["gpt_oss"])
    rng = np.random.default_rng(0)
    quantised = tiny.copy(tmp_path).edit(quantization_config={"quant_method": "mxfp4"})
    packed = {}
    plain = {}
    for name, x in tiny.reference.state_dict().items():
        if name.endswith("_proj"):
            shape = len(x), x.shape[2], x.shape[1] // 32
            parts = rng.integers(256, size=(*shape, 16), dtype=np.uint8), rng.integers(110, 130, shape, np.uint8)
            packed[f"{name}_blocks"], packed[f"{name}_scales"] = parts
            plain[name] = convert_moe_packed_tensors(*map(torch.tensor, parts)).float().numpy()
    assert len(plain) == 4
    rewrite(quantised, lambda tensors: {name: x for name, x in tensors.items() if name not in plain} | packed)
    model = transom.load(quantised.folder, dtype="bfloat16")
    assert_same_weights(model, transom.load(rewrite(tiny, lambda tensors: tensors | plain), dtype="bfloat16"))
    transom.save(model, tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    assert_same_weights(transom.load(tmp_path / "saved", dtype="bfloat16"), model)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 7}, "more than the 6 experts"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers = 3 leaves"),
        ("gemma4_text", {"per_layer_config": {"02": {"sliding_window": 3}}}, "sliding_window = 3 cannot differ"),
        ("gpt_oss", {"quantization_config": {"quant_method": "gptq"}}, "'gptq' cannot be read"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, "must give each layer's kind"),
        ("nemotron_h", {"n_groups": 3}, "n_groups = 3 does not divide"),
        ("nemotron_h", {"topk_group": 5}, "n_group = 4 does not fit"),
    ],
)
def test_a_bad_config_of_another_family_is_named(model_type, changes, message, tmp_path):
    fields = {key: x for key, x in (SIZES | TINY_CONFIGS[model_type] | changes).items() if x is not ...}
    with pytest.raises(ValueError, match=message):
        transom.load(tmp_path, config=fields | {"model_type": model_type}, load_format="dummy")


def test_nemotrons_embedding_has_two_spellings(tmp_path):
    tiny = Tiny.write(tmp_path, "nemotron_h", **TINY_CONFIGS["nemotron_h"])
    expected = transom.load(tmp_path)
    for spelling in (".embedding.", ".embeddings."):
        rewrite(
            tiny, lambda tensors, s=spelling: {re.sub(r"\.embeddings?\.", s, name): x for name, x in tensors.items()}
        )
        assert_same_weights(transom.load(tmp_path), expected)


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", "float16"), ("gemma3_text", "bfloat16")])
def test_a_gpu_keeps_float16_unless_the_family_overflows_it(model_type, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: types.SimpleNamespace(platform="gpu"))
    config = SIZES | {"model_type": model_type, "dtype": "float16"}
    assert loading.Checkpoint.open(tmp_path, config=config, load_format="dummy").build(None).dtype == dtype


def test_pickles_are_refused(copy):
    for path in copy.folder.glob("model*"):
        path.unlink()
    (copy.folder / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(FileNotFoundError, match="pickles can run code"):
        transom.load(copy.folder)


def test_a_config_may_come_from_elsewhere(llama, copy):
    (copy.folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        transom.load(copy.folder)
    for config in (llama.folder, json.loads((llama.folder / "config.json").read_text())):
        assert_same_weights(transom.load(copy.folder, config=config), transom.load(llama.folder))


def test_dummy_weights_need_only_a_config(llama, tmp_path):
    (tmp_path / "config.json").write_bytes((llama.folder / "config.json").read_bytes())
    model = transom.load(tmp_path, load_format="dummy", dtype="bfloat16")
    logits = model(np.arange(8)[None])
    assert model.dtype == "bfloat16"
    assert np.isfinite(logits).all()
    assert logits.std() > 0.01


@pytest.mark.slow
def test_with_dummy_weights_a_prompts_tokens_spread_over_the_experts(tmp_path, monkeypatch):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048, "vocab_size": 512}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 128, "intermediate_size": 8}
    config |= {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    group, counts = Grouping.of, []

    def count_and_group(chosen, *sizes):
        jax.debug.callback(lambda chosen: counts.append(len(np.unique(chosen[-64:]))), chosen)
        return group(chosen, *sizes)

    monkeypatch.setattr(Grouping, "of", count_and_group)
    transom.load(tmp_path, config=config, load_format="dummy")(np.arange(128)[None]).block_until_ready()
    assert len(counts) == 4
    assert min(counts) > 26


def test_default_dtype(tmp_path):
    tiny = Tiny.write(tmp_path, "llama", num_hidden_layers=1)
    on_cpu = jax.default_backend() == "cpu"
    assert transom.load(tiny.folder).dtype == ("float32" if on_cpu else "bfloat16")
    half = rewrite(tiny, lambda tensors: {name: x.astype(np.float16) for name, x in tensors.items()})
    assert transom.load(half).dtype == ("float32" if on_cpu else "float16")


def test_an_unsupported_hub_model_is_refused_before_its_weights_download(copy, monkeypatch, tmp_path):
    asked = []

    def download(repo_id, revision, allow_patterns):
        asked.extend(allow_patterns)
        cached = tmp_path / repo_id
        cached.mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in allow_patterns for path in copy.folder.glob(pattern)):
            shutil.copy(path, cached)
        return cached

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    transom.load("someone/llama")
    assert sum(name.endswith(".safetensors") for name in asked) == 3
    asked.clear()
    copy.edit(model_type="bert")
    with pytest.raises(ValueError, match="not a supported architecture"):
        transom.load("someone/bert")
    assert not any(name.endswith(".safetensors") for name in asked)
