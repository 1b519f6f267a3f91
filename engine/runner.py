"""Owns the device's side of the engine: weights, pool and decode state."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transom.engine.limits import Limits
from transom.engine.request import Batch, Sample
from transom.engine.sampling import top_logprobs
from transom.engine.step import Cache, DecodeState, Step, jitted_step
from transom.engine.step_input import Bucket
from transom.kvcache import allocate_pages
from transom.kvcache.layout import KVLayout
from transom.models import CausalLM
from transom.pallas_kernels.storage import storage_dtype

logger = logging.getLogger("transom")


@dataclasses.dataclass(frozen=True)
class Launch:
    """A step that the device may still be running."""

    batch: Batch
    samples: jax.Array
    top: tuple[jax.Array, jax.Array] | None

    def read(self) -> list[Sample]:
        """Waits for the step, and returns what followed each chunk."""
        tokens, bits = np.asarray(self.samples)[:, : len(self.batch.chunks)]
        samples = list(map(Sample, tokens.tolist(), bits.view(np.float32).tolist()))
        if self.top is not None:
            values, ids = (np.asarray(array).tolist() for array in self.top)
            for row, (chunk, (token, logprob, _)) in enumerate(zip(self.batch.chunks, samples, strict=True)):
                if (count := chunk.request.params.logprobs) is not None:
                    top = dict(zip(ids[row][:count], values[row][:count], strict=True))
                    samples[row] = Sample(token, logprob, top | {token: logprob})
        return samples


class Runner:
    def __init__(self, model: CausalLM, layout: KVLayout, limits: Limits, device: Any, decode_backend: str) -> None:
        self._weights, self._structure = jax.tree.flatten(model)
        self._layout = layout
        self._limits = limits
        self._device = device
        self._decode_backend = decode_backend
        self._steps: dict[Bucket, Step] = {}
        self._buffers: tuple[Cache, DecodeState] | None = self._allocate()

    @property
    def model(self) -> CausalLM:
        return jax.tree.unflatten(self._structure, self._weights)

    def launch(self, batch: Batch) -> Launch:
        """Starts a step and returns without waiting for it."""
        bucket = Bucket.holding(batch, self._limits)
        if bucket not in self._steps:
            logger.info("Compiling the step for %d tokens in %d sequences", bucket.tokens, bucket.seqs)
            backend = self._decode_backend if bucket.decode else "xla"
            self._steps[bucket] = jitted_step(self._structure, self._layout, bucket, backend)
        inputs = bucket.pack(batch, num_slots=self._limits.max_num_seqs)
        self._buffers = self._buffers or self._allocate()
        with jax.default_device(self._device):
            cache, state, output = self._steps[bucket](self._weights, *self._buffers, inputs)
        self._buffers = cache, state
        wants_top = any(chunk.request.params.logprobs is not None for chunk in batch.chunks)
        top = top_logprobs(output.logits) if wants_top else None
        for array in (output.samples, *(top or ())):
            array.copy_to_host_async()
        return Launch(batch, output.samples, top)

    def reset(self) -> None:
        """Frees the pool, which a failed step may have consumed. The next launch makes a new one."""
        # A traceback that someone keeps would otherwise keep the old pool beside the new.
        for array in jax.tree.leaves(self._buffers):
            array.delete()
        self._buffers = None

    def _allocate(self) -> tuple[Cache, DecodeState]:
        layout, num_pages = self._layout, self._limits.num_pages
        geometry = {"kv_heads": layout.kv_heads, "page_size": layout.page_size, "head_dim": layout.head_dim}
        dtype = storage_dtype(layout.dtype, self._device.platform)
        try:
            cache = [
                allocate_pages(num_pages, **geometry, dtype=dtype, device=self._device) for _ in range(layout.num_pairs)
            ]
            jax.block_until_ready(cache)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(
                f"{self._device.device_kind} has no room for a KV cache of {num_pages * layout.page_bytes:,} bytes: "
                "lower kv_cache_memory_bytes or gpu_memory_utilization"
            ) from None
        return cache, DecodeState(jnp.zeros(self._limits.max_num_seqs, jnp.int32, device=self._device))
