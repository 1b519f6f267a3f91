"""Mixture-of-experts (MoE) layers: routers, which choose a few experts for each token, and the experts' MLPs."""

import abc
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal

from transom.models.config import Config
from transom.models.context import ForwardContext, scoped
from transom.models.layers.linear import Linear
from transom.models.layers.mlp import Activation
from transom.models.params import FLOAT32, Float32Param, parameter
from transom.models.sharding import on_each_device, splitting, token_axes
from transom.pallas_kernels.invariant.arithmetic import divide, pinned, total
from transom.pallas_kernels.linear.xla import NO_FP8_GRADIENT, matmul, to_fp8
from transom.pallas_kernels.moe.api import Grouping, grouped_matmul
from transom.pallas_kernels.target import Target, invariant_target


def expert_counts(config: Config, count_key: str, chosen_key: str) -> tuple[int, int]:
    """Returns the number of experts and the number chosen for each token, from the fields with these names."""
    count, chosen = config.size(count_key), config.size(chosen_key)
    if chosen > count:
        raise config.error(chosen_key, f"is more than the {count} experts")
    return count, chosen


class Router(Linear):
    """A linear layer that scores each expert for each token. The scores are float32, since rounding makes ties."""

    @scoped("router")
    def __call__(self, x: jax.Array) -> jax.Array:
        if len(x) == 1 and not invariant_target():
            # XLA on a GPU would sum down the few columns in as few thread blocks, for 40 microseconds.
            terms = x.T.astype(jnp.float32) * self.weight[...].astype(jnp.float32)
            parts = terms.reshape(-1, math.gcd(len(terms), 64), terms.shape[1]).sum(axis=1)
            scores = lax.optimization_barrier(parts).sum(axis=0, keepdims=True)
        else:
            scores = matmul("ti,io->to", x, self.weight[...], jnp.float32)
        return scores if self.bias is None else scores + self.bias[None]


class GroupedRouter(Router):
    """DeepSeek-V3's router: sigmoid scores, and a choice among the experts of the best few groups.

    The groups and `e_score_correction_bias` affect which experts are chosen, and not their weights.
    """

    def __init__(self, config: Config) -> None:
        count, self.top_k = expert_counts(config, "n_routed_experts", "num_experts_per_tok")
        self.weight = parameter((config.size("hidden_size"), count), FLOAT32, Float32Param)
        self.bias = None
        self.e_score_correction_bias = parameter((count,), FLOAT32, Float32Param)
        self.groups = config.size("n_group", 1)
        self.top_groups = config.size("topk_group", 1)
        if count % self.groups or self.top_groups > self.groups or self.top_groups * count < self.top_k * self.groups:
            raise config.error("n_group", f"does not fit {count} experts, topk_group and num_experts_per_tok")
        self.renormalize = config.flag("norm_topk_prob")
        self.gain = config.number("routed_scaling_factor", 1)

    @scoped("routing")
    def choose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each token's experts and their weights, both `[tokens, top_k]`."""
        scores = pinned(jax.nn.sigmoid(self(x.astype(jnp.float32))))
        biased = (scores + self.e_score_correction_bias[None]).reshape(len(x), self.groups, -1)
        if self.top_groups < self.groups:
            best_two, _ = lax.top_k(biased, min(2, biased.shape[2]))  # A group is ranked by the sum of these.
            _, best_groups = lax.top_k(best_two.sum(axis=2), self.top_groups)
            biased = jnp.where(jax.nn.one_hot(best_groups, self.groups).any(axis=1)[..., None], biased, -jnp.inf)
        _, chosen = lax.top_k(biased.reshape(scores.shape), self.top_k)
        weights = jnp.take_along_axis(scores, chosen, axis=1)
        if self.renormalize:
            weights = divide(weights, total(weights, keepdims=True) + 1e-20)
        return chosen, pinned(self.gain * weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fp8_grouped_matmul(target: Target, tiles: jax.Array, matrices: jax.Array, grouping: Grouping) -> jax.Array:
    """Quantises the tiles and multiplies them by FP8 matrices. The gradient passes straight through the rounding."""
    values, token_scales = to_fp8(tiles)
    return grouped_matmul(values, matrices, grouping, target) * token_scales[..., None]


_Residuals = tuple[jax.Array, jax.Array, Grouping]


def _fp8_forward(
    target: Target, tiles: CustomVJPPrimal, matrices: CustomVJPPrimal, grouping: Grouping
) -> tuple[jax.Array, _Residuals]:
    if matrices.perturbed:
        raise TypeError(NO_FP8_GRADIENT)
    operands = jax.custom_derivatives.custom_vjp_primal_tree_values((tiles, matrices, grouping))
    return operands[2].zero_unused(_fp8_grouped_matmul(target, *operands)), operands


def _fp8_backward(target: Target, residuals: _Residuals, d_out: jax.Array) -> tuple[jax.Array, None, None]:
    tiles, matrices, grouping = residuals
    # Bfloat16 holds every FP8 value, and the matrices are `[groups, out, in]` already.
    d_tiles = grouped_matmul(d_out.astype(jnp.bfloat16), matrices.astype(jnp.bfloat16), grouping, target)
    return grouping.zero_unused(d_tiles).astype(tiles.dtype), None, None


_fp8_grouped_matmul.defvjp(_fp8_forward, _fp8_backward, symbolic_zeros=True)


class ExpertLinear(nnx.Module):
    """A linear layer for each expert, run as one grouped matmul over the tiles of a `Grouping`.

    `weight` is `[experts, in, *out]`, and the result is float32.
    """

    weight_scale: nnx.Param[jax.Array] | None = None  # Set if the weight is FP8: see `quantization`.

    def __init__(self, count: int, in_size: int, out_shape: tuple[int, ...], dtype: np.dtype, *, bias: bool) -> None:
        self.weight = parameter((count, in_size, *out_shape), dtype)
        self.bias = parameter((count, *out_shape), dtype) if bias else None

    def __call__(self, tiles: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
        weight = self.weight[...]
        if self.weight_scale is None:
            y = grouped_matmul(pinned(tiles.astype(weight.dtype)), lax.collapse(weight, 2), grouping, target)
            y = y.reshape(*tiles.shape[:2], *weight.shape[2:])
        else:
            scales = self.weight_scale[grouping.groups][:, None]
            y = _fp8_grouped_matmul(target, tiles, lax.collapse(weight, 1, -1), grouping)
            y = y.reshape(*tiles.shape[:2], *weight.shape[1:-1]) * scales
        return y if self.bias is None else y + self.bias[grouping.groups][:, None]


class _Experts(nnx.Module):
    """The experts of an MoE layer. A subclass defines the first half of their MLPs."""

    down_proj: ExpertLinear

    @abc.abstractmethod
    def inner(self, tiles: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
        """Returns the input of `down_proj`, for tokens that are grouped by expert."""

    @scoped("experts")
    def __call__(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, ctx: ForwardContext) -> jax.Array:
        """Returns the weighted sum of each token's experts. `chosen` and `weights` are `[tokens, top_k]`."""
        axes, devices = splitting()
        count = len(self.down_proj.weight[...])
        # Expert parallelism: each device has some experts whole, or all of them if they do not divide evenly.
        shards = 1 if count % devices else devices

        def run(local: _Experts, first: jax.Array, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
            grouping = Grouping.of(chosen - first[0], count // shards, shards)
            results = local.down_proj(local.inner(grouping.gather(x), grouping, ctx.target), grouping, ctx.target)
            terms = jnp.unstack(pinned(grouping.scatter(results) * weights[..., None]), axis=1)
            # As a reduction, a GPU would fetch a token's rows one after another, and wait for each.
            return functools.reduce(lambda sums, term: pinned(sums + term), terms)[None]

        by_expert = axes if shards > 1 else None
        by_token = token_axes(len(x))
        in_specs = (jax.P(by_expert),) * 2 + (jax.P(by_token),) * 3
        first_experts = np.arange(0, count, count // shards, dtype=np.int32)
        sums = on_each_device(run, in_specs, jax.P(by_expert, by_token))(self, first_experts, x, chosen, weights)
        return pinned(sums.sum(axis=0).astype(x.dtype))  # An all-reduce, if the experts are sharded.


class UngatedExperts(_Experts):
    """Experts that are each two linear layers with an activation between them."""

    def __init__(self, count: int, width: int, inner: int, dtype: np.dtype, activation: Activation) -> None:
        self.up_proj = ExpertLinear(count, width, (inner,), dtype, bias=False)
        self.down_proj = ExpertLinear(count, inner, (width,), dtype, bias=False)
        self.activation = activation

    def inner(self, tiles: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
        return self.activation(self.up_proj(tiles, grouping, target))


class GatedExperts(_Experts):
    """Experts that are each a gated MLP."""

    def __init__(
        self, count: int, width: int, inner: int, dtype: np.dtype, activation: Activation, *, bias: bool = False
    ) -> None:
        self.gate_up_proj = ExpertLinear(count, width, (2, inner), dtype, bias=bias)
        self.down_proj = ExpertLinear(count, inner, (width,), dtype, bias=bias)
        self.activation = activation

    def gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """Combines the two halves of `gate_up_proj`'s result."""
        return pinned(self.activation(gate)) * up

    def inner(self, tiles: jax.Array, grouping: Grouping, target: Target) -> jax.Array:
        gate_up = self.gate_up_proj(tiles, grouping, target)
        return self.gated(gate_up[:, :, 0], gate_up[:, :, 1])
