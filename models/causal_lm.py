"""The decoder-only model that every family builds."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from transom.models.config import Config
from transom.models.files import SideFiles
from transom.models.layers import Attend, AttentionSpec, Embedding, Linear, RMSNorm, matmul


class CausalLM(nnx.Module):
    """A language model, as `transom.load` returns it.

    Public are calling it, `vocab_size`, `max_len`, `dtype`, and the paths and shapes of its leaves.
    """

    def __init__(
        self,
        config: Config,
        dtype: np.dtype,
        *,
        layers: Sequence[Any],
        norm: RMSNorm,
        embedding_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        """Each of `layers` maps `(x, attend)` to the next `x`, and has an `Attention` as `self_attn`."""
        width = config.size("hidden_size")
        self.vocab_size = config.size("vocab_size")
        self.max_len = config.size("max_position_embeddings")
        self.embed_tokens = Embedding(self.vocab_size, width, dtype, scale=embedding_scale)
        self.layers = nnx.List(layers)
        self.norm = norm
        self.lm_head = None if config.flag("tie_word_embeddings") else Linear(width, (self.vocab_size,), dtype)
        self.logit_cap = logit_cap
        self.side_files = SideFiles()

    @property
    def dtype(self) -> np.dtype:
        return self.embed_tokens.weight.dtype

    @property
    def width(self) -> int:
        return self.embed_tokens.weight.shape[1]

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [layer.self_attn.spec for layer in self.layers]

    def __call__(self, tokens: jax.typing.ArrayLike) -> jax.Array:
        """Float32 logits `[batch, width, vocab]` for token ids `[batch, width]`: dense and differentiable."""
        if isinstance(tokens, np.ndarray) and tokens.dtype == np.int64:
            tokens = tokens.clip(-1, self.vocab_size)  # JAX would keep the low 32 bits, which may be a valid id.
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers of shape [batch, width], got {tokens.dtype}{list(tokens.shape)}")
        batch, width = tokens.shape
        hidden = self.hidden_states(tokens.reshape(-1), functools.partial(_attend_densely, batch))[-1]
        return self.logits(hidden).reshape(batch, width, self.vocab_size)

    def hidden_states(self, tokens: jax.Array, attend: Attend) -> list[jax.Array]:
        """`[tokens, width]` before each layer, and before the final norm.

        `attend` alone knows which tokens belong together, and where.
        """
        states = [self.embed_tokens(tokens)]
        for layer in self.layers:
            states.append(layer(states[-1], attend))
        return states

    def logits(self, hidden: jax.Array) -> jax.Array:
        spec, head = ("ti,oi->to", self.embed_tokens) if self.lm_head is None else ("ti,io->to", self.lm_head)
        logits = matmul(spec, self.norm(hidden), head.weight[...], jnp.float32)
        return logits if self.logit_cap is None else jnp.tanh(logits / self.logit_cap) * self.logit_cap


def _attend_densely(batch: int, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    positions = jnp.tile(jnp.arange(len(q) // max(batch, 1)), batch)
    q, k = spec.rope.queries(q, positions), spec.rope.keys(k, positions)
    # Float32 throughout: JAX has no float16 attention on a CPU.
    rows = (x.reshape(batch, -1, *x.shape[1:]).astype(jnp.float32) for x in (q, k, v))
    window = None if spec.window is None else (spec.window - 1, 0)
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        out = jax.nn.dot_product_attention(*rows, scale=spec.scale, is_causal=True, local_window_size=window)
    return out.reshape(q.shape).astype(q.dtype)
