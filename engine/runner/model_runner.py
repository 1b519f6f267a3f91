"""The model runner, which runs the scheduler's batches on the device."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Iterable

import jax
import numpy as np

from transom.engine.api.loras import FIRST_LOADED_ID, LoRATable
from transom.engine.forward.step import DecodeState
from transom.engine.runner.compilation.compiler import Compiler
from transom.engine.runner.compilation.policy import background_compilations, compiles_in_background
from transom.engine.runner.launch import Launch, for_host
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.runner.packing.buffers import Packed, is_unused
from transom.engine.runner.packing.redraws import Redraw
from transom.engine.runner.packing.starts import StartRows
from transom.engine.runner.programs import COPIES_PER_CALL, Modules, PackedOutput, Score, Upkeep
from transom.engine.runner.weights import AdapterUpdate, place_weights
from transom.engine.sampling.logits_processors import LogitsState
from transom.engine.scheduling.batch import Batch
from transom.engine.scheduling.sequence import Sequence
from transom.engine.speculative.proposer import ANSWER_CONTEXT, ANSWER_PIECE, Proposer, check_same_proposer
from transom.kvcache.cache import Cache
from transom.models import CausalLM
from transom.models.layers.mtp import MTP_PREFIX
from transom.models.params import parameters
from transom.models.sharding import put


class ModelRunner:
    """Owns an engine's weights, KV cache and decode state, and launches the compiled program that fits each batch."""

    def __init__(
        self, modules: Modules, compiler: Compiler, loras: LoRATable, *, seeded: bool, step_bytes: int
    ) -> None:
        """Places the weights and allocates the KV cache.

        `seeded` says that every request's draws are repeatable, and `step_bytes` is the memory to keep for a step.
        """
        programs = compiler.programs
        self._compiler = compiler
        self._shapes = programs.modules
        self._config = programs.blueprint.config
        self._limits = programs.blueprint.limits
        self._devices = programs.devices
        self._buckets = programs.buckets
        self._seeded = seeded
        self._step_bytes = step_bytes
        self._has_run: set[Bucket] = set()
        weakref.finalize(self, compiler.cancel)
        self._proposer_weights = self._placed_proposer(modules.proposer)
        self._mtp_head: dict[str, jax.Array] = {}
        self._weights: list[jax.Array] | None = jax.block_until_ready(self._placed(parameters(modules.model).items()))
        self.weight_version = 0
        self.loras = loras
        self._lora_bank = [put(np.zeros(x.shape, x.dtype), x.sharding) for x in jax.tree.leaves(self._shapes.lora_bank)]
        self._zeros: dict[int, jax.Array] = {}  # By size, for rare buffers that a batch does not use.
        self._buffers: tuple[Cache, DecodeState] | None = self._allocate()

    @property
    def modules(self) -> Modules:
        return jax.tree.unflatten(self._compiler.programs.blueprint.structure, self._live_weights())

    @property
    def model(self) -> CausalLM:
        return self.modules.model

    def set_weights(self, arrays: Iterable[tuple[str, jax.Array]], *, block: bool) -> None:
        """Replaces the model's weights, and with `block` waits for their casts. `arrays` may be lazy, as a cast is."""
        with jax.set_mesh(None):  # As at start-up. Otherwise JAX 0.10 would compile the casts again.
            if isinstance(arrays, AdapterUpdate):
                arrays = self._with_adapters(arrays).items()
            self._weights = None  # First, so that a cast has their memory to use.
            weights = self._placed(arrays)
        self._weights = jax.block_until_ready(weights) if block else weights
        self.weight_version += 1

    def set_proposer(self, proposer: Proposer) -> None:
        """Takes the weights of a bound proposer, or raises if it is unlike the engine's."""
        check_same_proposer(proposer, self._shapes.proposer)
        self._set_proposer_weights(self._placed_proposer(proposer))

    def remember(self, sequences: list[Sequence]) -> None:
        """Shows finished answers to the proposer, if that keeps any. Those of one partition share their launches."""
        if not (self._shapes.proposer and self._shapes.proposer.remembers):
            return
        texts: dict[int, list[int]] = collections.defaultdict(list)
        for sequence in sequences:
            texts[sequence.partition] += [*sequence.tokens[max(sequence.prompt_len - ANSWER_CONTEXT, 0) :], -1]
        for partition, tokens in texts.items():
            for start in range(0, len(tokens), ANSWER_PIECE):
                piece = tokens[start : start + ANSWER_PIECE]
                packed = np.pad(np.array([len(piece), partition, *piece], np.int32), (0, ANSWER_PIECE - len(piece)))
                self._set_proposer_weights(self._compiler.get(Upkeep.REMEMBER)(self._proposer_weights, packed))

    def _placed(self, arrays: Iterable[tuple[str, jax.Array]]) -> list[jax.Array]:
        """Returns `_weights` for a model's leaves. Most trainers have no MTP head, so one that they lack stays."""
        weights = place_weights(itertools.chain(self._mtp_head.items(), arrays), self._shapes.model)
        named = zip(parameters(self._shapes.model), weights, strict=True)
        self._mtp_head = {name: leaf for name, leaf in named if name.startswith(MTP_PREFIX)}
        return weights + self._proposer_weights

    def _placed_proposer(self, proposer: Proposer | None) -> list[jax.Array]:
        weights = place_weights(parameters(proposer).items(), self._shapes.proposer)
        # Remembering donates them, so they may not be the caller's.
        return [leaf.copy() for leaf in weights] if proposer and proposer.remembers else weights

    def _set_proposer_weights(self, weights: list[jax.Array]) -> None:
        self._proposer_weights = weights
        if self._weights is not None:
            self._weights = self._weights[: len(self._weights) - len(weights)] + weights

    def set_lora(self, lora_id: int, leaves: list[np.ndarray]) -> None:
        """Writes an adapter to its place in the bank. A call that is already launched keeps the old one."""
        entry = [put(x, wide.sharding) for x, wide in zip(leaves, self._lora_bank, strict=True)]
        place = np.int32(lora_id - FIRST_LOADED_ID)
        self._lora_bank = self._compiler.get(Upkeep.SET_LORA)(self._lora_bank, place, entry)

    def drop_weights(self) -> None:
        """Lets go of the model's weights, until the next `set_weights`."""
        self._weights = None

    def wake(self) -> None:
        """Allocates the KV cache if it was freed. It raises if that fails, or if there are no weights."""
        self._live_weights()
        self._live_buffers()

    def _with_adapters(self, update: AdapterUpdate) -> dict[str, jax.Array]:
        """Returns the model's weights with new adapters. A trainer may have donated the old ones by now."""
        names = parameters(self._shapes.model)
        arrays = dict(zip(names, self._weights or (), strict=False)) | dict(update)
        if len(arrays) < len(names) or any(x.is_deleted() for x in arrays.values()):
            raise RuntimeError("this LLM's base weights are gone: pass the whole model to update_params")
        return arrays

    def launch(self, batch: Batch) -> Launch:
        """Starts a call and returns without waiting for it."""
        self._live_buffers()  # After `sleep`, this also wakes the compiler.
        smallest = Bucket.holding(batch, self._buckets)
        bucket = self._stand_in(batch, smallest) or smallest
        is_first = bucket not in self._has_run
        scores = None
        with jax.default_device(self._devices.local):
            for start in range(0, batch.copies.shape[1], COPIES_PER_CALL):
                self._copy_pages(batch.copies[:, start : start + COPIES_PER_CALL])
            for source, target in batch.state_copies:
                self._copy_state(source, target)
            if batch.starting:
                self._start_sequences(batch.starting)
            output = self._step(bucket, batch)
            if any(chunk.sequence.targets is not None for chunk in batch.chunks):
                scores = self._score(output, batch)
                scores.copy_to_host_async()
        output = output._replace(hidden=None) if batch.redrawn else for_host(output, batch)
        return Launch(batch, output, scores, self.weight_version, first_run=is_first, padded=bucket is not smallest)

    def redraw(self, launch: Launch, masks: dict[int, np.ndarray | None]) -> Launch:
        """Draws the rows in `masks` of the latest call again, and returns without waiting for that."""
        output = launch.output
        if masks:
            assert output.logits is not None
            name = Redraw.following(launch.batch, *output.logits.shape)
            packed = name.pack(launch.batch, masks, num_slots=self._limits.max_num_seqs)
            with jax.default_device(self._devices.local):
                state, output = self._compiler.get(name)(self._state_for(name), output, *self._to_send(packed))
            self._keep(self._live_buffers()[0], state)
        return dataclasses.replace(launch, output=for_host(output, launch.batch))

    @property
    def is_compiled(self) -> bool:
        """Whether every program is ready."""
        return all(map(self._compiler.is_ready, self._compiler.programs.with_companions(self._buckets)))

    @property
    def warm_up_needs_memory(self) -> bool:
        """Whether programs are missing on a GPU, where XLA's autotuning needs memory for each that it compiles."""
        return self._devices.platform != "cpu" and not self.is_compiled

    def warm_up(self, *, lazy_on_cpu: bool = False) -> None:
        """Compiles every program, which goes fastest if the KV cache has been freed. `lazy_on_cpu` is `WarmUp`'s."""
        compiler = self._compiler
        on_cpu = self._devices.platform == "cpu"
        names = compiler.programs.with_companions(self._buckets)
        compiler.background = max(background_compilations(compiler.programs), 1)
        compiler.get_all([name for name in names if not (lazy_on_cpu and on_cpu and compiler.is_stored(name))])
        had_logits_state = self._live_buffers()[1].logits_state is not None
        if on_cpu:
            return
        with jax.default_device(self._devices.local):  # A program's first run on a GPU records its CUDA graphs.
            for bucket in self._buckets:
                if bucket not in self._has_run:
                    jax.block_until_ready(self._step(bucket, None))
        if not had_logits_state:
            cache, state = self._live_buffers()
            self._buffers = cache, state._replace(logits_state=None)

    def free_kv_cache(self, *, keep_compiling: bool = False) -> None:
        """Frees the KV cache and the decode state. The next launch allocates them again.

        It is also needed after a failed step, to which they may have been donated. Until then, nothing is compiled in
        the background without `keep_compiling`, since that would take memory from whoever wanted it freed.
        """
        if not keep_compiling:
            self._compiler.pause()
        arrays = jax.tree.leaves(self._buffers)
        self._buffers = None
        self._zeros = {}
        for array in arrays:  # A traceback that someone keeps would otherwise keep the old cache beside the new.
            array.delete()

    def stop_warming_up(self) -> None:
        """Abandons the programs that no batch is waiting for, for good. Any thread may call it."""
        self._compiler.cancel()

    def close(self) -> None:
        """Frees the KV cache and the programs, and lets go of the weights."""
        self._compiler.close()
        self.free_kv_cache()
        self._weights = None
        self._proposer_weights = []
        self._mtp_head = {}
        self._lora_bank = []

    def _stand_in(self, batch: Batch, wanted: Bucket) -> Bucket | None:
        """Returns a larger bucket that is ready, if `batch` should run in it while `wanted` is compiled.

        Another shape rounds differently, so the compiler's timing must not choose it for a result that is repeatable.
        """
        compiler = self._compiler

        def programs(bucket: Bucket) -> list[Bucket | Redraw]:
            vocab_size = self._shapes.model.vocab_size
            return [bucket, Redraw.following(batch, bucket.seqs, vocab_size)] if batch.redrawn else [bucket]

        missing = [name for name in programs(wanted) if not compiler.is_ready(name)]
        if not missing or any(map(compiler.has_failed, missing)) or not compiler.background:
            return None
        if self._seeded or any(chunk.sequence.is_repeatable for chunk in batch.chunks):
            return None
        for name in missing:
            compiler.promote(name)
        holding = Bucket.all_holding(batch, self._buckets)
        ready = (bucket for bucket in holding if all(map(compiler.is_ready, programs(bucket))))
        return min(ready, key=lambda each: (each.tokens, each.seqs), default=None)

    def _step(self, bucket: Bucket, batch: Batch | None) -> PackedOutput:
        """Calls a bucket's program, which consumes the KV cache and the decode state and returns their successors."""
        packed = bucket.pack(batch, num_slots=self._limits.max_num_seqs, loras=self.loras)
        arguments = self._live_weights(), self._live_buffers()[0], self._state_for(bucket), *self._to_send(packed)
        cache, state, output = self._compiler.get(bucket)(*arguments)
        self._has_run.add(bucket)
        self._keep(cache, state)
        return output

    def _to_send(self, packed: Packed) -> tuple[np.ndarray, np.ndarray | jax.Array]:
        """Returns a program's inputs, with an unused rare buffer replaced by one that needs no transfer."""
        buffer, rare = packed
        if not is_unused(rare):
            return packed
        if rare.size not in self._zeros:
            self._zeros[rare.size] = put(np.array(rare), self._devices.sharding())
        return buffer, self._zeros[rare.size]

    def _state_for(self, name: Bucket | Redraw) -> DecodeState:
        """Returns the decode state as a program takes it. Only the whole sampler has the state of the penalties."""
        logits_state = None if name.temperature_only else self._live_logits_state()
        return self._live_buffers()[1]._replace(logits_state=logits_state)

    def _keep(self, cache: Cache, state: DecodeState) -> None:
        """Takes what a program has returned for the KV cache and for a result of `_state_for`."""
        self._buffers = cache, state._replace(logits_state=state.logits_state or self._live_buffers()[1].logits_state)

    def _live_logits_state(self) -> LogitsState:
        """Returns the state of the penalties, which is allocated at its first use, since it can take a gigabyte."""
        cache, state = self._live_buffers()
        logits_state = state.logits_state or self._compiler.get(Upkeep.ALLOCATE_LOGITS_STATE)()
        self._buffers = cache, state._replace(logits_state=logits_state)
        return logits_state

    def _copy_pages(self, copies: np.ndarray) -> None:
        """Copies pages for copy-on-write. `copies` is `[2, n]`: the sources, and their destinations."""
        cache, state = self._live_buffers()
        padded = np.pad(copies.astype(np.int32), ((0, 0), (0, COPIES_PER_CALL - copies.shape[1])), constant_values=-1)
        self._buffers = self._compiler.get(Upkeep.COPY_PAGES)(cache, padded), state

    def _copy_state(self, source: int, target: int) -> None:
        cache, state = self._live_buffers()
        self._buffers = self._compiler.get(Upkeep.COPY_STATE)(cache, np.int32(source), np.int32(target)), state

    def _start_sequences(self, sequences: list[Sequence]) -> None:
        """Writes the decode state of the sequences that are new in their slots."""
        cache, state = self._live_buffers()
        rows = StartRows.of(state)
        for slots, new in rows.calls(sequences, self._config.bans):
            rows = self._compiler.get(Upkeep.START_SEQUENCES)(rows, slots, new)
        self._buffers = cache, rows.put_in(state)
        for sequence in sequences:
            if sequence.settings.adjusted:
                self._set_logits_state(sequence)

    def _set_logits_state(self, sequence: Sequence) -> None:
        biases = sequence.params.logit_bias or {}
        vocab_size = self._shapes.model.vocab_size
        row = LogitsState.row_of(sequence.tokens, sequence.prompt_len, sequence.stop_ids, biases, vocab_size)
        if allowed := sequence.params.allowed_token_ids:
            row.bias[np.isin(np.arange(vocab_size), allowed, invert=True)] = -np.inf
        cache, state = self._live_buffers()
        set_row = self._compiler.get(Upkeep.SET_LOGITS_STATE)
        logits_state = set_row(self._live_logits_state(), np.int32(sequence.slot), row)
        self._buffers = cache, state._replace(logits_state=logits_state)

    def _score(self, output: PackedOutput, batch: Batch) -> jax.Array:
        """Launches the scoring of the prefill that gave `output`. Chunks without targets count as padding."""
        assert output.hidden is not None
        targets = np.zeros(len(output.hidden), np.int32)
        temperatures = np.ones(len(output.hidden), np.float32)
        offset = 0
        for sequence, start, stop in batch.chunks:
            if sequence.targets is not None:
                targets[offset : offset + stop - start] = sequence.targets[start:stop]
                temperatures[offset : offset + stop - start] = sequence.params.temperature
            offset += stop - start
        return self._compiler.get(Score(len(targets)))(self._live_weights(), output.hidden, targets, temperatures)

    def _live_weights(self) -> list[jax.Array]:
        """Returns the leaves of `Modules`, or raises an error that says why they are gone."""
        if self._weights is None:
            raise RuntimeError("this LLM has no weights, after drop_weights or a failed update: call update_params")
        if any(leaf.is_deleted() for leaf in self._weights):
            if any(leaf.is_deleted() for leaf in self._proposer_weights):
                raise RuntimeError(
                    "the arrays that this LLM shares with its proposer were donated or deleted: "
                    "pass the current ones to update_proposer"
                )
            raise RuntimeError(
                "the arrays that this LLM shares with your model were donated or deleted: "
                "pass the current ones to update_params"
            )
        return self._weights + self._lora_bank

    def _live_buffers(self) -> tuple[Cache, DecodeState]:
        """Returns the KV cache and the decode state, and allocates them first if they were freed."""
        self._buffers = self._buffers or self._allocate()
        return self._buffers

    def _allocate(self) -> tuple[Cache, DecodeState]:
        """Returns an empty KV cache and decode state, or raises `MemoryError`."""
        try:
            buffers = jax.block_until_ready(self._compiler.get(Upkeep.ALLOCATE)())
            count = background_compilations(self._compiler.programs, self._step_bytes)
            self._compiler.background = count if compiles_in_background(self._devices) else 0
            return buffers
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        size = self._config.layout.pool_bytes(self._limits.num_pages, self._limits.num_states)
        raise MemoryError(
            f"{self._devices} has no room for a KV cache of {size:,} bytes: "
            "free other arrays, or lower kv_cache_memory_bytes or gpu_memory_utilization"
        )
