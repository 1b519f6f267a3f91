"""Medusa's heads: from one hidden state, head `h` guesses the token that comes `h + 1` after the model's own."""

import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.decoder import Decoder
from transom.models.draft_checkpoint import DraftCheckpoint, check_fit
from transom.models.layers import Linear, matmul
from transom.models.weights import parameters

# A block's matrix, as Medusa or as vLLM names it. The heads may share their file with the model.
_BLOCK = re.compile(
    r"(?P<prefix>(?:medusa_heads?\.)?)(?P<vllm>blocks\.)?(?P<head>\d+)\.(?:layers\.)?(?P<block>\d+)"
    r"\.(?(vllm)|linear\.)weight"
)


class _Block(nnx.Module):
    def __init__(self, width: int, dtype: np.dtype, bias: bool) -> None:
        self.linear = Linear(width, (width,), dtype, bias=bias)


class MedusaHead(nnx.Module):
    def __init__(self, width: int, vocab_size: int, dtype: np.dtype, *, blocks: int, bias: bool) -> None:
        self.blocks = nnx.List([_Block(width, dtype, bias) for _ in range(blocks)])
        self.lm_head = Linear(width, (vocab_size,), dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Logits, from the model's last hidden state after its norm."""
        for block in self.blocks:
            x += jax.nn.silu(block.linear(x))
        return matmul("ti,io->to", x, self.lm_head.weight[...], jnp.float32)


def count_heads(checkpoint: DraftCheckpoint) -> int:
    """By the tensors, since some published configs declare too few."""
    if checkpoint.tensors is None:
        return checkpoint.config.size("medusa_num_heads", checkpoint.config.get("num_heads"))
    return 1 + max(int(match["head"]) for match in _blocks(checkpoint))


def load_heads(checkpoint: DraftCheckpoint, target: Decoder, count: int) -> tuple[list[MedusaHead], np.ndarray | None]:
    """The first `count` heads, and the model's id for each of their logits if those cover part of the vocabulary."""
    if checkpoint.tensors is None:
        blocks = checkpoint.config.size("medusa_num_layers", 1)
        heads = [
            MedusaHead(target.width, target.vocab_size, target.dtype, blocks=blocks, bias=True) for _ in range(count)
        ]
        return [checkpoint.fill(head, str, ()) for head in heads], None

    matches, shapes = _blocks(checkpoint), checkpoint.shapes
    first, blocks = matches[0], 1 + max(int(match["block"]) for match in matches)
    check_fit(checkpoint.name, "width", shapes[first[0]][-1], target.width)
    bias, token_map = first[0].removesuffix("weight") + "bias" in shapes, first["prefix"] + "token_map"

    def names_of(head: int) -> Callable[[str], str]:
        def stored_name(leaf: str) -> str:
            if leaf == "lm_head.weight":
                owner = 0 if checkpoint.config.flag("original_lm_head") else head
                return first["prefix"] + (f"lm_heads.{owner}.weight" if first["vllm"] else f"{head}.{blocks}.weight")
            _, block, _, kind = leaf.split(".")
            path = f"blocks.{head}.layers.{block}" if first["vllm"] else f"{head}.{block}.linear"
            return f"{first['prefix']}{path}.{kind}"

        return stored_name

    vocab_size, ids = shapes.get(names_of(0)("lm_head.weight"), (target.vocab_size,))[0], None
    if token_map in shapes and vocab_size < target.vocab_size:
        ids = checkpoint.read_ids(token_map, vocab_size, target.vocab_size)
    else:
        check_fit(checkpoint.name, "vocabulary", vocab_size, target.vocab_size)
    head = MedusaHead(target.width, vocab_size, target.dtype, blocks=blocks, bias=bias)
    namings = map(names_of, range(count))
    return [checkpoint.fill(head, name, shapes.keys() & set(map(name, parameters(head)))) for name in namings], ids


def _blocks(checkpoint: DraftCheckpoint) -> list[re.Match[str]]:
    if matches := [match for name in checkpoint.shapes if (match := _BLOCK.fullmatch(name))]:
        return matches
    raise ValueError(
        f"{checkpoint.name} has no Medusa head: no tensor like 0.0.linear.weight or blocks.0.layers.0.weight"
    )
