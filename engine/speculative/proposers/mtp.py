"""The proposer that drafts tokens with the multi-token prediction head of the model's own checkpoint."""

import jax
import jax.numpy as jnp

from transom.engine.api.checks import check_int
from transom.engine.speculative.proposer import DraftContext, Proposer, as_decoder, chain
from transom.models import CausalLM
from transom.models.attend import Attend
from transom.models.context import ForwardContext
from transom.models.layers.decoder import Decoder
from transom.models.layers.linear import head_logits
from transom.models.params import with_dtype


class MTP(Proposer):
    """Drafts a chain of tokens with the model's `mtp` head, which it runs once for each.

    The head is part of the model, so `update_params` updates it, and this proposer has no weights.

    Args:
        num_tokens: The number of draft tokens in each round.
        draft_vocab_size: Drafts only among the token ids below this, and reads only that part of the LM head. A BPE
            vocabulary begins with the commonest tokens of its main languages. None drafts among all.
        back_off: As for `Proposer`.
    """

    def __init__(self, num_tokens: int = 3, *, draft_vocab_size: int | None = None, back_off: bool = True) -> None:
        self.parents = chain(num_tokens)
        self.draft_vocab_size = draft_vocab_size
        self.back_off = back_off

    def bind(self, target: CausalLM) -> Proposer:
        """Returns a copy that reads the target's last hidden state, and raises if the target has no head."""
        target = as_decoder(target, self)
        if target.mtp is None:
            raise ValueError(
                "MTP needs a Qwen3.5 or Qwen3-Next checkpoint with one layer of mtp.* tensors, and this model has "
                "none. transformers, Tunix and MaxText leave them out of what they save"
            )
        bound = with_dtype(self, None)
        bound.taps = (len(target.layers),)
        if self.draft_vocab_size is not None:
            bound.draft_vocab_size = check_int("draft_vocab_size", self.draft_vocab_size, 1, target.vocab_size)
        return bound

    def propose(self, context: DraftContext) -> jax.Array:
        """Decodes a chain of draft tokens. The first needs no pass, since `observe_tokens` has made its state."""
        target = as_decoder(context.target, self)

        def logits(x: jax.Array) -> jax.Array:
            some = head_logits(target.lm_head or target.embed_tokens, x, self.draft_vocab_size)
            return jnp.pad(some, ((0, 0), (0, target.vocab_size - some.shape[1])), constant_values=-jnp.inf)

        def advance(tokens: jax.Array, x: jax.Array, attend: Attend) -> tuple[jax.Array, jax.Array]:
            x = _run_head(target, tokens, x, attend)
            return logits(x), x

        assert context.features is not None
        first = context.sample(logits(context.features), 1)
        return context.decode(advance, first, context.features, range(2, len(self.parents) + 1))

    def observe_tokens(
        self, target: CausalLM, tokens: jax.Array, following: jax.Array, features: jax.Array | None, attend: Attend
    ) -> jax.Array:
        """Runs the head over the tokens that the target keeps, to fill its KV cache, and returns its states."""
        assert features is not None
        decoder = as_decoder(target, self)
        return _run_head(decoder, following, decoder.norm(features), attend)


def _run_head(target: Decoder, tokens: jax.Array, hidden: jax.Array, attend: Attend) -> jax.Array:
    assert target.mtp is not None
    return target.mtp(target.embed(tokens), hidden, ForwardContext.of(attend))
