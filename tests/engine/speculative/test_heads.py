"""Medusa and EAGLE-3 against heads that were built, fitted and saved in torch."""

import json
import re

import jax
import numpy as np
import pytest
import torch

import transom
from tests.engine.speculative import heads
from tests.engine.speculative.heads import EAGLE_CONFIG, publish
from tests.engine.speculative.scripted import recording
from tests.support.fp8_reference import simulate_fp8
from tests.support.proposers import bare_context, eagle3_head, medusa_heads
from tests.support.shapes import few_shapes
from tests.support.tiny import GEMMA, SIZES, VOCAB, Tiny, params, random_prompts
from transom.models.config import Config
from transom.models.dense_context import DenseContext
from transom.models.drafters.eagle3_config import Eagle3Config
from transom.pallas_kernels.target import Target

PROMPT = 6
TREE = [[0, 0, 0], [1, 0], [0, 2, 1], [3]]
MEDUSA_CONFIG = {"medusa_num_heads": 2, "medusa_num_layers": 2}  # Published configs, too, declare too few heads.
KEY = "eagle_aux_hidden_state_layer_ids"
ALL_IDS = torch.arange(VOCAB)
SOME_IDS = torch.arange(3, VOCAB, 2)
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 5}
MIXED = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "sliding_window": 5}
SGLANG_NAMES = {
    "layers.0.": "midlayer.",
    "fc_norm.0": "aux_norm_low",
    "fc_norm.1": "aux_norm_mid",
    "fc_norm.2": "aux_norm_high",
}


def dense(tokens):
    return DenseContext(Target.of(jax.devices()[0]), 1, len(tokens))


def renamed(tensors, names):
    for old, new in names.items():
        tensors = {name.replace(old, new): x for name, x in tensors.items()}
    return tensors


def flat(**fields):
    return EAGLE_CONFIG | fields


def speculators(layer=None, **fields):
    return {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE_CONFIG | (layer or {})} | fields


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A target model whose next token depends mostly on the last one, so that small heads can learn it."""
    folder = tmp_path_factory.mktemp("target")
    kinds = GEMMA["layer_types"] * 2
    fields = GEMMA | {"num_hidden_layers": 8, "layer_types": kinds, "tie_word_embeddings": False}
    tiny = Tiny.write(folder, "gemma3_text", **fields)
    with torch.no_grad():
        tiny.reference.model.embed_tokens.weight *= 8
    tiny.reference.save_pretrained(folder, max_shard_size="250KB")
    return tiny


@pytest.fixture(scope="module")
def model(tiny):
    return transom.load(tiny.folder, dtype="float32")


@pytest.fixture(scope="module")
def texts(tiny):
    prompts = torch.tensor(random_prompts(*[PROMPT] * 96, seed=5))
    return tiny.reference.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=20, do_sample=False)


@pytest.fixture(scope="module")
def medusa(tiny, texts):
    torch.manual_seed(0)
    return heads.fit_medusa(tiny, texts, PROMPT)


@pytest.fixture(scope="module")
def eagle(tiny, texts):
    torch.manual_seed(0)
    return heads.fit_eagle(tiny, texts, PROMPT)


def run(tiny, proposer, **options):
    """Generates greedily with chunked prefill. Returns the drafts after each text, and the mean acceptance length."""
    proposer, seen = recording(proposer)
    llm = few_shapes(tiny.llm(speculative=proposer, chunk=16, **options))
    results = llm.generate(random_prompts(PROMPT, 21, 3), params(24, temperature=0))
    tiny.check(results)
    assert len({token for result in results for token in result.outputs[0].token_ids}) > 20
    stats = llm.stats()
    return seen(), 1 + stats["accepted_tokens"] / stats["draft_rounds"]


@pytest.mark.slow
def test_fitted_medusa_heads_draft_as_in_torch_and_are_accepted(tiny, medusa, tmp_path):
    publish(tmp_path, "medusa_lm_head.pt", medusa.state_dict(), MEDUSA_CONFIG)
    seen, gain = run(tiny, transom.Medusa(tmp_path, tree=TREE, back_off=False))
    assert gain > 1.7  # Guessing would give 1.01.
    nodes = [(0,), (1,), (3,), (0, 0), (0, 2), (1, 0), (0, 0, 0), (0, 2, 1)]
    for text, drafts in seen:
        ranked = [head(heads.states_of(tiny, [text])[-1][0, -2]).argsort(descending=True) for head in medusa]
        assert drafts == [ranked[len(node) - 1][node[-1]] for node in nodes]


@pytest.mark.slow
def test_a_fitted_eagle_drafts_as_in_torch_and_is_accepted(tiny, eagle, tmp_path):
    assert len(eagle.ids) < VOCAB
    publish(tmp_path, "pytorch_model.bin", renamed(eagle.state_dict(), SGLANG_NAMES), EAGLE_CONFIG)
    seen, gain = run(tiny, transom.Eagle3(tmp_path, 3, back_off=False))
    assert gain > 1.7
    for text, drafts in seen:
        assert drafts == eagle.ids[eagle.draft_logits(tiny, text, 3).argmax(-1)].tolist()
    _, gain_in_fp8 = run(tiny, transom.Eagle3(tmp_path, 3, quantization="fp8", back_off=False))
    assert gain_in_fp8 > 0.9 * gain


@pytest.mark.slow
def test_an_eagle_with_every_option_has_torchs_logits_in_the_engine(tiny, tmp_path):
    """Its sliding layer shares pages with a wider window, and its RoPE is the one for long sequences."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 2, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
    options = {"fc_norm": True, "norm_output": True, "norm_before_residual": True}
    eagle = heads.Eagle(SOME_IDS, windows=(None, 5), fields={"rope_parameters": rope}, **options).randomized()
    embedding = torch.randn(VOCAB, 64)
    config = speculators(MIXED | {"rope_parameters": rope}, draft_vocab_size=len(SOME_IDS), **options)
    publish(tmp_path, "model.safetensors", eagle.state_dict() | {"embed_tokens.weight": embedding}, config)
    rounds = []

    class Noting(transom.Eagle3):
        def propose(self, context):
            logits = eagle3_head(self).logits(context.target, context.features)
            jax.debug.callback(lambda *arrays: rounds.extend(zip(*arrays, strict=True)), context.tokens, logits)
            return super().propose(context)

    seen, _ = run(tiny, Noting(tmp_path, 3, back_off=False), max_model_len=64)
    first_logits = {
        tuple(token for token in np.asarray(text).tolist() if token >= 0): logits for text, logits in rounds
    }
    for text, drafts in seen[::2]:
        expected = eagle.draft_logits(tiny, text, 3, embedding)
        np.testing.assert_allclose(np.asarray(first_logits[tuple(text)])[SOME_IDS], expected[0], rtol=0, atol=2e-4)
        assert drafts == SOME_IDS[expected.argmax(-1)].tolist()


TEXT = random_prompts(13, seed=3)[0]


@pytest.fixture(scope="module")
def states(tiny, model):
    """The target's hidden states at all but the last token of `TEXT`: ours, and transformers'."""
    ours = jax.jit(lambda model, tokens: model.hidden_states(tokens, dense(tokens).attend))
    return ours(model, np.array(TEXT[:-1])), heads.states_of(tiny, [TEXT[:-1]])


def assert_same_logits(tiny, model, states, folder, eagle, scale=1, embedding=None, **options):
    """Compares two draft steps at each token of `TEXT`: one from the target's states, and one from the draft's own."""
    head = eagle3_head(transom.Eagle3(folder, **options).bind(model))
    tokens = np.array(TEXT[1:])
    embedding = tiny.reference.get_input_embeddings().weight.data if embedding is None else embedding
    ours = head.combine(model, np.concatenate([states[0][tap] for tap in head.taps], axis=1))
    theirs = eagle.combine(states[1])
    for _ in range(2):
        ours = head(model, tokens, ours, dense(tokens))
        theirs = eagle(embedding[tokens][None], theirs)
        expected = torch.full((len(tokens), VOCAB), -torch.inf)
        expected[:, eagle.ids] = eagle.logits(theirs)[0] * scale
        np.testing.assert_allclose(head.logits(model, ours), expected, rtol=1e-4, atol=5e-4)


QWEN3 = {"model_type": "qwen3"}
THETA = {"rope_type": "default", "rope_theta": 50.0}
EAGLES = {
    "speculators' defaults": (speculators(), {}),
    "norm_before_residual": (speculators(norm_before_residual=True), {"norm_before_residual": True}),
    "norm_before_fc": (speculators(norm_before_fc=True), {"norm_before_fc": True}),
    "nested norm_before_fc": (flat(eagle_config={"norm_before_fc": True}), {"norm_before_fc": True}),
    "fc_norm": (speculators(fc_norm=True), {"fc_norm": True}),
    "use_aux_norm": (flat(use_aux_norm=True), {"fc_norm": True}),
    "both norms": (flat(fc_norm=True, norm_before_fc=True), {"fc_norm": True, "norm_before_fc": True}),
    "norm_output": (flat(norm_output=True), {"norm_output": True}),
    "fc's bias": (flat(bias=True), {"fc_bias": True}),
    "a window": (speculators(SLIDING), {"windows": (5,)}),
    "a window that no layer uses": (flat(sliding_window=5), {}),
    "qwen3": (speculators(QWEN3 | SLIDING | {"use_sliding_window": True}), {"family": "qwen3", "windows": (5,)}),
    "qwen3 with its window off": (speculators(QWEN3 | SLIDING), {"family": "qwen3"}),
    "qwen3 from vLLM": (flat(architectures=["Eagle3Qwen3ForCausalLM"]), {"family": "qwen3"}),
    "two layers": (speculators(MIXED), {"windows": (None, 5)}),
    "RoPE by kind of layer": (
        speculators({"rope_parameters": {"sliding_attention": THETA, "full_attention": {"rope_theta": 1e6}}}),
        {"fields": {"rope_parameters": THETA}},
    ),
    "outputs' ids": (flat(eagle_config={KEY: [1, 2, 6]}), {"taps": (2, 3, 7)}),
    "the last state alone": (flat(eagle_config={"use_aux_hidden_state": False}), {"taps": (8,), "fc": False}),
}


@pytest.mark.parametrize(("config", "options"), EAGLES.values(), ids=EAGLES)
def test_an_eagles_options_give_torchs_logits(tiny, model, states, tmp_path, config, options):
    eagle = heads.Eagle(ALL_IDS, **options).randomized()
    publish(tmp_path, "model.safetensors", eagle.state_dict(), config)
    assert_same_logits(tiny, model, states, tmp_path, eagle)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Hopper multiplies FP8 as it is, in fewer bits")
def test_an_eagle_in_fp8_has_the_logits_of_torch_with_the_same_rounding(tiny, model, states, tmp_path):
    eagle = heads.Eagle(SOME_IDS, windows=(None, None)).randomized()
    simulate_fp8(eagle.layers)
    publish(tmp_path, "model.safetensors", eagle.state_dict(), flat(num_hidden_layers=2))
    assert_same_logits(tiny, model, states, tmp_path, eagle, quantization="fp8")
    with pytest.raises(ValueError, match="quantization must be None or one of fp8, got 'int4'"):
        transom.Eagle3(tmp_path, quantization="int4")


@pytest.mark.parametrize("prefix", ["", "model."])
def test_sglangs_names_for_an_eagles_tensors(tiny, model, states, tmp_path, prefix):
    eagle = heads.Eagle(SOME_IDS, fc_norm=True, windows=(None, None)).randomized()
    tensors = renamed(eagle.state_dict(), SGLANG_NAMES | {"layers.1.input_layernorm": "layers.1.hidden_norm"})
    tensors["layers.1.input_layernorm.weight"] = torch.ones(64)
    tensors = {name if name in ("d2t", "t2d", "lm_head.weight") else prefix + name: x for name, x in tensors.items()}
    publish(tmp_path, "pytorch_model.bin", tensors, flat(fc_norm=True, num_hidden_layers=2, logit_scale=0.5))
    assert_same_logits(tiny, model, states, tmp_path, eagle, scale=0.5)


@pytest.mark.parametrize("ids", [ALL_IDS, SOME_IDS, ALL_IDS.flip(0)], ids=["all", "some", "reordered"])
@pytest.mark.parametrize("matrix", ["the model's", "its embedding", "its own"])
def test_which_output_matrix_an_eagle_uses(tiny, model, states, tmp_path, ids, matrix):
    eagle = heads.Eagle(ids).randomized()
    embedding = torch.randn(VOCAB, 64) * 0.2
    tensors = eagle.state_dict() | {"embed_tokens.weight": embedding}
    if matrix != "its own":
        del tensors["lm_head.weight"]
        eagle.lm_head.weight.copy_(
            (embedding if matrix == "its embedding" else tiny.reference.lm_head.weight.data)[ids]
        )
    publish(tmp_path, "model.safetensors", tensors, flat(tie_word_embeddings=matrix != "the model's"))
    assert_same_logits(tiny, model, states, tmp_path, eagle, embedding=embedding)


def in_vllm_names(name):
    return re.sub(
        r"(\d)\.2\.weight", r"lm_heads.\1.weight", re.sub(r"(\d)\.(\d)\.linear", r"blocks.\1.layers.\2", name)
    )


@pytest.mark.parametrize(
    ("file", "rename"),
    [
        ("medusa_lm_head.safetensors", str),
        ("model.safetensors", "medusa_heads.{}".format),
        ("pytorch_model.bin", "medusa_head.{}".format),
        ("model.safetensors", in_vllm_names),
    ],
)
def test_medusas_layouts_hold_the_same_heads(model, medusa, tmp_path, file, rename):
    first = publish(tmp_path / "first", "medusa_lm_head.pt", medusa.state_dict(), MEDUSA_CONFIG)
    tensors = {rename(name): x for name, x in medusa.state_dict().items()} | {"model.norm.weight": torch.ones(64)}
    bound, expected = (transom.Medusa(each).bind(model) for each in (publish(tmp_path, file, tensors, {}), first))
    assert (len(bound.parents), len(jax.tree.leaves(bound))) == (15, 3 * 5)
    for ours, theirs in zip(jax.tree.leaves(bound), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("matrix", ["own", "own rows", "lm_heads.0.weight", "lm_head.weight", "the model's"])
def test_which_output_matrix_medusas_heads_use(tiny, model, medusa, tmp_path, matrix, reduced):
    """`reduced` adds vLLM's `token_map`. "own rows" are matrices that hold only the rows that it names."""
    ids = SOME_IDS.flip(0) if reduced else ALL_IDS
    tensors = {in_vllm_names(name): x for name, x in medusa.state_dict().items()}
    matrices = [tensors.pop(f"lm_heads.{head}.weight") for head in range(3)]
    config = {}
    if matrix.startswith("own"):
        tensors |= {f"lm_heads.{head}.weight": x[ids] if "rows" in matrix else x for head, x in enumerate(matrices)}
    elif matrix == "the model's":
        matrices = [tiny.reference.lm_head.weight.data] * 3
    else:
        tensors[matrix] = matrices[1]
        matrices = [matrices[1]] * 3
        config["original_lm_head"] = True
    if reduced:
        tensors["token_map"] = ids
        config["truncated_vocab_size"] = None if matrix == "own rows" else len(ids)
    proposer = transom.Medusa(publish(tmp_path, "model.safetensors", tensors, config), [[0, 0, 0]]).bind(model)

    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    normed = tiny.reference.model.norm(x).detach()
    expected = torch.stack([head[:-1](normed) @ each[ids].T for head, each in zip(medusa, matrices, strict=True)], 1)
    np.testing.assert_allclose(medusa_heads(proposer)(model, normed.numpy()), expected, rtol=0, atol=1e-4)
    drafts = proposer.propose(bare_context(target=model, features=x.numpy()))
    np.testing.assert_array_equal(drafts, ids[expected.argmax(-1)])


def test_medusas_blocks_alone_use_a_tied_models_embedding(medusa, tmp_path):
    tied = Tiny.write(tmp_path / "tied", "llama", num_hidden_layers=1, tie_word_embeddings=True)
    tensors = {name: x for name, x in medusa.state_dict().items() if "linear" in name}
    model = transom.load(tied.folder, dtype="float32")
    proposer = transom.Medusa(publish(tmp_path, "medusa_lm_head.safetensors", tensors, {})).bind(model)
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([tied.reference.lm_head(head[:-1](x)).detach() for head in medusa], 1)
    np.testing.assert_allclose(medusa_heads(proposer)(model, x.numpy()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "taps"),
    [
        ({}, (2, 18, 33)),
        ({KEY: [1, 17, 36]}, (1, 17, 36)),
        ({KEY: [33, 2, 9, 18], "num_aux_hidden_states": 4}, (2, 9, 18, 33)),
        ({"eagle_config": {KEY: [2, 18, 33]}}, (2, 18, 33)),
        ({"eagle_config": {KEY: [1, 17, 32]}}, (2, 18, 33)),
        ({"eagle_config": {KEY: [24, 30, 36]}}, (24, 30, 36)),
        ({"eagle_config": {KEY: [1, 17, 36]}}, (1, 17, 36)),
        ({"eagle_config": {"layer_ids": [1, 17, 32]}}, (1, 17, 32)),
        ({"target_layer_ids": [3, 17, 35]}, (4, 18, 36)),
    ],
)
def test_which_layers_eagle_reads(fields, taps):
    assert Eagle3Config(Config(flat(**fields)), 36).taps == taps


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"vocab_size": 300}, {}, "its vocabulary is 300, and the model's is 256"),
        ({"hidden_size": 32}, {}, "its width is 32, and the model's is 64"),
        ({KEY: [1, 4, 9]}, {}, r"reads layers \[1, 4, 9\].* the model has 8"),
        ({}, {"midlayer.hidden_norm.weight": None}, "lacks the tensor midlayer.hidden_norm.weight"),
        ({}, {"d2t": None}, "lacks the tensor d2t"),
        ({}, {"d2t": torch.full((9,), 250)}, "d2t leads outside the model's vocabulary"),
        ({}, {"fc.weight": torch.ones(64, 128)}, r"fc.weight has shape \[64, 128\], but the config needs \[64, 192\]"),
        ({}, {"input_norm.weight": torch.ones(192)}, "no place for: input_norm.weight"),
        ({}, {"mask_hidden": torch.ones(192)}, "no place for: mask_hidden"),
        ({}, {"layers.0.hidden_norm.weight": torch.ones(64)}, "one tensor under two names"),
        ({}, {"d2t": -torch.arange(9)}, "d2t leads to one of the model's tokens twice"),
        ({"norm_before_fc": True}, {}, "lacks the tensor input_norm.weight"),
        ({"fc_norm": True}, {}, "lacks the tensor fc_norm.0.weight"),
        ({"num_hidden_layers": 2}, {}, "lacks the tensor layers.1."),
        ({KEY: [1, 4, 4]}, {}, "names a layer twice"),
        ({KEY: "1, 4, 5"}, {}, "must be a list of layer numbers"),
        ({"num_aux_hidden_states": 4}, {}, "num_aux_hidden_states = 4 does not match"),
        ({"layer_types": ["chunked_attention"]}, {}, "layer_types = .* must list"),
        ({"rope_is_neox_style": False}, {}, "rope_is_neox_style = False is not supported"),
        ({"is_causal": False}, {}, "is_causal = False is not supported"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor = 0.5"),
        ({"speculators_model_type": "peagle"}, {}, "speculators_model_type = 'peagle' is not EAGLE-3"),
        (speculators({"model_type": "gemma2"}), {}, "model_type = 'gemma2' is not a layer"),
    ],
)
def test_an_eagle_that_does_not_fit_is_named(model, tmp_path, fields, tensors, message):
    tensors = renamed(heads.Eagle(torch.arange(9)).state_dict(), SGLANG_NAMES) | tensors
    tensors = {name: x for name, x in tensors.items() if x is not None}
    publish(tmp_path, "model.safetensors", tensors, EAGLE_CONFIG | {"draft_vocab_size": 9} | fields)
    with pytest.raises(ValueError, match=f"{tmp_path}.*{message}"):
        transom.Eagle3(tmp_path).bind(model)


@pytest.mark.parametrize(
    ("change", "tree", "message"),
    [
        (lambda name, x: x[..., :32], None, "its width is 32, and the model's is 64"),
        (lambda name, x: x[:200], None, "its vocabulary is 200, and the model's is 256"),
        (lambda name, x: None if name == "1.2.weight" else x, None, "lacks the tensor 1.2.weight"),
        (lambda name, x: None if "linear" in name else x, None, "has no Medusa head"),
        (lambda name, x: None if ".1.linear" in name else x, None, "no place for: 0.2.weight"),
        (lambda name, x: None if name == "0.0.linear.bias" else x, None, "no place for: 0.1.linear.bias"),
        (lambda name, x: x.int(), None, "0.0.linear.bias is stored as Int"),
        (lambda name, x: x, [[0] * 4], "tree is 4 deep, and .* has 3 heads"),
        (lambda name, x: x, [0, 1], "tree must be a list of lists"),
        (lambda name, x: x, [], "the number of nodes in tree"),
    ],
)
def test_medusa_heads_that_do_not_fit_are_named(tiny, medusa, tmp_path, change, tree, message):
    tensors = {name: new for name, x in medusa.state_dict().items() if (new := change(name, x)) is not None}
    publish(tmp_path, "medusa_lm_head.pt", tensors, {})
    with pytest.raises(ValueError, match=message):
        tiny.llm(speculative=transom.Medusa(tmp_path, tree))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [("Medusa", {"vocab_size": 200}, "vocabulary is 256"), ("Eagle3", {"num_hidden_layers": 9}, "layers is 4")],
)
def test_a_loaded_head_is_checked_against_each_target(kind, change, message, tmp_path):
    config = SIZES | {"model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "medusa_num_heads": 2}))
    first, other = (transom.load(tmp_path, config=config | each, load_format="dummy") for each in ({}, change))
    with pytest.raises(ValueError, match=message):
        getattr(transom, kind)(tmp_path, load_format="dummy").bind(first).bind(other)
