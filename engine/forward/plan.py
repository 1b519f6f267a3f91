"""Plans a model's attention: each layer's window, its place in the KV cache, and the kernels that serve it."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from transom.engine.api.checks import check_flag, check_int
from transom.engine.api.config import AttentionOptions
from transom.engine.forward.split_heads import HeadSplit
from transom.kvcache.layout import AttentionWindow, Geometry, KVLayout, Place
from transom.models.attend import AttentionSpec, GrowingRope
from transom.models.causal_lm import CausalLM, dtype_of, model_spec
from transom.models.invariance import check_invariant, not_covered
from transom.models.params import DTYPES, parse_dtype
from transom.models.spec import ModelSpec
from transom.pallas_kernels.attention.api import ATTENTION
from transom.pallas_kernels.attention.problem import Problem
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.kv_write.api import KV_WRITE
from transom.pallas_kernels.linear.problem import LinearProblem
from transom.pallas_kernels.ssm.api import SCAN
from transom.pallas_kernels.target import Choice, Target

logger = logging.getLogger("transom")

KV_DTYPES = DTYPES | {"fp8": FP8, "int8": np.dtype(np.int8)}
_TYPICAL_TOKENS = (1, 64, 2048)  # In a step: one sequence, a decode batch and a prefill.
_ENDLESS = 2**30  # Positions are int32.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionPlan:
    """The static decisions about a model's attention layers, which every step of an engine shares."""

    layout: KVLayout
    places: tuple[Place, ...]  # One for each attention layer, as are `problems` and `choices`.
    problems: tuple[Problem, ...]  # The shapes and dtypes of each layer's attention during decode.
    target: Target
    choices: tuple[Choice, ...]  # Each layer's attention backend.
    other_choices: tuple[Choice, ...]  # The backends of the other operations, without repeats.
    tensor_parallel_size: int  # The layout and the problems describe one device's share.
    first_state: int  # The index of the model's first recurrent state in `layout.states`.
    endless: bool  # The window keeps every query as near to its keys as in training, so length is unlimited.
    rope_length: int  # The sequence length that sets the frequencies of a `GrowingRope`.
    max_len: int
    for_draft: "AttentionPlan | None" = None  # The plan of a second model, whose layers share this KV cache.

    @property
    def summary(self) -> tuple[str, str]:
        """The attention backend, or `"mixed"` if layers differ, and why."""
        backends = {choice.backend for choice in self.choices}
        reasons = dict.fromkeys(choice.reason for choice in self.choices)
        return "mixed" if len(backends) > 1 else backends.pop(), "; ".join(reasons)

    @property
    def kernels(self) -> list[Choice]:
        """Every distinct choice of an implementation, the second model's included."""
        for_draft = self.for_draft.kernels if self.for_draft else []
        return list(dict.fromkeys([*self.choices, *self.other_choices, *for_draft]))


def plan_attention(
    model: CausalLM,
    target: Target,
    options: AttentionOptions,
    *,
    length: int | None = None,
    draft: ModelSpec | None = None,
    tensor_parallel_size: int = 1,
) -> AttentionPlan:
    """Lays out a model's KV cache, and chooses its kernels.

    `length` is the longest sequence, if the caller has named one. `draft` describes a second model whose layers
    share the KV cache.
    """
    sink_tokens = check_int("sink_tokens", options.sink_tokens, 0, _ENDLESS)
    window = options.attention_window
    if window is not None:
        window = check_int("attention_window", window, 1, _ENDLESS)
    if sink_tokens and window is None:
        raise ValueError("sink_tokens needs attention_window: without one, no token is forgotten")

    def window_of(trained: int | None) -> AttentionWindow:
        # A layer that was trained with a window this short has learnt to do without sink tokens.
        if window is None or (trained is not None and trained <= window):
            return AttentionWindow(trained)
        return AttentionWindow(window, sink_tokens)

    own = model_spec(model)
    dtype = dtype_of(model)
    if options.kv_cache_dtype not in (None, "auto"):
        dtype = parse_dtype(options.kv_cache_dtype, "kv_cache_dtype", KV_DTYPES)
    layers = [
        (window_of(trained), geometry) for trained, geometry in _layers_with_kv(own.attention, tensor_parallel_size)
    ]
    layout = KVLayout.plan(layers, page_size=check_int("page_size", options.page_size, 1, 1024), dtype=dtype)
    layout = layout.with_proposer_layers(_layers_with_kv(draft.attention if draft else (), tensor_parallel_size))
    states = [
        spec if spec.groups % tensor_parallel_size else dataclasses.replace(spec, shards=tensor_parallel_size)
        for spec in own.recurrent + (draft.recurrent if draft else ())
    ]
    layout = dataclasses.replace(layout, states=tuple(states))

    endless = window is not None and window + sink_tokens <= model.max_len and not own.reads_positions
    if window is not None and not endless:
        reason = "it uses absolute positions" if own.reads_positions else "attention_window and sink_tokens exceed it"
        logger.warning("The model's limit of %d tokens holds, since %s", model.max_len, reason)
    farthest = window + sink_tokens if window and endless else (length or 0)  # From a query to a key.
    trained_lengths = [spec.rope.native for spec in own.attention if isinstance(spec.rope, GrowingRope)]
    rope_length = min(max(farthest, min(trained_lengths)), model.max_len) if trained_lengths else 0
    max_len = _ENDLESS if endless else model.max_len
    if trained_lengths and length is None and not endless:
        max_len = rope_length
    if max_len < model.max_len:
        logger.info("Past %d tokens this model's RoPE changes: max_model_len may be up to %d", max_len, model.max_len)

    if check_flag("batch_invariant", options.batch_invariant):
        check_invariant(model, length=rope_length, sharded=target.sharded)
        if sink_tokens:
            raise not_covered("sink_tokens", "they are attended to in a second call, which has no invariant form")
        if dtype != dtype_of(model):
            raise not_covered(f"a kv_cache_dtype of {dtype}", f"the training pass attends in {dtype_of(model)}")
        target = dataclasses.replace(target, batch_invariant=True)

    def plan(found: ModelSpec, stored: Sequence[Place], first_state: int, rope_length: int) -> AttentionPlan:
        places: list[Place] = []
        unused = iter(stored)
        for spec in found.attention:
            places.append(next(unused) if spec.shares is None else places[spec.shares])
        splits = (HeadSplit(spec, tensor_parallel_size) for spec in found.attention)
        problems = tuple(_decode_problem(np.dtype(found.query_dtype), split, layout) for split in splits)
        return AttentionPlan(
            layout=layout,
            places=tuple(places),
            problems=problems,
            target=target,
            choices=tuple(target.choose(ATTENTION, problem) for problem in problems),
            other_choices=_other_choices(found, problems, target, tensor_parallel_size),
            tensor_parallel_size=tensor_parallel_size,
            first_state=first_state,
            endless=endless,
            rope_length=rope_length,
            max_len=max_len,
        )

    for_draft = None
    if draft and draft.attention:
        # The second model's RoPE may change with the length even where the first one's does not.
        draft_length = rope_length
        if any(isinstance(spec.rope, GrowingRope) for spec in draft.attention):
            draft_length = max(rope_length, min(farthest, model.max_len))
        for_draft = plan(draft, layout.places[len(layers) :], len(own.recurrent), draft_length)
    return dataclasses.replace(plan(own, layout.places, 0, rope_length), for_draft=for_draft)


def _other_choices(spec: ModelSpec, problems: Sequence[Problem], target: Target, devices: int) -> tuple[Choice, ...]:
    """Returns what serves the KV writes, scans, linear layers and experts, for a few typical sizes of step."""
    choices = []
    for layer, problem in zip(spec.attention, problems, strict=True):
        if layer.shares is None:
            no_rope = Choice(KV_WRITE.name, "xla", "without RoPE, the write is a single scatter")
            choices.append(target.choose(KV_WRITE, problem) if layer.rope else no_rope)
    choices += [target.choose(SCAN, layer) for layer in spec.recurrent]
    for operation, traced in spec.operations:
        share = traced.share(devices) if isinstance(traced, LinearProblem) else traced
        choices += [target.choose(operation, dataclasses.replace(share, tokens=tokens)) for tokens in _TYPICAL_TOKENS]
    return tuple(dict.fromkeys(choices))


def _layers_with_kv(specs: Sequence[AttentionSpec], devices: int) -> list[tuple[int | None, Geometry]]:
    """Returns the window, and the geometry on one device, of each layer that stores keys and values of its own."""
    own = (spec for spec in specs if spec.shares is None)
    return [(spec.window, Geometry(HeadSplit(spec, devices).kv_heads, spec.head_dim)) for spec in own]


def _decode_problem(dtype: np.dtype, split: HeadSplit, layout: KVLayout) -> Problem:
    return Problem(
        dtype=dtype,
        kv_dtype=layout.dtype,
        head_dim=split.spec.head_dim,
        page_size=layout.page_size,
        kv_heads=split.kv_heads,
        group=split.group,
        scaled=layout.scaled,
        biased=split.spec.biased,
    )
