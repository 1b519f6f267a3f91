"""Model families as Flax NNX modules, and their checkpoints."""

from transom.models.attend import Attend
from transom.models.causal_lm import CausalLM
from transom.models.checkpoint.load import load
from transom.models.checkpoint.save import save
from transom.models.families.registry import Registry
from transom.models.layers.lora.adapters import add_lora

__all__ = ["Attend", "CausalLM", "Registry", "add_lora", "load", "save"]
