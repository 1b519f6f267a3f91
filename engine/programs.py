"""Everything that `LLM` compiles for its device. Each takes the model's leaves: a module costs milliseconds a call."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.engine.adjustments import Adjustments
from transom.engine.limits import Limits
from transom.engine.step import Cache, DecodeState, StepConfig, allocate_cache, decode_steps, step
from transom.engine.step_input import Bucket
from transom.kvcache import copy_pages
from transom.models import CausalLM
from transom.pallas_kernels.selection import take

COPIES_PER_CALL = 16
_SCORED_PER_PASS = 128


class Packed(NamedTuple):
    """A call's output. Ids and the bits of their log-probabilities share an array, for one transfer."""

    samples: jax.Array  # [2, steps, seqs] int32
    top: jax.Array  # [2, steps, seqs, MAX_TOP] int32. It is read only if a request wants it.
    hidden: jax.Array | None  # [tokens, width], unless the call only decodes. It does not leave the device.


@functools.lru_cache(maxsize=128)
def jitted_step(structure: Any, config: StepConfig, bucket: Bucket) -> Any:
    def transom_step(
        weights: list[jax.Array], cache: Cache, state: DecodeState, buffer: jax.Array
    ) -> tuple[Cache, DecodeState, Packed]:
        args, hidden = (jax.tree.unflatten(structure, weights), cache, state, bucket.unpack(buffer)), None
        if bucket.decode_steps:
            cache, state, samples = decode_steps(*args, config=config, count=bucket.decode_steps)
        else:
            cache, state, (samples, hidden) = step(*args, config=config, decode=False)
            samples = jax.tree.map(lambda field: field[None], samples)
        chosen = jnp.stack([samples.tokens, samples.logprobs.view(jnp.int32)])
        return cache, state, Packed(chosen, jnp.stack([samples.top_ids, samples.top_logprobs.view(jnp.int32)]), hidden)

    return jax.jit(transom_step, donate_argnames=("cache", "state"))


@functools.lru_cache(maxsize=16)
def jitted_score(structure: Any) -> Any:
    def transom_score(weights: list[jax.Array], hidden: jax.Array, targets: jax.Array) -> jax.Array:
        """Each target's log-probability, from the logits of a few tokens at a time."""
        model = jax.tree.unflatten(structure, weights)
        size = min(len(targets), _SCORED_PER_PASS)
        rows = jnp.arange(-(-len(targets) // size) * size).reshape(-1, size).clip(max=len(targets) - 1)
        scores = lax.map(lambda some: take(jax.nn.log_softmax(model.logits(hidden[some])), targets[some]), rows)
        return scores.reshape(-1)

    return jax.jit(transom_score)


@functools.partial(jax.jit, donate_argnums=0)
def copy_in_cache(cache: Cache, copies: jax.Array) -> Cache:
    return [copy_pages(*pair, copies[0], copies[1]) for pair in cache]


set_adjustments = jax.jit(Adjustments.with_row, donate_argnums=0)


def allocate_buffers(config: StepConfig, limits: Limits, vocab_size: int, platform: str) -> tuple[Cache, DecodeState]:
    shape = limits.max_num_seqs, vocab_size
    adjustments = Adjustments(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
    state = DecodeState(jnp.zeros(limits.max_num_seqs, jnp.int32), adjustments)
    return allocate_cache(config.layout, limits.num_pages, platform), state


def _shapes(model: CausalLM, config: StepConfig, limits: Limits, device: Any) -> tuple[Any, Cache, DecodeState]:
    sharding = jax.sharding.make_single_device_sharding(device)
    buffers = jax.eval_shape(lambda: allocate_buffers(config, limits, model.vocab_size, device.platform))
    arrays = jax.tree.leaves(model), *buffers
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def compile_steps(
    model: CausalLM, config: StepConfig, limits: Limits, device: Any, buckets: Sequence[Bucket]
) -> list[jax.stages.Compiled]:
    """Compiles several at once, from shapes alone. JAX keeps the results for later calls."""
    structure, args = jax.tree.structure(model), _shapes(model, config, limits, device)

    def compile_one(bucket: Bucket) -> jax.stages.Compiled:
        with jax.default_device(device):
            inputs = bucket.pack(None, num_slots=limits.max_num_seqs)
            return jitted_step(structure, config, bucket).lower(*args, inputs).compile()

    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        return list(threads.map(compile_one, buckets))


def working_bytes(model: CausalLM, config: StepConfig, device: Any, limits: Limits) -> tuple[int, int]:
    """What an engine needs besides weights and pages: bytes that it keeps, and bytes while a call runs.

    The latter is XLA's own account of the largest programs, compiled for a pool of one sequence.
    """
    minimal = config.layout.sequence_pages(limits.max_model_len, limits.max_uncommitted)
    limits = dataclasses.replace(limits, num_pages=minimal)
    largest = {bucket.decode_steps > 0: bucket for bucket in Bucket.all(config.layout, limits)}
    with jax.set_mesh(None):
        weights, _, state = _shapes(model, config, limits, device)
        compiled = compile_steps(model, config, limits, device, [largest[False], largest[True]])
        hidden = compiled[0].out_info[2].hidden
        compiled.append(
            jitted_score(jax.tree.structure(model))
            .lower(weights, hidden, np.zeros(hidden.shape[0], np.int32))
            .compile()
        )
    analyses: list[Any] = [each.memory_analysis() for each in compiled]
    outputs = max(each.output_size_in_bytes - each.alias_size_in_bytes for each in analyses)
    kept = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    return kept, max(each.temp_size_in_bytes for each in analyses) + 2 * outputs  # One output is still unread.
