"""Linear layers and embeddings. A layer is built with shapes in place of arrays, and a loader fills them in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.context import ForwardContext
from transom.models.layers.lora.layer import LoRA
from transom.models.layers.norm import RMSNorm
from transom.models.params import parameter
from transom.models.sharding import splitting
from transom.models.split_linear import split_linear
from transom.pallas_kernels.invariant.arithmetic import pinned
from transom.pallas_kernels.linear import api as linear_api
from transom.pallas_kernels.linear import lora, xla
from transom.pallas_kernels.linear.problem import Gate, LinearProblem, Projection


class Linear(nnx.Module):
    """A linear layer. `weight` is `[in, *out]`, the transpose of Hugging Face's, which CPUs multiply much faster."""

    weight_scale: nnx.Param[jax.Array] | None = None  # Set if the weight is FP8: see `quantization`.
    lora: LoRA | None = None  # Set if the layer has an adapter: see `lora.adapters`.
    lora_bank: LoRA | None = None  # Set within the steps of an engine that has named adapters: see `lora.bank`.

    def __init__(self, in_size: int, out_shape: tuple[int, ...], dtype: np.dtype, *, bias: bool = False) -> None:
        self.weight = parameter((in_size, *out_shape), dtype)
        self.bias = parameter(out_shape, dtype) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = xla.linear(self.operands(x), sharded=bool(splitting()[0]))
        return functools.reduce(lora.add, (adapter(x) for adapter in self.adapters), y)

    @property
    def adapters(self) -> list[LoRA]:
        return [each for each in (self.lora, self.lora_bank) if each is not None]

    @property
    def in_size(self) -> int:
        return self.weight.shape[0 if self.weight_scale is None else -1]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.weight.shape[1:] if self.weight_scale is None else self.weight.shape[:-1]

    def operands(self, x: jax.Array, gain: jax.Array | None = None, residual: jax.Array | None = None) -> Projection:
        """Returns the arrays of a call, as the kernels take them."""
        scales = None if self.weight_scale is None else self.weight_scale[...]
        bias = None if self.bias is None else self.bias[...]
        return Projection(x, self.weight[...], scales, bias, gain, residual)


class Embedding(nnx.Module):
    """A table with a row for each token, which is multiplied by `scale`."""

    def __init__(self, vocab_size: int, width: int, dtype: np.dtype, *, scale: float = 1.0) -> None:
        self.weight = parameter((vocab_size, width), dtype)
        self.scale = scale

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns each token's row. An id outside the vocabulary gives NaN rather than another token's row."""
        return pinned(self.weight[...].at[tokens].get(mode="fill", wrap_negative_indices=False) * self.scale)


def head_logits(lm_head: Linear | Embedding, x: jax.Array, count: int | None = None) -> jax.Array:
    """Returns the float32 product of hidden states and an LM head, or its first `count` ids, with no norm before it."""
    spec, vocab_axis = ("ti,oi->to", 0) if isinstance(lm_head, Embedding) else ("ti,io->to", 1)
    weight = lm_head.weight[...]
    if count is not None:
        weight = jax.lax.slice_in_dim(weight, 0, count, axis=vocab_axis)
    return xla.matmul(spec, x, weight, jnp.float32)


def project(
    linear: Linear,
    x: jax.Array,
    ctx: ForwardContext,
    *,
    norm: RMSNorm | None = None,
    gate: Gate | None = None,
    residual: jax.Array | None = None,
    row_parallel: bool = False,
) -> jax.Array:
    """Returns `residual + linear(norm(x))`. With `gate`, `linear` yields `[2, size]`: the gate, then what it gates.

    The context's target may run all of that as one kernel. Where a user has put a module of their own in the place
    of the layer or the norm, each part is called in turn. `row_parallel` marks a layer that tensor parallelism splits
    by its inputs, such as `o_proj`, which takes neither a norm nor a gate.
    """
    if type(linear) is not Linear or not (norm is None or type(norm) is RMSNorm):
        return xla.epilogue(linear(x if norm is None else norm(x)), None, gate, residual)
    gain = None if norm is None else norm.weight[...]
    eps, offset = (norm.eps, norm.offset) if norm else (0.0, 0.0)
    layer = split_linear if ctx.target.sharded else linear_api.linear
    run = functools.partial(layer, target=ctx.target, eps=eps, offset=offset, row_parallel=row_parallel)
    operands = linear.operands(x, gain, residual)
    if not linear.adapters:
        return run(operands, gate=gate)
    problem = LinearProblem.of(operands, eps=eps, offset=offset, gate=gate, row_parallel=row_parallel)
    return lora.adapted_linear(operands, [each.operands() for each in linear.adapters], problem, ctx.target, run)
