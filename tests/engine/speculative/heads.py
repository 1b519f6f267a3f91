"""Medusa's and EAGLE-3's heads in torch, with their published tensor names, and fitted to a tiny model."""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from tests.tiny import SIZES, VOCAB

WIDTH = SIZES["hidden_size"]
EAGLE_CONFIG = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 8}


def states_of(tiny, texts):
    """The input of each layer, and last the final norm's output."""
    with torch.no_grad():
        return tiny.reference(torch.as_tensor(texts), output_hidden_states=True).hidden_states


def fit(module, loss, steps):
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return module.requires_grad_(False)


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def publish(folder, name, tensors, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if name.endswith(".safetensors"):
        save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / name)
    else:
        torch.save(tensors, folder / name)
    return folder


class ResBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + nn.functional.silu(self.linear(x))


def fit_medusa(tiny, texts, start):
    """The answers in `texts` begin at `start`."""
    heads = nn.ModuleList(nn.Sequential(ResBlock(), ResBlock(), nn.Linear(WIDTH, VOCAB, bias=False)) for _ in range(3))
    last = states_of(tiny, texts)[-1][:, start - 1 :]

    def loss():
        return sum(cross_entropy(head(last[:, : -h - 2]), texts[:, start + h + 1 :]) for h, head in enumerate(heads))

    return fit(heads, loss, 40)


class Eagle(nn.Module):
    def __init__(self, ids, norm_before_residual=False):
        """`ids` is its vocabulary."""
        super().__init__()
        config = transformers.LlamaConfig(**EAGLE_CONFIG, attn_implementation="eager")
        self.fc, self.norm = nn.Linear(3 * WIDTH, WIDTH, bias=False), llama.LlamaRMSNorm(WIDTH)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = llama.LlamaRMSNorm(WIDTH)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * WIDTH, getattr(layer.self_attn, name).out_features, False))
        self.lm_head, self.rope = nn.Linear(WIDTH, len(ids), bias=False), llama.LlamaRotaryEmbedding(config)
        self.register_buffer("d2t", ids - torch.arange(len(ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(VOCAB), ids))
        self.ids, self.norm_before_residual = ids, norm_before_residual

    def forward(self, embedded, x):
        layer, length = self.midlayer, x.shape[1]
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(x)], -1)
        mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
        attended, _ = layer.self_attn(both, self.rope(x, torch.arange(length)[None]), mask)
        x = (layer.hidden_norm(x) if self.norm_before_residual else x) + attended
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def features(self, states):
        depth = len(states) - 1
        return torch.cat([states[2], states[depth // 2], states[depth - 3]], -1)

    def drafts(self, tiny, text, count):
        states, embed = states_of(tiny, [text]), tiny.reference.get_input_embeddings()
        x, tokens = self.fc(self.features(states))[:, :-1], text[1:]
        for _ in range(count):
            out = self(embed(torch.tensor([tokens])), x)[:, -1:]
            x, tokens = torch.cat([x, out], 1), [*tokens, int(self.ids[self.lm_head(self.norm(out)).argmax()])]
        return tokens[-count:]


def fit_eagle(tiny, texts, start):
    ids = texts[:, start:].unique()
    eagle, states = Eagle(ids), states_of(tiny, texts)
    features, labels = eagle.features(states), torch.searchsorted(ids, texts)

    def loss():
        first = eagle(states[0][:, 1:-1], eagle.fc(features[:, :-2]))
        second = eagle(states[0][:, 2:-1], first[:, :-1])  # It also has to go on from its own output.
        outs = first[:, start - 1 :], second[:, start - 1 :]
        return sum(cross_entropy(eagle.lm_head(eagle.norm(x)), labels[:, start + 1 + n :]) for n, x in enumerate(outs))

    return fit(eagle, loss, 60)
