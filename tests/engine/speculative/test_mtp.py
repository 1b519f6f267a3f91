"""The MTP head of a Qwen3.5 checkpoint, against one that is built from transformers' layers and wired as in vLLM."""

import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx

import transom
from tests.engine.speculative.scripted import assert_same_answers
from tests.engine.speculative.test_verifier import plainly
from tests.support.probe import Probe
from tests.support.shapes import few_shapes
from tests.support.tiny import SMALL, TINY_CONFIGS, VOCAB, Tiny, params, random_prompts
from transom.models.layers.lora.adapters import adapters

PROMPTS = random_prompts(9, 30, 2)
SEEN = []
GREEDY = params(24, temperature=0)


class Head(torch.nn.Module):
    def __init__(self, target):
        super().__init__()
        text = target.model
        self.fc = torch.nn.Linear(128, 64, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (type(text.norm)(64) for _ in range(3))
        fields = text.config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.body = [type(text)(type(text.config)(**fields, attn_implementation="eager"))]  # Not a submodule.
        self.layers, self.body[0].norm = self.body[0].layers, self.norm
        for name, weight in self.named_parameters():
            if "norm" in name:
                torch.nn.init.normal_(weight, 0, 0.2)

    def forward(self, embedded, hidden):
        both = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], dim=-1)
        return self.body[0](inputs_embeds=self.fc(both), use_cache=False).last_hidden_state


def add_head(tiny, head):
    """Stores it as published checkpoints do: in a shard of its own, with no prefix, and with one tensor an expert."""
    tensors = {}
    for name, weight in head.state_dict().items():
        owner, _, fused = name.rpartition(".experts.")
        parts = fused.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(weight if owner else ()):
            pieces = zip(parts, matrix.chunk(len(parts)), strict=True)
            tensors |= {f"mtp.{owner}.experts.{expert}.{part}_proj.weight": x.clone() for part, x in pieces}
        tensors |= {} if owner else {f"mtp.{name}": weight}
    safetensors.torch.save_file(tensors, tiny.folder / "mtp.safetensors")
    index = json.loads((tiny.folder / "model.safetensors.index.json").read_text())
    tiny.edit(
        "model.safetensors.index.json", weight_map=index["weight_map"] | dict.fromkeys(tensors, "mtp.safetensors")
    )


def drafts_of(tiny, head, tokens, count, vocab=None):
    """Returns the greedy drafts after `tokens`, each from a whole pass with no cache."""
    model = tiny.reference
    with torch.no_grad():
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        following = tokens[1:]
        for _ in range(count):
            state = head(model.model.embed_tokens(torch.tensor([following])), hidden)[:, -1:]
            hidden = torch.cat([hidden, state], dim=1)
            following = [*following, int(model.lm_head(state)[..., :vocab].argmax())]
    return following[-count:]


def fit(tiny, head):
    """Teaches the head the target's greedy answers to `PROMPTS`. A random target has no rule that it could learn."""
    model = tiny.reference.requires_grad_(False)
    answered = []
    for prompt in PROMPTS:
        answered.append(list(prompt))
        while len(answered[-1]) < 56:
            answered[-1].append(int(tiny.logits(answered[-1:])[0, -1].argmax()))
    tokens = torch.tensor(answered)
    hidden = model.model(tokens, use_cache=False).last_hidden_state
    embedded, wanted = model.model.embed_tokens(tokens[:, 1:]), model.lm_head(hidden[:, 1:]).argmax(-1)
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    for _ in range(150):
        logits = model.lm_head(head(embedded, hidden[:, :-1]))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten()).backward()
        optimizer.step()


def headed(folder, model_type="qwen3_5_text", fitted=False):
    tiny = Tiny.write(folder, model_type, **TINY_CONFIGS[model_type] | {"mlp_only_layers": []})
    head = Head(tiny.reference).eval()
    if fitted:
        fit(tiny, head)
    add_head(tiny, head)
    return tiny, head


class Recording(transom.MTP):
    """Notes the first sequence's length and drafts in `SEEN`."""

    def propose(self, context):
        drafts = super().propose(context)
        jax.debug.callback(lambda *row: SEEN.append([each.tolist() for each in row]), context.lengths[0], drafts[0])
        return drafts


@pytest.mark.parametrize(
    ("model_type", "vocab"), [("qwen3_5_text", None), pytest.param("qwen3_next", 40, marks=pytest.mark.slow)]
)
def test_the_drafts_are_those_of_the_head(tmp_path, model_type, vocab):
    tiny, head = headed(tmp_path, model_type)
    SEEN.clear()
    with few_shapes(tiny.llm(speculative=Recording(draft_vocab_size=vocab, back_off=False), chunk=8)) as llm:
        [result] = llm.generate(PROMPTS[1], params(8, temperature=0))
    tiny.check([result])
    tokens = PROMPTS[1] + result.outputs[0].token_ids
    rounds = [(length, drafts) for length, drafts in SEEN if length <= len(tokens)]
    assert len(rounds) > 4
    for length, drafts in rounds:
        assert drafts == drafts_of(tiny, head, tokens[:length], 3, vocab)


@pytest.mark.slow
def test_a_fitted_head_is_accepted_and_is_updated_with_the_model(tmp_path):
    tiny, _ = headed(tmp_path, fitted=True)
    expected = plainly(tiny, PROMPTS, GREEDY)
    model = transom.load(tiny.folder, dtype="float32")
    llm = few_shapes(transom.LLM(model, speculative=transom.MTP(1, back_off=False), **SMALL))

    def acceptance():
        before = llm.stats()
        assert_same_answers(llm.generate(PROMPTS, GREEDY), expected)
        accepted, drafted = (llm.stats()[key] - before[key] for key in ("accepted_tokens", "drafted_tokens"))
        return accepted / drafted

    fitted = acceptance()
    assert fitted > 0.8
    state = nnx.to_pure_dict(nnx.state(model))
    head = state.pop("mtp")
    llm.sleep(drop_weights=True)
    llm.update_params(state)  # A trainer without the head leaves it as it is.
    assert acceptance() == fitted
    llm.update_params(state | {"mtp": jax.tree.map(np.zeros_like, head)})
    assert acceptance() < 5 / VOCAB


def test_the_head_follows_the_tensors_and_survives_saving(tmp_path):
    tiny, head = headed(tmp_path / "source", "qwen3_5_moe_text")
    model = transom.load(tiny.folder, dtype="float32")
    np.testing.assert_array_equal(model.mtp.fc.weight[...], head.fc.weight.detach().T)
    for format in ("orbax", "huggingface"):
        transom.save(model, tmp_path / format, format=format)
        jax.tree.map(np.testing.assert_array_equal, transom.load(tmp_path / format, dtype="float32").mtp, model.mtp)
    assert not any("mtp" in name for name in adapters(transom.add_lora(model, key=jax.random.key(0))))
    with pytest.raises(ValueError, match="draft_vocab_size"):
        transom.MTP(draft_vocab_size=VOCAB + 1).bind(model)
    assert Probe(tiny.edit(mtp_num_hidden_layers=0).llm()).model.mtp is None

    tiny.reference.save_pretrained(tmp_path / "tuned")  # As after fine-tuning: the field stays, and the tensors go.
    tuned = Tiny(tmp_path / "tuned", tiny.reference).edit(mtp_num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"one layer of mtp\.\* tensors"):
        tuned.llm(speculative=transom.MTP())
