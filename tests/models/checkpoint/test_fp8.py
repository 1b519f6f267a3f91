"""FP8 weights. Quantisation is not continuous: a last-bit difference can move an activation by a whole step."""

import copy
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.torch import load_file, save_file

import transom
from tests.support.fp8_reference import quantized, simulate_fp8
from tests.support.shapes import compilations, few_shapes
from tests.support.tiny import SIZES, SMALL, TINY_CONFIGS, Tiny, params, random_prompts
from transom.engine.cli.main import main
from transom.models.checkpoint.load import Checkpoint
from transom.models.checkpoint.writers.orbax import write_tree
from transom.models.layers.quantization import held_in_fp8, in_fp8, projections
from transom.models.params import filled, parameters
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.moe.api import Grouping
from transom.pallas_kernels.target import Target

FIXTURES = Path(__file__).parents[1] / "fixtures" / "fp8"
TOKENS = np.array(random_prompts(*[6] * 16))
UP = "model.layers.0.mlp.up_proj.weight"
on_cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Hopper multiplies FP8 as it is, in fewer bits")
dense = jax.jit(lambda model, tokens: model(tokens))


def dequantized(model):
    """Returns the float32 model that a model's FP8 leaves stand for."""
    leaves = {name: np.asarray(x) for name, x in parameters(model).items()}
    for path in held_in_fp8(model):
        wide = leaves[f"{path}.weight"].astype(np.float32) * leaves.pop(f"{path}.weight_scale")[..., None]
        leaves[f"{path}.weight"] = np.moveaxis(wide, -1, 1 if ".experts." in path else 0)
    return filled(in_fp8(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model), ()), leaves)


def assert_quantized(model, wide, times=1):
    """Checks that `model` is `wide` after `times` quantisations. FP8 has three mantissa bits."""
    for (name, ours), theirs in zip(parameters(dequantized(model)).items(), jax.tree.leaves(wide), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=times * 0.066, atol=np.abs(theirs).max() * 1e-5, err_msg=name)


def assert_same(model, other):
    for (name, ours), theirs in zip(parameters(model).items(), jax.tree.leaves(other), strict=True):
        assert ours.dtype == theirs.dtype, name
        np.testing.assert_array_equal(ours.astype(np.float32), theirs.astype(np.float32), name)


def rewrite(folder, change):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {name: x.clone() for name, x in load_file(path).items()}
        path.unlink()
    save_file(
        {name: x for name, x in (tensors | change(tensors)).items() if x is not None}, folder / "model.safetensors"
    )


def with_simulated_fp8(tiny, folder):
    """transformers with each projection's weights and inputs quantised. Those weights are saved, so none is a tie."""
    reference = copy.deepcopy(tiny.reference)
    simulate_fp8(reference.model.layers)
    reference.save_pretrained(folder)
    return Tiny(folder, reference)


@pytest.fixture(scope="module")
def simulated(llama, tmp_path_factory):
    return with_simulated_fp8(llama, tmp_path_factory.mktemp("simulated"))


@pytest.fixture
def published(tmp_path):
    with tarfile.open(FIXTURES / "published.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def share_that_agrees(results, tiny):
    gaps = []
    for result in results:
        [out] = result.outputs
        expected = tiny.logits([result.prompt_token_ids + out.token_ids[:-1]])[0, -len(out.token_ids) :].log_softmax(-1)
        gaps += list(expected.numpy()[range(len(expected)), out.token_ids] - out.token_logprobs)
    return np.mean(np.abs(gaps) < 1e-4)


@on_cpu_only
def test_generation_matches_transformers_with_the_same_quantisation(simulated):
    results = few_shapes(simulated.llm(quantization="fp8")).generate(TOKENS, params(5))
    assert share_that_agrees(results, simulated) > 0.75
    assert share_that_agrees(few_shapes(simulated.llm()).generate(TOKENS, params(5)), simulated) < 0.1


@on_cpu_only
def test_it_works_inside_jit_and_its_weights_have_no_gradient(simulated):
    model = transom.load(simulated.folder, dtype="float32", quantization="fp8")
    out = jax.jit(lambda model: transom.generate(model, TOKENS, np.full(16, 6), max_new_tokens=1, temperature=0))(model)
    expected = simulated.logits(TOKENS)[:, -1].log_softmax(-1).amax(-1).numpy()
    assert np.mean(np.abs(out.logprobs[:, 0] - expected) < 1e-4) > 0.75
    with pytest.raises(TypeError, match="FP8 weight has no gradient"):
        jax.eval_shape(jax.grad(lambda model: model(TOKENS).sum()), model)


@pytest.mark.parametrize(
    "model_type", [name if name == "qwen3_moe" else pytest.param(name, marks=pytest.mark.slow) for name in TINY_CONFIGS]
)
def test_every_family_is_quantised_at_load_or_read_as_published(model_type, tmp_path):
    tiny = Tiny.write(tmp_path, model_type, std=0.1, **TINY_CONFIGS[model_type])
    wide, model = (transom.load(tmp_path, dtype="float32", quantization=each) for each in (None, "fp8"))
    assert held_in_fp8(model) == projections(wide).keys()
    assert_quantized(model, wide)
    expected = tiny.logits(TOKENS).numpy()
    assert 0 < np.median(np.abs(dense(model, TOKENS) - expected)) < 0.2 * expected.std()
    if model_type == "gpt2":  # No format stores its `[in, out]` matrices in FP8.
        return

    def publish(tensors):
        matrices = {name: x for name, x in tensors.items() if x.ndim == 2 and name.endswith(".weight")}
        pairs = {name: quantized(x) for name, x in matrices.items() if "embed" not in name}
        return {name + end: x for name, pair in pairs.items() for end, x in zip(("", "_scale"), pair, strict=True)}

    rewrite(tmp_path, publish)
    model = transom.load(tmp_path, dtype="float32")
    fused = {path for path in projections(wide) if ".experts." in path and model_type == "gpt_oss"}
    assert held_in_fp8(model) == projections(wide).keys() - fused
    assert_quantized(model, wide)


@on_cpu_only
def test_experts_match_a_float64_oracle(tmp_path):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 24}
    config |= {"vocab_size": 8, "num_attention_heads": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    model = transom.load(tmp_path, config=config, dtype="float32", load_format="dummy", quantization="fp8")
    ours, wide = (each.layers[0].mlp.experts.gate_up_proj for each in (model, dequantized(model)))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9, 16)).astype(np.float32)
    chosen = rng.integers(4, size=(9, 2))
    grouping = Grouping.of(jax.numpy.asarray(chosen), 4)
    got = grouping.scatter(ours(grouping.gather(jax.numpy.asarray(x)), grouping, Target.of(jax.devices()[0])))
    values, scales = quantized(torch.tensor(x))
    expected = np.einsum("ti,tciho->tcho", (values.double() * scales).numpy(), wide.weight.get_value()[chosen])
    np.testing.assert_allclose(got, expected + wide.bias.get_value()[chosen], atol=1e-6)


@pytest.mark.parametrize(
    ("case", "kept"),
    [
        ("compressed-tensors-row", 4),
        ("compressed-tensors-tensor", 2),  # It leaves out the keys' and the output's projections.
        ("compressed-tensors-block", 0),
        ("modelopt-row", 4),
        ("modelopt-tensor", 4),
    ],
)
def test_published_checkpoints_keep_their_values(published, case, kept):
    wide, model = (transom.load(published / each, dtype="float32") for each in ("wide", case))
    assert len(held_in_fp8(model)) == kept
    assert_quantized(model, wide, 1.1)
    if kept:
        stored = load_file(published / case / "model.safetensors")[UP].float()
        np.testing.assert_array_equal(model.layers[0].mlp.gate_up_proj.weight[1].astype(np.float32), stored)
    forced = transom.load(published / case, dtype="float32", quantization="fp8")
    assert len(held_in_fp8(forced)) == 4
    assert_quantized(forced, dequantized(model))


@pytest.mark.parametrize(
    ("case", "section", "change"),
    [
        ("modelopt-tensor", None, lambda tensors: {}),  # ModelOpt may describe it only in another file.
        (
            "compressed-tensors-block",
            {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
            lambda t: {f"{UP}_scale": t[f"{UP}_scale"][:, None, :, None]},
        ),
        (
            "compressed-tensors-block",
            {"quant_method": "fp8", "weight_block_size": [8, 8]},
            lambda t: {f"{UP}_scale": None, f"{UP}_scale_inv": t[f"{UP}_scale"]},
        ),
    ],
)
def test_other_spellings(published, case, section, change):
    expected = transom.load(published / case)
    rewrite(published / case, change)
    assert_same(transom.load(Tiny(published / case, None).edit(quantization_config=section).folder), expected)


def test_a_weight_only_checkpoint_does_not_quantise_its_activations(published, tmp_path):
    source = Tiny(published / "compressed-tensors-row", None)
    weight_only = source.copy(tmp_path).edit(quantization_config=scheme(type="float", num_bits=8))
    model = transom.load(weight_only.folder, dtype="float32")
    assert not held_in_fp8(model)
    stored = load_file(source.folder / "model.safetensors")
    expected = stored[UP].float() * stored[f"{UP}_scale"].float()
    np.testing.assert_array_equal(model.layers[0].mlp.gate_up_proj.weight[:, 1], expected.T)


def scheme(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("section", "tensors", "message"),
    [
        (scheme(type="int", num_bits=8), {}, "type = 'int' cannot be read"),
        (scheme(type="float", num_bits=4), {}, "num_bits = 4 cannot be read"),
        (scheme(symmetric=False), {}, "symmetric = False cannot be read"),
        (scheme(block_structure=[96, 96]), {}, "powers of two"),
        (scheme(type="float") | {"transform_config": {"config_groups": {}}}, {}, "rotations cannot be read"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {}, "'NVFP4' cannot be read"),
        (None, {f"{UP}_scale": None}, "up_proj.weight_scale is missing"),
        (None, {f"{UP}_scale": torch.ones(27, 1)}, r"has shape \[27, 1\], which does not fit \[28, 16\]"),
        (None, {f"{UP}_scale": torch.ones(28, 1, dtype=torch.uint8)}, "weight_scale is stored as U8"),
        (None, {UP: torch.ones(28, 16).to(torch.float8_e5m2)}, "is stored as F8_E5M2"),
        (None, {UP: torch.ones(28, 16)}, "no place for: .*up_proj.weight_scale"),
        (None, {UP.replace("weight", "pre_quant_scale"): torch.ones(16)}, "no place for: .*pre_quant_scale"),
    ],
)
def test_what_would_be_misread_is_refused(published, section, tensors, message):
    folder = Tiny(published / "compressed-tensors-row", None).edit(quantization_config=section).folder
    rewrite(folder, lambda _: tensors)
    with pytest.raises(ValueError, match=message):
        transom.load(folder)


def test_it_saves_and_loads_again(published, tmp_path):
    source = published / "compressed-tensors-tensor"
    model = transom.load(source, dtype="bfloat16")
    transom.save(model, tmp_path / "saved")
    assert_same(transom.load(tmp_path / "saved", dtype="bfloat16"), model)
    write_tree(tmp_path / "tree", {f"params.{name}": x for name, x in parameters(model).items()})
    assert_same(transom.load(tmp_path / "tree", config=source, dtype="bfloat16"), model)
    wide = transom.load(published / "wide")
    both = {f"ref.{name}": x for name, x in parameters(transom.load(source)).items()} | parameters(wide)
    write_tree(tmp_path / "both", {name.replace("layers", "blocks"): x for name, x in both.items()})
    for skipped, expected in ((r"^ref\.", wide), (r"^(?!ref\.)", transom.load(source))):
        rename = {skipped: None, "blocks": "layers"}
        assert_same(transom.load(tmp_path / "both", config=source, rename=rename), expected)
    assert main(["convert", str(tmp_path / "saved"), str(tmp_path / "whole"), "--quantization", "fp8"]) == 0
    expected = transom.load(source, dtype="bfloat16", quantization="fp8")
    assert_same(transom.load(tmp_path / "whole", dtype="bfloat16"), expected)


def test_fp8_in_format_version_1_still_opens(published):
    """`transom convert` wrote it from the published `modelopt-row`. Never regenerate it."""
    with tarfile.open(FIXTURES / "format_1.tar.xz") as archive:
        archive.extractall(published, filter="data")
    assert_same(*(transom.load(published / each) for each in ("format_1", "modelopt-row")))


@on_cpu_only
def test_an_update_is_quantised_and_compiles_no_step(simulated):
    wide = transom.load(simulated.folder, dtype="float32")
    llm = few_shapes(transom.LLM(jax.tree.map(lambda x: x / 2, wide), quantization="fp8", **SMALL))
    assert share_that_agrees(llm.generate(TOKENS, params(5)), simulated) < 0.1
    for update in (nnx.state(wide), transom.load(simulated.folder, dtype="float32", quantization="fp8")):
        llm.update_params(update)
        with compilations() as compiled:
            assert share_that_agrees(llm.generate(TOKENS, params(5)), simulated) > 0.75
        assert not compiled
    with pytest.raises(ValueError, match="is given in FP8"):
        simulated.llm().update_params(update)


def test_dummy_weights_follow_the_config(published):
    model = transom.load(published / "modelopt-row", load_format="dummy")
    assert model.layers[0].mlp.down_proj.weight.dtype == FP8
    assert_quantized(model, transom.load(published / "wide", load_format="dummy"))
    assert not held_in_fp8(transom.load(published / "compressed-tensors-block", load_format="dummy"))


@on_cpu_only
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_cpu_dequantises_one_matrix_at_a_time(model_type, tmp_path):
    config = SIZES | {"model_type": model_type, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
    config |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    shapes = Checkpoint.open(tmp_path, config=config, load_format="dummy").build("float32", "fp8")
    memory = dense.lower(shapes, TOKENS[:1, :1]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 2


def test_heads_in_fp8_are_refused(llama, tmp_path):
    shapes = {"0.0.linear.weight": (64, 64), "0.0.linear.bias": (64,), "0.1.weight": (256, 64)}
    save_file(
        {
            name: torch.ones(shape).to(torch.float8_e4m3fn) if len(shape) > 1 else torch.ones(shape)
            for name, shape in shapes.items()
        },
        tmp_path / "medusa_lm_head.safetensors",
    )
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"0\.0\.linear\.weight is stored as F8_E4M3"):
        transom.Medusa(tmp_path).bind(transom.load(llama.folder))


def test_an_unknown_quantization_is_refused(llama):
    for make in (transom.load, transom.LLM):
        with pytest.raises(ValueError, match="quantization must be None or one of fp8, got 'int4'"):
            make(llama.folder, quantization="int4")
