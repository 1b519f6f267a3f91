"""Export to Hugging Face's format, against what transformers loads from it."""

import json
import weakref

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import transom
from tests.models.families.test_families import VARIANTS
from tests.models.test_own_model import Served
from tests.support.tiny import ALTERNATING, GEMMA, GEMMA4, SIZES, TINY_CONFIGS, Tiny, random_prompts, set_limits
from transom.engine.cli.main import main
from transom.models.checkpoint.load import Checkpoint
from transom.models.checkpoint.writers import huggingface, safetensors
from transom.models.families.registry import FAMILIES
from transom.models.layers.linear import Linear
from transom.models.params import parameters

TOKENS = np.array(random_prompts(24))
CASES = {name: (name, fields) for name, fields in TINY_CONFIGS.items()} | VARIANTS


def export(model, folder, **options):
    transom.save(model, folder, format="huggingface", **options)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def in_transformers(folder):
    """Loads a folder in the dtype of its config, and checks that its tensors are exactly the model's."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype="auto", output_loading_info=True
    )
    assert not any(report.values()), report
    assert config_of(folder)["architectures"] == [type(model).__name__]
    return Tiny(folder, model.eval())


def assert_same_bits(model, other):
    theirs = parameters(other)
    assert parameters(model).keys() == theirs.keys()
    for name, x in parameters(model).items():
        assert (x.dtype, x.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert np.asarray(x).tobytes() == np.asarray(theirs[name]).tobytes(), name


def of_shapes(model_type, folder, dtype="float32", quantization=None, **fields):
    config = {key: x for key, x in (SIZES | TINY_CONFIGS.get(model_type, {}) | fields).items() if x is not ...}
    checkpoint = Checkpoint.open(folder, config=config | {"model_type": model_type}, load_format="dummy")
    return checkpoint.build(dtype, quantization)


@pytest.fixture(scope="module")
def model(llama):
    return transom.load(llama.folder, dtype="float32")


@pytest.mark.parametrize(
    "case", [name if name == "gpt_oss" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_each_family_loads_in_transformers_and_comes_back_bit_for_bit(case, tmp_path):
    model_type, fields = CASES[case]
    tiny = Tiny.write(tmp_path / "source", model_type, **fields)
    model = transom.load(tiny.folder, dtype="float32")
    folder = export(model, tmp_path / "out")
    exported = in_transformers(folder)
    written = exported.reference.config.to_dict()
    set_limits(exported.reference, {name: x for name, x in written.items() if name in fields})
    np.testing.assert_allclose(exported.logits(TOKENS), tiny.logits(TOKENS), rtol=0, atol=1e-5)
    assert_same_bits(transom.load(folder, dtype="float32"), model)


def test_every_family_has_transformers_class_name():
    for model_type in FAMILIES.keys() - {"mistral3"}:  # It is written as whichever text model it has.
        written = model_type if model_type in huggingface.ARCHITECTURES else f"{model_type}_text"
        name = huggingface.ARCHITECTURES[written]
        assert name == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(written, name)  # An older transformers lacks some.


def test_shards_hold_the_tensors_that_transformers_wrote(llama, model, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_SHARD_BYTES", 60_000)  # The embedding is larger.
    folder = export(model, tmp_path / "out")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    assert index["weight_map"] == {name: shard for shard, tensors in shards.items() for name in tensors}
    assert all(len(each) == 1 or sum(x.nbytes for x in each.values()) <= 60_000 for each in shards.values())
    ours = {name: x for tensors in shards.values() for name, x in tensors.items()}
    torch.testing.assert_close(ours, dict(llama.reference.state_dict()), rtol=0, atol=0)
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in ours.values())
    np.testing.assert_allclose(in_transformers(folder).logits(TOKENS), llama.logits(TOKENS), rtol=0, atol=1e-5)
    assert jax.tree.structure(transom.load(folder)) == jax.tree.structure(model)


@pytest.mark.parametrize(("dtype", "quantization"), [("bfloat16", None), ("float16", "fp8")])
def test_random_bits_survive_a_round_trip(dtype, quantization, tmp_path):
    """They include subnormals. NaNs are left out, since a load may change their payloads."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        x = np.frombuffer(rng.bytes(leaf.size * leaf.dtype.itemsize), leaf.dtype).reshape(leaf.shape)
        return np.where(x != x, np.zeros_like(x), x)

    with np.errstate(invalid="ignore"):
        model = jax.tree.map(draw, of_shapes("qwen2", tmp_path, dtype, quantization))
    assert_same_bits(transom.load(export(model, tmp_path / "out"), dtype=dtype), model)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model_writes_the_same_file(model, tmp_path, kind):
    mesh = jax.make_mesh((2, 2), ("data", "tensor"), (kind, kind), devices=jax.devices("cpu"))
    sharded = jax.tree.map(lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P("tensor"))), model)
    with jax.set_mesh(mesh):
        export(sharded, tmp_path / "sharded")
    files = [folder / "model.safetensors" for folder in (tmp_path / "sharded", export(model, tmp_path / "whole"))]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_the_host_holds_one_leaf_at_a_time(model, tmp_path, monkeypatch):
    copies = []

    def to_host(x):
        assert all(copy() is None for copy in copies)
        values = np.array(x)
        copies.append(weakref.ref(values))
        return values

    monkeypatch.setattr(huggingface, "to_host", to_host)
    export(model, tmp_path / "out")
    assert len(copies) == len(parameters(model))


def test_the_side_files_are_true_to_the_weights(llama, tmp_path):
    stale = {"tie_word_embeddings": True, "torch_dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    stale |= {"architectures": ["LlamaModel"], "auto_map": {"AutoModelForCausalLM": "own.Llama"}}
    copy = llama.copy(tmp_path).edit(**stale).edit("tokenizer_config.json", eos_token="é")
    folder = export(transom.load(copy.folder, dtype="float32"), tmp_path / "out", dtype="bfloat16")
    assert config_of(folder) == config_of(llama.folder) | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    for name in ("generation_config.json", "tokenizer_config.json"):
        assert (folder / name).read_bytes() == (copy.folder / name).read_bytes()
    expected = {name: x.bfloat16() for name, x in llama.reference.state_dict().items()}
    torch.testing.assert_close(dict(in_transformers(folder).reference.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "gemma4_unified"])
def test_a_multimodal_checkpoint_becomes_its_text_model(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    tiny = multimodal(tmp_path / "source", model_type).edit(eos_token_id=[7, 9])
    model = transom.load(tiny.folder, dtype="float32")
    folder = export(model, tmp_path / "out")
    assert (config_of(folder)["model_type"], config_of(folder)["eos_token_id"]) == (f"{model_type}_text", [7, 9])
    np.testing.assert_allclose(in_transformers(folder).logits(TOKENS), tiny.logits(TOKENS), rtol=0, atol=1e-5)
    assert_same_bits(transom.load(folder, dtype="float32"), model)


@pytest.mark.slow
@pytest.mark.parametrize("text_type", ["qwen3_5_text", "qwen3_5_moe_text", "mistral", "ministral3"])
def test_the_text_part_of_a_multimodal_qwen_or_mistral_is_loaded_and_exported(text_type, tmp_path):
    text = {key: x for key, x in (SIZES | TINY_CONFIGS[text_type]).items() if x is not ...} | {"model_type": text_type}
    vision = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
    if text_type.startswith("qwen"):
        model_type, vision = text_type.removesuffix("_text"), vision | {"depth": 1, "num_heads": 1}
    else:
        model_type, vision = "mistral3", vision | {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for weight in whole.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    whole.save_pretrained(tmp_path / "source")
    expected = Tiny(None, whole).logits(TOKENS)
    model = transom.load(tmp_path / "source", dtype="float32")
    np.testing.assert_allclose(jax.jit(lambda model: model(TOKENS))(model), expected, rtol=0, atol=1e-4)
    folder = export(model, tmp_path / "out")
    assert config_of(folder)["model_type"] == text_type
    np.testing.assert_allclose(in_transformers(folder).logits(TOKENS), expected, rtol=0, atol=1e-5)


def multimodal(folder, model_type):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    vision |= {"num_key_value_heads": 1, "image_size": 28, "patch_size": 14, "position_embedding_size": 8}
    fields = {"vision_config": vision, "mm_tokens_per_image": 1}
    if model_type == "gemma4_unified":
        vision = {"mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16, "patch_size": 2}
        fields = {"vision_config": vision, "audio_config": {"audio_embed_dim": 8}}
    text = {"gemma3": GEMMA, "gemma4": GEMMA4, "gemma4_unified": ALTERNATING | {"global_head_dim": 32}}[model_type]
    return Tiny.write(folder, model_type, std=0.1, **dict.fromkeys(SIZES, ...), text_config=SIZES | text, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3", "gemma4_text", "bloom"])
def test_fp8_loads_in_transformers_with_compressed_tensors(case, tmp_path):
    """A difference in the last bit can move an FP8 activation by a whole step, so only most logits agree closely."""
    pytest.importorskip("compressed_tensors")
    tiny = Tiny.write(tmp_path / "source", case, **TINY_CONFIGS[case])
    model = transom.load(tiny.folder, dtype="float32", quantization="fp8")
    tokens = np.array(random_prompts(*[2] * 32))
    theirs = in_transformers(export(model, tmp_path / "out")).logits(tokens).numpy()
    assert np.mean(np.abs(jax.jit(lambda model: model(tokens))(model) - theirs) < 1e-3) > 0.75
    assert np.mean(np.abs(tiny.logits(tokens).numpy() - theirs) < 1e-3) < 0.25


def test_what_cannot_be_faithful_is_refused_by_name(model, tmp_path):
    class Doubled(Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    subclassed = nnx.clone(model)
    object.__setattr__(subclassed.layers[1].mlp.down_proj, "__class__", Doubled)
    refused = {
        "layers.1.mlp.down_proj is a Doubled": subclassed,
        "not for a Served": Served(),
        "experts.down_proj is in FP8": of_shapes("qwen3_moe", tmp_path, quantization="fp8"),
        "sliding_window = 8": of_shapes("llama", tmp_path, sliding_window=8),
    }
    for message, each in refused.items():
        with pytest.raises(ValueError, match=message):
            export(each, tmp_path / "out")
    with pytest.raises(ValueError, match=r"format must be one of orbax, huggingface.*'gguf'"):
        transom.save(model, tmp_path / "out", format="gguf")
    with pytest.raises(ValueError, match="dtype applies to the huggingface format"):
        transom.save(model, tmp_path / "out", dtype="float16")
    assert list(tmp_path.iterdir()) == []


def test_only_an_export_is_overwritten_and_a_failure_leaves_it_whole(llama, model, tmp_path, monkeypatch):
    with pytest.raises(FileExistsError, match="not a Transom checkpoint"):
        export(model, llama.folder, overwrite=True)
    doubled = jax.tree.map(lambda x: 2 * np.asarray(x), model)
    folder = export(model, tmp_path / "out")
    with pytest.raises(FileExistsError, match="ask to overwrite"):
        export(doubled, folder)
    export(doubled, folder, overwrite=True)

    def interrupt(x):
        raise KeyboardInterrupt

    monkeypatch.setattr(huggingface, "to_host", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(model, folder, overwrite=True)
    assert_same_bits(transom.load(folder, dtype="float32"), doubled)
    assert list(tmp_path.iterdir()) == [folder]
    (folder / "README.md").write_text("mine")
    with pytest.raises(FileExistsError, match=r"also holds README\.md"):
        export(model, folder, overwrite=True)


def test_convert_writes_the_format(model, tmp_path):
    transom.save(model, tmp_path / "orbax")
    assert main(["convert", str(tmp_path / "orbax"), str(tmp_path / "out"), "--format", "huggingface"]) == 0
    assert (tmp_path / "out" / "model.safetensors").is_file()
    assert_same_bits(transom.load(tmp_path / "out", dtype="float32"), model)
