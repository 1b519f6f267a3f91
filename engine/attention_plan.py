"""How a model's layers attend: what each sees, how the pool stores it, and which backend serves it."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from transom.engine.checks import check_int
from transom.kvcache.layout import KVLayout, Reach
from transom.models import CausalLM
from transom.models.layers import AttentionSpec
from transom.models.weights import DTYPES, parse_dtype
from transom.pallas_kernels.call import Problem
from transom.pallas_kernels.dispatch import Choice, choose_backend
from transom.pallas_kernels.storage import FP8

logger = logging.getLogger("transom")

KV_DTYPES = DTYPES | {"fp8": FP8, "int8": np.dtype(np.int8)}
_ENDLESS = 2**30  # Positions are int32.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionPlan:
    layout: KVLayout
    choice: Choice
    endless: bool  # No query is further from a key than in training, however long its sequence.
    for_guest: "AttentionPlan | None" = None  # For a proposer's own layers.

    def max_len(self, model: CausalLM) -> int:
        return _ENDLESS if self.endless else model.max_len


def plan_attention(
    model: CausalLM,
    device: Any,
    *,
    page_size: int = 64,
    kv_cache_dtype: str | None = None,
    attention_backend: str = "auto",
    attention_window: int | None = None,
    sink_tokens: int = 0,
    guest: Sequence[AttentionSpec] = (),
) -> AttentionPlan:
    """The options are those of `LLM`, and `guest` is a proposer's layers."""
    sink_tokens = check_int("sink_tokens", sink_tokens, 0, _ENDLESS)
    limit = None if attention_window is None else check_int("attention_window", attention_window, 1, _ENDLESS)
    if sink_tokens and limit is None:
        raise ValueError("sink_tokens needs attention_window: without one, no token is forgotten")

    def reach(own: int | None) -> Reach:
        """A layer that was trained with a window this short has learnt to do without the first tokens."""
        return Reach(own) if limit is None or (own is not None and own <= limit) else Reach(limit, sink_tokens)

    specs, dtype = model.attention_specs, model.dtype
    if kv_cache_dtype not in (None, "auto"):
        dtype = parse_dtype(kv_cache_dtype, "kv_cache_dtype", KV_DTYPES)
    layout = KVLayout.plan(
        [reach(spec.window) for spec in specs],
        page_size=check_int("page_size", page_size, 1, 1024),
        dtype=dtype,
        **_geometry(specs),
    )
    if guest:
        layout = layout.hosting([spec.window for spec in guest], **_geometry(guest))
    endless = limit is not None and limit + sink_tokens <= model.max_len
    if limit is not None and not endless:
        logger.warning(
            "The model's limit of %d tokens holds, since attention_window and sink_tokens exceed it", model.max_len
        )

    def plan(layout: KVLayout, specs: Sequence[AttentionSpec]) -> AttentionPlan:
        choice = choose_backend(attention_backend, decode_problem(model.dtype, specs, layout), device)
        for_guest = plan(layout.guest, guest) if layout.guest else None
        return AttentionPlan(layout=layout, choice=choice, endless=endless, for_guest=for_guest)

    return plan(layout, specs)


def _geometry(specs: Sequence[AttentionSpec]) -> dict[str, int]:
    [(kv_heads, head_dim)] = {(spec.kv_heads, spec.head_dim) for spec in specs}  # A model's pairs are all alike.
    return {"kv_heads": kv_heads, "head_dim": head_dim}


def decode_problem(dtype: np.dtype, specs: Sequence[AttentionSpec], layout: KVLayout) -> Problem:
    return Problem(
        dtype=dtype,
        kv_dtype=layout.dtype,
        head_dim=layout.head_dim,
        page_size=layout.page_size,
        kv_heads=layout.kv_heads,
        group=max(spec.heads // spec.kv_heads for spec in specs),
        scaled=layout.scaled,
    )
