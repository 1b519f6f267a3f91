"""A digest that tells one model from another, computed where the weights are."""

import hashlib
import json

import jax
import jax.numpy as jnp

from transom.models.causal_lm import CausalLM
from transom.models.layers.lora.adapters import adapter_specs
from transom.models.params import parameters

# Batch outputs store the digest, so a change to these seeds or to the arithmetic below is a new output format.
_SEEDS = (0x243F6A88, 0xB7E15162)


def weights_digest(model: CausalLM) -> str:
    """Returns a hex digest of the model's weights and of its config, generation config and tokenizer files.

    It covers each weight's name, shape and dtype, every bit with its position, and any adapters' scales. It does not
    depend on the device or the sharding. It detects a model that was replaced, and is no defence against one made
    to collide.
    """
    weights = sorted(parameters(model).items())
    checksums = jax.device_get([weight_checksums(weight) for _, weight in weights])
    described = {
        "weights": [
            [name, list(weight.shape), str(weight.dtype), [int(checksum) for checksum in pair]]
            for (name, weight), pair in zip(weights, checksums, strict=True)
        ],
        "files": [[name, hashlib.sha256(data).hexdigest()] for name, data in sorted(model._side_files.contents)],
    }
    if specs := adapter_specs(model):
        described["lora"] = [[path, *(spec and spec.scale for spec in parts)] for path, parts in specs.items()]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


@jax.jit
def weight_checksums(weight: jax.Array) -> list[jax.Array]:
    """Hashes each element with its position, once for each seed, and sums the hashes modulo 2^32.

    An integer sum is the same in any order, so sharding cannot change it.
    """
    words = jnp.atleast_1d(_as_words(weight))
    # A flat index could overflow 32 bits, so a position is a row and a column.
    column = jax.lax.broadcasted_iota(jnp.uint32, words.shape, words.ndim - 1)
    row = jnp.zeros_like(column)
    for axis, size in enumerate(words.shape[:-1]):
        row = row * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    hashes = [_mix(_mix(_mix(row + jnp.uint32(seed)) + column) ^ words) for seed in _SEEDS]
    # With a `sum` for each seed, XLA's CPU backend would store all the hashes. One reduction of both stores none.
    zeros = [jnp.uint32(0) for _ in _SEEDS]
    return jax.lax.reduce(hashes, zeros, lambda a, b: jax.tree.map(jax.lax.add, a, b), range(words.ndim))


def _as_words(weight: jax.Array) -> jax.Array:
    """Returns the bits of each element as uint32. A 64-bit element becomes two, on a new last axis."""
    if jnp.issubdtype(weight.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(weight)
    if weight.dtype == jnp.bool_:
        return weight.astype(jnp.uint32)
    bits = min(jax.dtypes.itemsize_bits(weight.dtype), 32)
    return jax.lax.bitcast_convert_type(weight, jnp.dtype(f"uint{bits}")).astype(jnp.uint32)


def _mix(x: jax.Array) -> jax.Array:
    """Applies MurmurHash3's 32-bit finaliser, a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
