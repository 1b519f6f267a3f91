"""Medusa and EAGLE-3 against heads that were built, fitted and saved in torch."""

import json
import re

import jax
import numpy as np
import pytest
import torch

import transom
from tests.engine.shapes import few_shapes
from tests.engine.speculative import heads
from tests.engine.speculative.heads import EAGLE_CONFIG, publish
from tests.engine.speculative.scripted import recording
from tests.tiny import GEMMA, SIZES, VOCAB, Tiny, params, random_prompts

PROMPT = 6
TREE = [[0, 0, 0], [1, 0], [0, 2, 1], [3]]
MEDUSA_CONFIG = {"medusa_num_heads": 2, "medusa_num_layers": 2}  # Published configs, too, declare too few heads.


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its next token depends mostly on the last one, so that small heads can learn it."""
    folder, kinds = tmp_path_factory.mktemp("target"), GEMMA["layer_types"] * 2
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


def run(tiny, proposer):
    """Greedy answers to new prompts, fed in chunks. Returns the drafts after each text, and the tokens a round."""
    proposer, seen = recording(proposer)
    llm = few_shapes(tiny.llm(speculative=proposer, chunk=16))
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
    publish(tmp_path, "pytorch_model.bin", eagle.state_dict(), EAGLE_CONFIG | {"draft_vocab_size": len(eagle.ids)})
    seen, gain = run(tiny, transom.Eagle3(tmp_path, 3, back_off=False))
    assert gain > 1.7
    for text, drafts in seen:
        assert drafts == eagle.drafts(tiny, text, 3)


@pytest.mark.slow
def test_the_speculators_format_with_its_own_embedding(tiny, tmp_path, monkeypatch):
    torch.manual_seed(0)
    eagle, embedding = heads.Eagle(torch.arange(VOCAB), norm_before_residual=True), torch.nn.Embedding(VOCAB, 64)
    for name, weight in eagle.named_parameters():
        torch.nn.init.normal_(weight, float("norm" in name), 0.2)
    tensors = {name.replace("midlayer", "layers.0"): x for name, x in eagle.state_dict().items() if "2" not in name}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE_CONFIG}
    publish(tmp_path, "model.safetensors", tensors | {"embed_tokens.weight": embedding.weight.data}, config)
    seen, _ = run(tiny, transom.Eagle3(tmp_path, 2, back_off=False))
    monkeypatch.setattr(tiny.reference, "get_input_embeddings", lambda: embedding)
    for text, drafts in seen[::4]:
        assert drafts == eagle.drafts(tiny, text, 2)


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


def test_medusas_token_map_leads_to_the_models_ids(model, medusa, tmp_path):
    ids, tensors = torch.arange(VOCAB - 1, 0, -2), {in_vllm_names(name): x for name, x in medusa.state_dict().items()}
    tensors = {name: x[ids] if "lm_heads" in name else x for name, x in tensors.items()} | {"token_map": ids}
    proposer = transom.Medusa(publish(tmp_path, "model.safetensors", tensors, {}), [[0, 0]]).bind(model)
    x = torch.randn(5, 64)
    fields = dict.fromkeys(["tokens", "lengths", "_inputs", "_adjustments", "_cache", "_plan"])
    drafts = proposer.propose(transom.DraftContext(target=model, features=x.numpy(), **fields))
    normed = torch.tensor(np.array(model.norm(x.numpy())))
    np.testing.assert_array_equal(drafts.T, [ids[head(normed)[:, ids].argmax(-1)] for head in medusa[:2]])


KEY = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("fields", "taps"),
    [({}, (2, 4, 5)), ({KEY: [1, 3, 8]}, (1, 3, 8)), ({"eagle_config": {KEY: [1, 3, 4]}}, (2, 4, 5))],
)
def test_which_layers_eagle_reads(model, tmp_path, fields, taps):
    (tmp_path / "config.json").write_text(json.dumps(EAGLE_CONFIG | fields))
    assert transom.Eagle3(tmp_path, load_format="dummy").bind(model).taps == taps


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
    ],
)
def test_an_eagle_that_does_not_fit_is_named(tiny, tmp_path, fields, tensors, message):
    tensors = {name: x for name, x in (heads.Eagle(torch.arange(9)).state_dict() | tensors).items() if x is not None}
    publish(tmp_path, "model.safetensors", tensors, EAGLE_CONFIG | {"draft_vocab_size": 9} | fields)
    with pytest.raises(ValueError, match=f"{tmp_path}.*{message}"):
        tiny.llm(speculative=transom.Eagle3(tmp_path))


@pytest.mark.parametrize(
    ("change", "tree", "message"),
    [
        (lambda name, x: x[..., :32], None, "its width is 32, and the model's is 64"),
        (lambda name, x: x[:200], None, "its vocabulary is 200, and the model's is 256"),
        (lambda name, x: None if name == "1.2.weight" else x, None, "lacks the tensor 1.2.weight"),
        (lambda name, x: None if "linear" in name else x, None, "has no Medusa head"),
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
