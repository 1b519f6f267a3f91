"""The proposer that drafts tokens with an EAGLE-3 head."""

import jax
from flax import nnx

from transom.engine.speculative.proposer import DraftContext, Proposer, as_decoder, chain
from transom.models import CausalLM
from transom.models.attend import Attend
from transom.models.checkpoint.drafts.checkpoint import DraftCheckpoint, check_fit
from transom.models.checkpoint.drafts.eagle3 import load_head
from transom.models.checkpoint.hub import Source
from transom.models.context import ForwardContext
from transom.models.drafters.eagle3 import Eagle3Head
from transom.models.layers.quantization import check_quantization, quantized
from transom.models.params import with_dtype


class Eagle3(Proposer):
    """Drafts a chain of tokens with a head, usually of one layer, that was trained on the target's hidden states.

    Args:
        source: The draft's hub id or folder.
        num_tokens: The number of draft tokens in each round.
        revision: As for `transom.load`.
        load_format: As for `transom.load`.
        quantization: As for `transom.load`. "fp8" shortens a round, and changes only which drafts are made.
        back_off: As for `Proposer`.
    """

    def __init__(
        self,
        source: Source,
        num_tokens: int = 4,
        *,
        revision: str | None = None,
        load_format: str = "auto",
        quantization: str | None = None,
        back_off: bool = True,
    ) -> None:
        check_quantization(quantization)
        self.parents = chain(num_tokens)
        self.back_off = back_off
        self._source = source
        self._revision = revision
        self._load_format = load_format
        self._quantization = quantization
        self._loaded: Eagle3Head | None = nnx.data(None)
        self._target_depth = 0  # The number of layers of the model that the head was loaded for.

    def bind(self, target: CausalLM) -> Proposer:
        """Returns a copy that holds the loaded head, and raises if that does not fit `target`."""
        target = as_decoder(target, self)
        bound = with_dtype(self, target.dtype)
        if bound._loaded is None:
            checkpoint = DraftCheckpoint.open(self._source, revision=self._revision, load_format=self._load_format)
            bound._loaded = load_head(checkpoint, target)
            if self._quantization:
                bound._loaded.layers = quantized(bound._loaded.layers)
            bound._target_depth = len(target.layers)
        head = bound._head
        check_fit(self._source, "vocabulary", head.vocab_size, target.vocab_size)
        check_fit(self._source, "width", head.target_width, target.width)
        check_fit(self._source, "number of layers", bound._target_depth, len(target.layers))
        bound.taps = head.taps
        return bound

    def propose(self, context: DraftContext) -> jax.Array:
        """Decodes a chain of draft tokens. The first needs no pass, since `observe_tokens` has made its state."""
        target = as_decoder(context.target, self)

        def advance(tokens: jax.Array, x: jax.Array, attend: Attend) -> tuple[jax.Array, jax.Array]:
            x = self._head(target, tokens, x, ForwardContext.of(attend))
            return self._head.logits(target, x), x

        assert context.features is not None
        first = context.sample(self._head.logits(target, context.features), 1)
        return context.decode(advance, first, context.features, range(2, len(self.parents) + 1))

    @property
    def _head(self) -> Eagle3Head:
        assert self._loaded is not None
        return self._loaded

    def observe_tokens(
        self, target: CausalLM, tokens: jax.Array, following: jax.Array, features: jax.Array | None, attend: Attend
    ) -> jax.Array:
        """Runs the head over the tokens that the target keeps, to fill its KV cache, and returns its hidden states."""
        assert features is not None
        decoder = as_decoder(target, self)
        return self._head(decoder, following, self._head.combine(decoder, features), ForwardContext.of(attend))
