"""Settles an engine's limits with the compiler's help, and starts on its programs meanwhile."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, Self

import jax

from transom.engine.api.config import Limits, SizeOptions
from transom.engine.forward.step import StepConfig
from transom.engine.runner.compilation.compiler import Compiler
from transom.engine.runner.compilation.policy import background_compilations, compiles_in_background
from transom.engine.runner.devices import Devices
from transom.engine.runner.memory import WORKSPACE_MARGIN, Demands, DraftShape, is_sized_by_free_memory, plan_limits
from transom.engine.runner.programs import Blueprint, Modules, Programs, Upkeep
from transom.engine.runner.weights import pending_bytes
from transom.engine.speculative.tree import Tree

logger = logging.getLogger("transom")


def workspace_bytes(compiler: Compiler) -> int:
    """Returns the most memory that an engine's programs need while they run, by XLA's account of the largest.

    It includes the state of the penalties, which is allocated only once a request needs it.
    """
    programs = compiler.programs
    analyses: list[Any] = [each.memory_analysis() for each in compiler.get_all(programs.largest)]
    *temporary, sampler = (each.temp_size_in_bytes for each in analyses)
    outputs = max(each.output_size_in_bytes - each.alias_size_in_bytes for each in analyses)
    unread = outputs  # That of the call before.
    return max(temporary) + sampler + outputs + unread + _bytes_of(programs.buffers[1].logits_state)


def _bytes_of(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _bytes_left(memory: dict[str, int] | None, weights: int) -> int:
    """Returns what a device will have free once its weights are loaded, or 0 if that is unknown."""
    return memory["bytes_limit"] - memory["bytes_in_use"] - weights if memory else 0


class LimitsPlanner:
    """Breaks a circle: the KV cache gets what the largest step leaves, and its size is in that step's shape.

    The first `limits` suppose that the step fits in what `gpu_memory_utilization` leaves free anyway. That mostly
    holds, and then the programs that were compiled to check it are the ones that run. Entering the `with` block starts
    them, and an exception in it abandons them.
    """

    def __init__(
        self, shapes: Modules, config: StepConfig, devices: Devices, options: SizeOptions, others: Sequence[Devices]
    ) -> None:
        """`others` are the devices of further replicas. All get the limits of the one with the least memory left."""
        self._shapes = shapes
        self._config = config
        self._devices = devices
        self._own_weights = pending_bytes((shapes.model, shapes.lora_bank))
        replicas = [(devices.memory_stats(), self._own_weights)]
        replicas += [(each.memory_stats(), pending_bytes(each.describe(shapes))) for each in others]
        memory, weights = min(replicas, key=lambda replica: _bytes_left(*replica))
        self._needs_workspace = is_sized_by_free_memory(options, memory)
        self._demands = Demands(weights, self._decode_state_bytes, workspace=0)
        model_len = config.attention.max_len
        drafts = self._draft_shape()
        self._plan = functools.partial(
            plan_limits, options, config.layout, devices, memory, model_len=model_len, drafts=drafts
        )
        self.limits, self._notes = self._plan(self._demands)
        self.step_bytes = 0  # The memory to keep free for a step, where that is known.

    def __enter__(self) -> Self:
        """Starts on the programs. If they cannot be compiled beside the weights, they are finished before the load."""
        programs = self._programs(self.limits)
        room = background_compilations(programs, self._own_weights)
        self._compiler = self._start_compiler(programs)
        if self._devices.spans_processes or room < len(programs.largest):
            try:
                self._check_workspace()
            except BaseException:
                self._compiler.cancel()
                raise
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._compiler.cancel()

    def settle(self) -> Compiler:
        """Makes `limits` and `step_bytes` final, and returns the compiler of their programs."""
        self._check_workspace()
        for note in self._notes:
            logger.log(*note)
        return self._compiler

    def _check_workspace(self) -> None:
        """Waits for XLA's account of the largest programs, if the KV cache's size depends on it, and plans again."""
        if not self._needs_workspace:
            return
        workspace = workspace_bytes(self._compiler)
        self.step_bytes = int(WORKSPACE_MARGIN * workspace)
        self.limits, self._notes = self._plan(self._demands._replace(workspace=workspace))
        if self.limits != self._compiler.programs.blueprint.limits:
            self._compiler.close()
            self._compiler = self._start_compiler(self._programs(self.limits))
            self._compiler.get_all(self._compiler.programs.largest)  # While autotuning has the KV cache's memory.
        self._needs_workspace = False

    def _programs(self, limits: Limits) -> Programs:
        return Programs(Blueprint.of(self._shapes, self._config, limits), self._devices)

    def _start_compiler(self, programs: Programs) -> Compiler:
        """Starts on the programs that the engine needs first. Where it costs the caller no time, the others follow."""
        compiler = Compiler(programs)
        first = programs.largest if self._needs_workspace else []
        compiler.prefetch([*first, Upkeep.ALLOCATE], urgent=True)
        if compiles_in_background(self._devices) and compiler.has_workers:
            limits = programs.blueprint.limits
            pool = self._config.layout.pool_bytes(limits.num_pages, limits.num_states)
            # Nothing waits for the slowest stand-in, so it starts now only if it can go on tuning beside the KV cache.
            has_room = background_compilations(programs, self._own_weights + pool) > 1
            compiler.prefetch(programs.stand_ins, urgent=has_room and self._needs_workspace)
            compiler.prefetch(programs.with_companions(programs.buckets))
        return compiler

    def _decode_state_bytes(self, limits: Limits) -> int:
        _, state = self._programs(limits).buffers
        return _bytes_of(state._replace(logits_state=None))

    def _draft_shape(self) -> DraftShape | None:
        proposer = self._shapes.proposer
        if proposer is None:
            return None
        # Adaptive speculation goes by the clock, on which processes would disagree.
        back_off = proposer.back_off and not self._devices.spans_processes
        has_layers = self._config.attention.for_draft is not None
        return DraftShape(Tree(tuple(proposer.parents)), back_off, has_layers)
