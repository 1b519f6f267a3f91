"""The RMS norm of each head's query and key, which the KV write can apply on its way."""

import dataclasses

import jax

from transom.pallas_kernels.norm.api import rms_norm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QKNorm:
    """RMS norms over each head of the queries and of the keys, ahead of RoPE, as in Qwen3 and Gemma 3.

    Attributes:
        q_gain: `[head_dim]`, the weight of the queries' norm.
        k_gain: The same for the keys.
        eps: Added to the mean square.
        offset: Added to both gains.
    """

    q_gain: jax.Array
    k_gain: jax.Array
    eps: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(default=0.0, metadata={"static": True})

    def check(self, head_dim: int) -> None:
        """Raises unless it suits heads of this size."""
        if not self.q_gain.shape == self.k_gain.shape == (head_dim,):
            raise ValueError(f"qk_norm's gains must be [{head_dim}], got {self.q_gain.shape} and {self.k_gain.shape}")

    def queries(self, q: jax.Array) -> jax.Array:
        return rms_norm(q, self.q_gain, eps=self.eps, offset=self.offset)

    def keys(self, k: jax.Array) -> jax.Array:
        return rms_norm(k, self.k_gain, eps=self.eps, offset=self.offset)
