"""The programs that an `LLM` compiles for its device.

They take the leaves of `Modules` as a list, since flattening a Flax module would cost milliseconds in every call.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.engine.api.config import Limits, StepKind
from transom.engine.api.sampling_params import MAX_LOGPROBS
from transom.engine.api.sampling_settings import MAX_TOP
from transom.engine.forward.halts import Halts
from transom.engine.forward.inputs import StepInput
from transom.engine.forward.redraw import redraw
from transom.engine.forward.step import DecodeState, StepConfig, StepOutput, decode_steps, step
from transom.engine.runner.devices import Devices
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.runner.packing.redraws import Redraw
from transom.engine.runner.packing.starts import StartRows
from transom.engine.sampling.logits_processors import LogitsState
from transom.engine.sampling.sampler import Samples
from transom.engine.sampling.token_logprobs import tempered_logprobs
from transom.engine.speculative.mixed import mixed_step
from transom.engine.speculative.proposer import ANSWER_PIECE, Proposer
from transom.engine.speculative.state import DraftState, tracked_decode_steps, tracked_prefill
from transom.engine.speculative.verifier import VerifyOutput, run_rounds
from transom.kvcache.cache import Cache
from transom.models.causal_lm import CausalLM, float_logits, model_spec
from transom.models.layers.lora.bank import Bank, bank_shapes, with_bank, with_entry
from transom.pallas_kernels.settled import settled
from transom.pallas_kernels.ssm.recurrence import State
from transom.pallas_kernels.target import tracing_for
from transom.pallas_kernels.topk import largest, take

COPIES_PER_CALL = 16  # Of pages, for copy-on-write.
_SCORED_PER_PASS = 128  # Tokens whose logits exist at once during scoring.


class Modules(NamedTuple):
    """The Flax modules whose weights an engine holds."""

    model: CausalLM
    proposer: Proposer | None
    lora_bank: Bank | None = None


class PackedOutput(NamedTuple):
    """A call's output. Ids and the bits of their log-probabilities share an array, for one transfer."""

    samples: jax.Array  # [2, steps, seqs] int32. A call that drafts has a third row: see `_rounds_as_steps`.
    top: jax.Array  # [2, steps, seqs, MAX_TOP] int32. It is read only if a request wants it.
    # These two do not leave the device.
    hidden: jax.Array | None = None  # [tokens, width], for scoring, unless the call only decodes.
    logits: jax.Array | None = None  # [seqs, vocab], for a redraw, if the call is one step.

    @classmethod
    def of(cls, samples: Samples, *further_rows: jax.Array) -> "PackedOutput":
        chosen = jnp.stack([samples.tokens, samples.logprobs.view(jnp.int32), *further_rows])
        return cls(chosen, jnp.stack([samples.top_ids, samples.top_logprobs.view(jnp.int32)]))

    @classmethod
    def of_prefill(cls, output: StepOutput) -> "PackedOutput":
        packed = cls.of(jax.tree.map(lambda field: field[None], output.samples))
        return packed._replace(hidden=output.hidden, logits=output.logits)

    @classmethod
    def of_decode(cls, outputs: StepOutput) -> "PackedOutput":
        return cls.of(outputs.samples)._replace(logits=outputs.logits[0] if len(outputs.logits) == 1 else None)


class Score(NamedTuple):
    """Names the program that scores the tokens of a prefill step of this size."""

    tokens: int

    def __str__(self) -> str:
        return f"the scoring of {self.tokens} tokens"


class Upkeep(enum.Enum):
    """Names the small programs that look after the KV cache, the decode state and the named adapters between steps."""

    ALLOCATE = "allocate"
    ALLOCATE_LOGITS_STATE = "allocate_logits_state"  # Not before a request has a use for it.
    COPY_PAGES = "copy_pages"
    SET_LORA = "set_lora"
    SET_LOGITS_STATE = "set_logits_state"  # Of one slot.
    COPY_STATE = "copy_state"
    START_SEQUENCES = "start_sequences"
    REMEMBER = "remember"

    def __str__(self) -> str:
        return self.value


ProgramName = Bucket | Score | Redraw | Upkeep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that an engine's programs are made from, apart from its devices. It holds no arrays."""

    structure: Any  # The pytree structure of `Modules`.
    leaves: tuple[tuple[tuple[int, ...], Any], ...]  # The shape and dtype of each weight.
    config: StepConfig
    limits: Limits

    @classmethod
    def of(cls, modules: Modules, config: StepConfig, limits: Limits) -> "Blueprint":
        weights, structure = jax.tree.flatten(modules)
        leaves = tuple((tuple(leaf.shape), leaf.dtype) for leaf in weights)
        return cls(structure=structure, leaves=leaves, config=config, limits=limits)


class Program(NamedTuple):
    """A function and the shapes that it is compiled for."""

    label: str  # Its name in profiles.
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    out_shardings: Any
    donated: tuple[int, ...] = ()


class Programs:
    """Defines the programs of one engine, and traces them from shapes alone.

    Attributes:
        modules: The model and the proposer, with each weight's shape and sharding in its place.
        buckets: The shapes of the steps.
    """

    def __init__(self, blueprint: Blueprint, devices: Devices) -> None:
        self.blueprint = blueprint
        self.devices = devices
        shapes = [jax.ShapeDtypeStruct(*leaf) for leaf in blueprint.leaves]
        self.modules: Modules = devices.describe(jax.tree.unflatten(blueprint.structure, shapes))
        self.buckets = Bucket.all(blueprint.config.layout, blueprint.limits)

    @functools.cached_property
    def buffers(self) -> tuple[Cache, DecodeState]:
        """The shapes and shardings of the KV cache and the decode state."""
        with jax.set_mesh(None):  # The caller's is not the engine's.
            shapes = jax.eval_shape(functools.partial(_allocate, self.modules, self.blueprint, self.devices.count))
        shardings = jax.tree.broadcast(self._buffer_shardings, shapes)
        return jax.tree.map(lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), shapes, shardings)

    @property
    def largest(self) -> list[ProgramName]:
        """The programs from which every other's need of memory follows. The last is a redraw.

        They leave out the slowest to compile: several decode steps with the whole sampler. Those need no more than
        their temperature-only twin and a redraw together.
        """
        by_kind = {(each.kind, each.steps): each for each in self.buckets}
        steps = [
            dataclasses.replace(each, temperature_only=True) if kind is StepKind.DECODE and count > 1 else each
            for (kind, count), each in by_kind.items()
        ]
        prefill = by_kind[StepKind.PREFILL, 1]
        return [*steps, Score(prefill.tokens), Redraw(prefill.seqs, self.modules.model.vocab_size)]

    @property
    def stand_ins(self) -> list[ProgramName]:
        """The programs that can run any batch between them, with padding."""
        by_kind = {(each.kind, each.steps): each for each in self.buckets}
        plain_redraw = Redraw(by_kind[StepKind.PREFILL, 1].seqs, self.modules.model.vocab_size, temperature_only=True)
        return list(dict.fromkeys([*self.largest, *by_kind.values(), plain_redraw, Upkeep.ALLOCATE_LOGITS_STATE]))

    def with_companions(self, buckets: list[Bucket]) -> list[ProgramName]:
        """Returns `buckets` and every other program that an engine with those steps may run, in the order to build."""
        scores = dict.fromkeys(Score(each.tokens) for each in buckets if each.kind is StepKind.PREFILL)
        single_steps = (
            each for each in buckets if each.steps == 1 and each.kind in (StepKind.PREFILL, StepKind.DECODE)
        )
        sizes = dict.fromkeys(each.seqs for each in single_steps)
        redraws = [Redraw(seqs, self.modules.model.vocab_size, plain) for plain in (False, True) for seqs in sizes]
        return [*self._upkeep(), *buckets, *redraws, *scores]

    def define(self, name: ProgramName) -> Program:
        weights = jax.tree.leaves(self.modules)
        replicated = self.devices.sharding()
        if isinstance(name, Bucket):
            inputs = map(self._replicated, name.pack(None, num_slots=0))
            function = functools.partial(_step, self.blueprint, name)
            out_shardings = *self._buffer_shardings, replicated
            arguments = weights, self.buffers[0], self._state_for(name), *inputs
            return Program(name.kind.value, function, arguments, out_shardings, donated=(1, 2))
        if isinstance(name, Score):
            last = model_spec(self.modules.model).result[-1]
            hidden = jax.ShapeDtypeStruct((name.tokens, *last.shape[1:]), last.dtype, sharding=replicated)
            targets = self._replicated(np.zeros(name.tokens, np.int32))
            temperatures = self._replicated(np.ones(name.tokens, np.float32))
            score = functools.partial(_score, self.blueprint)
            return Program("score", score, (weights, hidden, targets, temperatures), replicated)
        if isinstance(name, Redraw):
            return self._define_redraw(name)
        return self._upkeep()[name]

    def trace(self, name: ProgramName, exported: Callable[..., Any] | None = None) -> jax.stages.Traced:
        """Traces a program. `exported` stands in for its function, if another process has lowered that already."""
        program = self.define(name)

        def run(*arguments: Any) -> Any:
            with tracing_for(self.blueprint.config.target):
                return (exported or program.function)(*arguments)

        run.__name__ = f"transom_{program.label}"
        # With unused arguments left out, two programs that read different weights could have the same text.
        jitted = self.devices.jit(run, program.out_shardings, donate_argnums=program.donated, keep_unused=True)
        return jitted.trace(*program.arguments)

    @property
    def _buffer_shardings(self) -> tuple[Any, Any]:
        """Pytree prefixes for the KV cache and the decode state. Only the former is sharded, by head."""
        by_heads: Any = self.devices.sharding(1)
        replicated: Any = self.devices.sharding()
        layers = self.blueprint.config.layout.states
        states = [State(replicated, by_heads if spec.shards > 1 else replicated) for spec in layers]
        return Cache(by_heads, by_heads, states), replicated

    def _replicated(self, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.devices.sharding())

    def _state_for(self, name: Bucket | Redraw) -> DecodeState:
        state = self.buffers[1]
        return state._replace(logits_state=None) if name.temperature_only else state

    def _define_redraw(self, name: Redraw) -> Program:
        replicated = self.devices.sharding()
        shaped: Any = functools.partial(jax.ShapeDtypeStruct, sharding=replicated)
        num_top = 0 if self.blueprint.limits.redraws_filters else min(MAX_TOP, name.vocab_size)
        output = PackedOutput(
            samples=shaped((2, 1, name.seqs), jnp.int32),
            top=shaped((2, 1, name.seqs, num_top), jnp.int32),
            logits=shaped((name.seqs, name.vocab_size), jnp.float32),
        )
        arguments = self._state_for(name), output, *map(self._replicated, name.pack(None, {}, num_slots=0))
        function = functools.partial(_redraw, self.blueprint.config, name)
        return Program("redraw", function, arguments, replicated, donated=(0,))

    def _upkeep(self) -> dict[Upkeep, Program]:
        """Returns the small programs that this engine has a use for."""
        cache, state = self.buffers
        cache_shardings, replicated = self._buffer_shardings
        slot = self._replicated(np.int32(0))
        copies = self._replicated(np.zeros((2, COPIES_PER_CALL), np.int32))

        def allocator(name: Upkeep, shapes: Any, shardings: Any) -> dict[Upkeep, Program]:
            zeros = functools.partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            return {name: Program(name.value, zeros, (), shardings)}

        def setter(name: Upkeep, function: Callable[..., Any], part: Any, *new: Any) -> dict[Upkeep, Program]:
            arguments = part, *jax.tree.map(self._replicated, new)
            return {name: Program(name.value, function, arguments, replicated, donated=(0,))}

        found = allocator(Upkeep.ALLOCATE, (cache, state._replace(logits_state=None)), self._buffer_shardings)
        found |= allocator(Upkeep.ALLOCATE_LOGITS_STATE, state.logits_state, replicated)
        found[Upkeep.COPY_PAGES] = Program("copy_pages", _copy_pages, (cache, copies), cache_shardings, donated=(0,))
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), state.logits_state)
        found |= setter(Upkeep.SET_LOGITS_STATE, LogitsState.with_row, state.logits_state, slot, row)
        if jax.tree.leaves(rows := StartRows.of(state)):
            found |= setter(Upkeep.START_SEQUENCES, StartRows.with_rows, rows, *rows.padding())
        if state.halts is not None:
            arguments = cache, slot, slot
            found[Upkeep.COPY_STATE] = Program("copy_state", Cache.with_state_copy, arguments, cache_shardings, (0,))
        if (proposer := self.modules.proposer) and proposer.remembers:
            leaves, structure = jax.tree.flatten(proposer)
            piece = self._replicated(np.zeros(ANSWER_PIECE + 2, np.int32))
            remember = functools.partial(_remember, structure)
            found[Upkeep.REMEMBER] = Program("remember", remember, (leaves, piece), [x.sharding for x in leaves], (0,))
        if self.modules.lora_bank is not None:
            bank = jax.tree.leaves(self.modules.lora_bank)
            model: Any = self.modules.model
            entry = jax.tree.leaves(self.devices.describe(bank_shapes(model, self.blueprint.config.lora_rank)))
            shardings = [leaf.sharding for leaf in bank]
            found[Upkeep.SET_LORA] = Program("set_lora", with_entry, (bank, slot, entry), shardings, donated=(0,))
        return found


def _allocate(modules: Modules, blueprint: Blueprint, num_devices: int) -> tuple[Cache, DecodeState]:
    model, proposer, _ = modules
    config = blueprint.config
    limits = blueprint.limits
    slots = limits.max_num_seqs
    rows = (jnp.zeros((slots, model.vocab_size), dtype) for dtype in (jnp.int32, jnp.float32))
    drafts = None if proposer is None else DraftState.allocate(model, proposer, slots, limits.max_model_len)
    halts = Halts.allocate(slots) if limits.num_snapshots else None
    state = DecodeState(jnp.zeros(slots, jnp.int32), LogitsState(*rows), drafts, config.bans.allocate(slots), halts)
    cache = Cache.allocate(config.layout, limits.num_pages, limits.num_states, config.target.platform, num_devices)
    return cache, state


def _step(
    blueprint: Blueprint, bucket: Bucket, weights: list[jax.Array], cache: Cache, state: DecodeState, *packed: jax.Array
) -> tuple[Cache, DecodeState, PackedOutput]:
    """Runs one call of a bucket's steps. `packed` is a result of `Bucket.pack`."""
    modules = jax.tree.unflatten(blueprint.structure, weights)
    inputs = bucket.unpack(*packed)
    if bucket.temperature_only:
        inputs = inputs._replace(settings=inputs.settings.temperature_only())
    with settled(weights):
        return _run_call(modules, cache, state, inputs, blueprint.config, bucket)


def _run_call(
    modules: Modules, cache: Cache, state: DecodeState, inputs: StepInput, config: StepConfig, bucket: Bucket
) -> tuple[Cache, DecodeState, PackedOutput]:
    """Runs the steps of one call. Without a proposer, none of speculation's code takes part."""
    model, proposer, lora_bank = modules
    if lora_bank is not None:
        model = with_bank(model, lora_bank)
    if proposer is not None:
        return _run_with_proposer(model, proposer, cache, state, inputs, config=config, bucket=bucket)
    if bucket.kind is StepKind.PREFILL:
        cache, state, output = step(model, cache, state, inputs, config=config, kind=bucket.kind)
        return cache, state, PackedOutput.of_prefill(output)
    cache, state, outputs = decode_steps(model, cache, state, inputs, config=config, count=bucket.steps)
    return cache, state, PackedOutput.of_decode(outputs)


def _run_with_proposer(*arguments: Any, config: StepConfig, bucket: Bucket) -> tuple[Cache, DecodeState, PackedOutput]:
    """Runs the steps of a call so that the proposer sees their tokens. `arguments` are those of `run_rounds`."""
    if bucket.kind is StepKind.PREFILL:
        cache, state, output = tracked_prefill(*arguments, config=config)
        return cache, state, PackedOutput.of_prefill(output)
    if bucket.kind is StepKind.DECODE:
        cache, state, outputs = tracked_decode_steps(*arguments, config=config, count=bucket.steps)
        return cache, state, PackedOutput.of_decode(outputs)
    if bucket.kind is StepKind.MIXED:
        cache, state, one_round = mixed_step(*arguments, config=config)
        verified = jax.tree.map(lambda field: field[None], one_round)
    else:
        cache, state, verified = run_rounds(*arguments, config=config, count=bucket.steps)
    return cache, state, PackedOutput.of(*_rounds_as_steps(verified))


def _rounds_as_steps(rounds: VerifyOutput) -> tuple[Samples, jax.Array]:
    """Lays out rounds like decode steps, with a step for each depth of each round.

    The token is -1 at a depth that was not reached. The second result has each round's number of drafts at its depth 0.
    """
    samples, counts, drafted = rounds
    depth = jnp.arange(samples.tokens.shape[2])[None, None]
    samples = samples._replace(tokens=jnp.where(depth < counts[..., None], samples.tokens, -1))
    fields = samples, jnp.where(depth == 0, drafted[..., None], 0)
    return jax.tree.map(lambda field: lax.collapse(field.swapaxes(1, 2), 0, 2), fields)


def _redraw(
    config: StepConfig, name: Redraw, state: DecodeState, output: PackedOutput, *packed: jax.Array
) -> tuple[DecodeState, PackedOutput]:
    """Returns a step's output with some rows drawn again. `packed` is a result of `Redraw.pack`."""
    assert output.logits is not None
    inputs = name.unpack(*packed)
    if name.temperature_only:
        inputs = inputs._replace(settings=inputs.settings.temperature_only())
    state, samples = redraw(state, output.logits, inputs, config)
    new = PackedOutput.of(jax.tree.map(lambda field: field[None], samples))
    is_new = (inputs.lengths > 0)[None, None]
    chosen = jnp.where(is_new, new.samples, output.samples)
    if not (output.top.size and new.top.size):  # A temperature-only sampler reports no likeliest tokens.
        return state, PackedOutput(chosen, new.top if new.top.size else output.top)
    return state, PackedOutput(chosen, jnp.where(is_new[..., None], new.top, output.top))


def _remember(structure: Any, leaves: list[jax.Array], piece: jax.Array) -> list[jax.Array]:
    """Returns a proposer's leaves after a piece of answers, which comes behind its length and its partition."""
    proposer = jax.tree.unflatten(structure, leaves)
    proposer.remember_answers(piece[2:], piece[0], piece[1])
    changed = jax.tree.leaves(proposer)
    if [(x.shape, x.dtype) for x in changed] != [(x.shape, x.dtype) for x in leaves]:
        raise ValueError(f"{type(proposer).__name__}.remember_answers must keep the shapes and dtypes of its arrays")
    return changed


def _score(
    blueprint: Blueprint, weights: list[jax.Array], hidden: jax.Array, targets: jax.Array, temperatures: jax.Array
) -> jax.Array:
    """Turns a prefill's hidden states into the log-probabilities of given tokens, each at its own temperature.

    The result is `[2, tokens, 1 + MAX_LOGPROBS]`: ids, and the bits of their log-probabilities. Each token's target
    comes first, and then its likeliest successors.
    """
    model = jax.tree.unflatten(blueprint.structure, weights).model
    size = min(len(targets), _SCORED_PER_PASS)
    rows = jnp.arange(math.ceil(len(targets) / size) * size).reshape(-1, size).clip(max=len(targets) - 1)

    def score(some: jax.Array) -> jax.Array:  # A few tokens at a time, since their logits are large.
        logprobs = tempered_logprobs(float_logits(model, hidden[some]), temperatures[some, None])
        _, top_ids = largest(logprobs, min(MAX_LOGPROBS, model.vocab_size))
        ids = jnp.hstack([targets[some, None], top_ids])
        return jnp.stack([ids, take(logprobs, ids).view(jnp.int32)])

    return lax.collapse(lax.map(score, rows).swapaxes(0, 1), 1, 3)


def _copy_pages(cache: Cache, copies: jax.Array) -> Cache:
    """Copies the pages `copies[0]` to the pages `copies[1]`, in every layer."""
    return cache.with_copies(copies[0], copies[1])
