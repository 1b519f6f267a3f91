"""Model families as Flax NNX modules, and their checkpoints."""

from transom.models.attend import Attend
from transom.models.causal_lm import CausalLM
from transom.models.loading import load
from transom.models.registry import Registry
from transom.models.saving import save

__all__ = ["Attend", "CausalLM", "Registry", "load", "save"]
