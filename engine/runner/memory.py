"""Sizes an engine's batches and its KV cache, from its options, their defaults and the device's memory."""

import bisect
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from transom.engine.api.checks import check_float, check_int
from transom.engine.api.config import Limits, SizeOptions, SpeculationLimits
from transom.engine.runner.devices import Devices
from transom.engine.speculative.tree import Tree
from transom.kvcache.layout import KVLayout

_CPU_POOL_BYTES = 2**30
_LARGE_GPU_BYTES = 48 * 2**30  # Of JAX's memory. With less, the workspace of large steps would crowd out pages.
# Decode steps, and rounds of speculation, in one call. A call costs the host about a millisecond, which matters beside
# a GPU's step and not beside a CPU's.
_DECODE_STEPS = {"cpu": 1, "gpu": 8}
_ROUNDS = {"cpu": 1, "gpu": 4}
_MIXED_SEQS = {"gpu": 16}  # Each of them costs a mixed step the logits of a whole chain.
_STEPS_BESIDE_DRAFT_LAYERS = 4  # At least. Those layers cost a pass for each call, also while no drafts are made.
_ENOUGH_SNAPSHOTS = 128  # Of recurrent states, or else two for each slot. The widest beam search needs this many.
_SNAPSHOT_SHARE = 1 / 4
_POOL_BITS = 6  # Significant bits of the KV cache's size, which cost it 1% on average and 3% at worst.
WORKSPACE_MARGIN = 1.25  # For the allocator's fragments, and for smaller steps that XLA plans differently.


class Note(NamedTuple):
    """A line for the log."""

    level: int
    message: str


class DraftShape(NamedTuple):
    """The facts about a proposer that affect an engine's limits."""

    tree: Tree
    back_off: bool
    has_layers: bool  # It has attention layers of its own.


def _with_speculation(limits: Limits, drafts: DraftShape | None, platform: str) -> Limits:
    """Returns `limits` with the sizes of the calls that speculate, if there is a proposer."""
    if drafts is None:
        return limits
    tree = drafts.tree
    budget = limits.max_num_batched_tokens
    if tree.nodes > budget:
        raise ValueError(f"{tree.nodes - 1} drafts need max_num_batched_tokens of at least {tree.nodes}, got {budget}")
    per_call = min(_ROUNDS.get(platform, 1), budget // tree.nodes)
    mixed_seqs = min(_MIXED_SEQS.get(platform, 0), limits.batch_sizes[-1])
    rounds = SpeculationLimits(
        per_call=per_call,
        gain=per_call * tree.longest,
        scratch=tree.nodes - tree.longest,
        max_seqs=min(limits.max_num_seqs, budget // tree.nodes),
        back_off=drafts.back_off,
        mixed_seqs=mixed_seqs if mixed_seqs > 1 and not tree.branches else 0,
    )
    steps = limits.decode_steps
    if drafts.has_layers:
        steps = max(steps, min(_STEPS_BESIDE_DRAFT_LAYERS, budget))
    return dataclasses.replace(limits, speculation=rounds, decode_steps=steps)


def requested_limits(options: SizeOptions, platform: str, memory: Mapping[str, int] | None, model_len: int) -> Limits:
    """Returns the checked options, or their defaults, before the KV cache's budget lowers any of them."""

    def option(name: str, value: int | None, default: int, low: int = 1, high: int = 2**20) -> int:
        return default if value is None else check_int(name, value, low, high)

    on_cpu = platform == "cpu"
    gpu_seqs, gpu_tokens = (512, 8192) if (memory or {}).get("bytes_limit", 0) >= _LARGE_GPU_BYTES else (256, 2048)
    step_tokens = option("max_num_batched_tokens", options.max_num_batched_tokens, 512 if on_cpu else gpu_tokens)
    return Limits(
        max_model_len=option("max_model_len", options.max_model_len, model_len, 2, model_len),
        max_num_seqs=option("max_num_seqs", options.max_num_seqs, 32 if on_cpu else gpu_seqs, high=2**14),
        max_num_batched_tokens=step_tokens,
        num_pages=0,
        decode_steps=min(_DECODE_STEPS.get(platform, 1), step_tokens),
    )


class Demands(NamedTuple):
    """What needs an engine's device memory besides the KV cache, in bytes."""

    weights: int  # Those that are still to be loaded.
    decode_state: Callable[[Limits], int]
    workspace: int  # What the largest step needs while it runs.


def is_sized_by_free_memory(options: SizeOptions, memory: Mapping[str, int] | None) -> bool:
    """Returns whether the KV cache takes what the device has left, so that `Demands` matter."""
    return options.kv_cache_memory_bytes is None and memory is not None


def plan_limits(
    options: SizeOptions,
    layout: KVLayout,
    device: Devices,
    memory: Mapping[str, int] | None,
    demands: Demands,
    *,
    model_len: int,
    drafts: DraftShape | None = None,
) -> tuple[Limits, list[Note]]:
    """Returns an engine's limits, and what to log of them. Any one sequence within them fits in the KV cache.

    `memory` is the devices' `memory_stats`, and `model_len` is the model's own limit.
    """
    utilization = check_float("gpu_memory_utilization", options.gpu_memory_utilization, 0, 1)
    notes = []
    limits = requested_limits(options, device.platform, memory, model_len)
    shortest = options.max_model_len or 2  # The length that must fit: one that was asked for is never lowered.

    def sequence_bytes(length: int, slots: int = 1) -> int:
        """Returns the size of a KV cache with pages for one sequence, and with `slots` recurrent states."""
        return layout.pool_bytes(layout.sequence_pages(length, limits.max_uncommitted), slots)

    most_snapshots = max(2 * limits.max_num_seqs, _ENOUGH_SNAPSHOTS) if layout.slot_bytes else 0
    most_useful = limits.max_num_seqs * sequence_bytes(limits.max_model_len) + layout.pool_bytes(0, most_snapshots)
    if options.kv_cache_memory_bytes is not None:
        budget = check_int("kv_cache_memory_bytes", options.kv_cache_memory_bytes, 0)
        origin = f"kv_cache_memory_bytes={budget}"
    elif memory:
        # The limit is what JAX may use, whether or not it has preallocated that. The user's arrays are in use.
        workspace = demands.workspace
        ceiling = min(utilization * memory["bytes_limit"], memory["bytes_limit"] - WORKSPACE_MARGIN * workspace)
        spare = int(ceiling) - memory["bytes_in_use"] - demands.weights - demands.decode_state(limits)
        budget = min(_rounded_down(max(spare, 0)), most_useful)
        origin = (
            f"the {budget:,} bytes that gpu_memory_utilization={utilization} leaves "
            f"after the weights, other arrays and {workspace:,} bytes for the largest step"
        )
    elif device.platform != "cpu":
        raise ValueError(
            f"the KV cache cannot be sized, since the free memory of {device} is unknown: set kv_cache_memory_bytes"
        )
    else:
        needed = sequence_bytes(shortest, options.max_num_seqs or 1)
        budget = min(max(_CPU_POOL_BYTES, needed), most_useful)
        origin = f"the default of {budget:,} bytes on a CPU"

    slots = limits.max_num_seqs
    if layout.slot_bytes and options.max_num_seqs is None:
        # Recurrent states get up to half of the budget, and leave room for one sequence.
        for_states = min(budget // 2, budget - sequence_bytes(shortest, 0))
        slots = max(min(slots, for_states // layout.slot_bytes), 1)
        if slots < limits.max_num_seqs:
            reason = f"each has {layout.slot_bytes:,} bytes of recurrent state"
            notes.append(Note(logging.INFO, f"max_num_seqs is {slots}, since {reason}"))
    # The longest sequence that fits.
    length = bisect.bisect_right(range(1, limits.max_model_len + 1), budget, key=lambda n: sequence_bytes(n, slots))
    if length < shortest:
        states = f" and the recurrent states of max_num_seqs={slots}" if layout.slot_bytes else ""
        raise ValueError(
            f"the KV cache is too small for one sequence: {shortest} tokens{states} need "
            f"{sequence_bytes(shortest, slots):,} bytes, more than {origin}"
            + (f"; max_model_len={length} would fit" if length >= 2 else "")
        )
    if length < limits.max_model_len:
        whole = (
            f"a sequence of any length up to {model_len} needs {sequence_bytes(limits.max_model_len, slots):,} bytes"
        )
        notes.append(Note(logging.WARNING, f"max_model_len is {length}: no more fits in {origin}, and {whole}"))
    # Snapshots get a share of what one sequence's pages leave, and all that no sequence could use.
    left = budget - sequence_bytes(length, slots)
    for_snapshots = max(int(_SNAPSHOT_SHARE * left), budget - slots * sequence_bytes(length))
    snapshots = most_snapshots and min(most_snapshots, for_snapshots // layout.slot_bytes)
    if most_snapshots and not snapshots:
        notes.append(Note(logging.WARNING, f"No prefix can be reused: {origin} leaves no room to save a state"))
    num_pages = layout.pages_within(budget - layout.pool_bytes(0, slots + snapshots))
    limits = dataclasses.replace(
        limits, max_model_len=length, max_num_seqs=slots, num_pages=num_pages, num_snapshots=snapshots
    )
    return _with_speculation(limits, drafts, device.platform), notes


def _rounded_down(size: int) -> int:
    """Keeps the leading bits of a size. It is in every step's shape, so a few bytes must seldom change it."""
    dropped = max(size.bit_length() - _POOL_BITS, 0)
    return size >> dropped << dropped
