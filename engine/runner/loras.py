"""The named LoRA adapters of an engine: the size of their bank, and how one is read for it."""

import os
from typing import Any

import numpy as np
from flax import nnx

from transom.engine.api.checks import check_int
from transom.engine.api.loras import LoRATable
from transom.models import CausalLM
from transom.models.checkpoint.load import open_adapter
from transom.models.layers.decoder import Decoder
from transom.models.layers.lora.adapters import adapter_leaves, adapter_specs, without_lora
from transom.models.layers.lora.bank import Bank, bank_entry, bank_shapes
from transom.models.params import FLOAT32, as_shapes, parameters

_DEFAULT_RANK = 16
_MAX_WIDTH = 2**14  # Of the whole bank. Every step reads it, so an engine would crawl long before this.


class NamedLoRAs:
    """The room that an engine has for named adapters.

    Attributes:
        rank: The largest rank of an adapter, or 0 if there is no room.
        bank: The shapes of the bank, or None if there is no room.
        table: The adapters that are loaded.
    """

    def __init__(self, model: CausalLM, max_loras: int, max_lora_rank: int | None) -> None:
        """Checks `LLM`'s options of the same names, for a model that may hold shapes."""
        count = check_int("max_loras", max_loras, 0, _MAX_WIDTH)
        is_ours = len(parameters(nnx.state(model, nnx.LoRAParam))) == len(adapter_leaves(model))
        self.table = LoRATable(count, has_base=is_ours)
        self.rank = 0
        self.bank: Bank | None = None
        self._base: Decoder | None = None
        if not count:
            if max_lora_rank is not None:
                raise ValueError("max_lora_rank needs max_loras, the number of named adapters to make room for")
            return
        if not (isinstance(model, Decoder) and is_ours):
            raise ValueError("max_loras is for Transom's own families, without the adapters of another library")
        rank = _DEFAULT_RANK if max_lora_rank is None else max_lora_rank
        self.rank = check_int(f"with max_loras={count}, max_lora_rank", rank, 1, _MAX_WIDTH // count)
        self.bank = bank_shapes(model, count * self.rank)
        self._base = without_lora(as_shapes(model))

    def read(self, adapter: Any) -> list[np.ndarray]:
        """Returns the leaves for a place in the bank, from what `LLM.load_lora` takes."""
        if self._base is None:
            raise ValueError("this LLM has no room for named adapters: create one with max_loras=")
        if isinstance(adapter, str | os.PathLike):
            peft = open_adapter(adapter)
            adapted = peft.attach(self._base, FLOAT32)
            specs, leaves = adapter_specs(adapted), peft.read_on_host(adapted)
        else:
            specs, leaves = adapter_specs(adapter), parameters(adapter)
        if not specs:
            raise ValueError(
                "expected a PEFT folder or hub id, a model from transom.add_lora, or its nnx.state, "
                f"got a {type(adapter).__name__} that records no adapter's rank and alpha"
            )
        return list(bank_entry(bank_shapes(self._base, self.rank), specs, leaves).values())
