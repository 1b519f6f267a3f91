"""`Attend`, the causal attention that a model is given in place of a KV cache, and the records of its calls."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from transom.pallas_kernels import QKNorm, Rope
from transom.pallas_kernels.attention import arguments

if TYPE_CHECKING:
    from transom.models.context import ForwardContext

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowingRope:
    """RoPE whose frequencies change once sequences may be longer than in training: dynamic NTK scaling, or LongRoPE."""

    native: int  # The trained length.
    short: Rope  # The frequencies up to that length.
    long: Rope | None = None  # LongRoPE's, past it. Otherwise the base grows with the length, by `factor`.
    factor: float = 1.0

    def at(self, length: int) -> Rope:
        """Returns the frequencies for sequences of up to `length` tokens."""
        if length <= self.native:
            return self.short
        if self.long is not None:
            return self.long
        pairs = len(self.short.frequencies)
        growth = self.factor * (length / self.native - 1) + 1
        frequencies = np.array(self.short.frequencies) / growth ** (np.arange(pairs) / max(pairs - 1, 1))
        return Rope(tuple(frequencies.tolist()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The static description of an attention layer: its shapes, and the options of its call of `Attend`."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | GrowingRope | None = None
    scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    shares: int | None = None
    biased: bool = False  # It has sinks or ALiBi.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads are not a multiple of {self.kv_heads} key/value heads")

    @property
    def options(self) -> dict[str, Any]:
        """The keywords with which a layer of this spec calls `Attend`."""
        return {name: getattr(self, name) for name in ("rope", "scale", "window", "soft_cap", "shares")}

    def rope_for(self, length: int) -> Rope | None:
        """Returns the layer's RoPE for sequences of up to `length` tokens."""
        return self.rope.at(length) if isinstance(self.rope, GrowingRope) else self.rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """The checked arguments of one call of `Attend`."""

    layer: int  # How many calls came before it.
    spec: AttentionSpec
    q: jax.Array
    kv: tuple[jax.Array, jax.Array] | None  # None if the layer shares an earlier layer's.
    per_head: dict[str, jax.Array | None]  # `sinks` and `alibi_slopes`, as `paged_attention` takes them.
    qk_norm: QKNorm | None  # It is yet to be applied, so that the KV write can do so.

    def normalized(self) -> "AttentionCall":
        """Returns the call with its `qk_norm` applied."""
        norm = self.qk_norm
        if norm is None:
            return self
        kv = self.kv and (norm.keys(self.kv[0]), self.kv[1])
        return dataclasses.replace(self, q=norm.queries(self.q), kv=kv, qk_norm=None)


class Attend:
    """Causal attention for one pass of a model. It alone knows each token's sequence and position.

    Layers are told apart by the order of their calls, so every pass must make the same calls, and none
    inside a JAX transformation of its own such as `lax.scan`.
    """

    def __init__(self, context: "ForwardContext") -> None:
        self._context = context

    def __call__(
        self,
        q: jax.Array,
        k: jax.Array | None = None,
        v: jax.Array | None = None,
        *,
        rope: Rope | GrowingRope | None = None,
        qk_norm: QKNorm | None = None,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: ArrayLike | None = None,
        alibi_slopes: ArrayLike | None = None,
        shares: int | None = None,
    ) -> jax.Array:
        """Attends from each token to itself and the earlier tokens of its sequence, and returns an array like `q`.

        Args:
            q: `[tokens, heads, head_dim]`.
            k: `[tokens, kv_heads, head_dim]`.
            v: Like `k`.
            rope: Rotates `q` and `k` by their positions.
            qk_norm: Normalises each of their heads first.
            scale: As for `paged_attention`.
            window: As for `paged_attention`.
            soft_cap: As for `paged_attention`.
            sinks: As for `paged_attention`.
            alibi_slopes: As for `paged_attention`.
            shares: In place of `k` and `v`: the number, from 0, of an earlier call with the same window.
        """
        arguments.check_numbers(scale, window, soft_cap, 0)
        if not isinstance(rope, Rope | GrowingRope | None):
            raise ValueError(f"rope must be a transom.pallas_kernels.Rope, got {rope!r}")
        if q.ndim != 3:
            raise ValueError(f"q must be [tokens, heads, head_dim], got {list(q.shape)}")
        tokens, heads, head_dim = q.shape
        if qk_norm is not None:
            qk_norm.check(head_dim)
        if shares is None and k is not None and v is not None:
            if k.ndim != 3 or k.shape[::2] != (tokens, head_dim) or v.shape != k.shape:
                raise ValueError(f"k and v must both be [{tokens}, kv_heads, {head_dim}], got {k.shape} and {v.shape}")
            kv = k.astype(q.dtype), v.astype(q.dtype)
            kv_heads = k.shape[1]
        elif shares is not None and k is None and v is None:
            kv = None
            kv_heads = self._shared_layer(shares, head_dim, window).kv_heads
        else:
            raise ValueError("attend takes either k and v, or shares")
        given = {"sinks": sinks, "alibi_slopes": alibi_slopes}
        per_head = {name: arguments.read_per_head(name, value, heads) for name, value in given.items()}
        spec = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rope=rope,
            scale=scale,
            window=window,
            soft_cap=soft_cap,
            shares=shares,
            biased=sinks is not None or alibi_slopes is not None,
        )
        specs = self._context.attention_specs
        specs.append(spec)
        call = AttentionCall(layer=len(specs) - 1, spec=spec, q=q, kv=kv, per_head=per_head, qk_norm=qk_norm)
        with jax.named_scope("attention"):
            return self._context.run_attention(call)

    def remat(self, layer: Callable[..., Result], *args: Any) -> Result:
        """Returns `layer(*args)`, which `transom.logprobs` computes again in its backward pass, to save memory.

        It takes the place of `jax.checkpoint`, and unlike under that, `layer` may call this `attend`.
        """
        return self._context.run_layer(layer, *args)

    def _shared_layer(self, layer: int, head_dim: int, window: int | None) -> AttentionSpec:
        """Returns the spec of the layer that `shares` names, or raises if its keys and values do not fit."""
        spec = dict(enumerate(self._context.attention_specs)).get(layer)
        if spec is None or (spec.shares, spec.head_dim, spec.window) != (None, head_dim, window):
            raise ValueError(f"shares={layer} is not an earlier call with k and v, and this head size and window")
        return spec
