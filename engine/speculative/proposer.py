"""The interface of a proposer, and the context from which it drafts."""

import abc
import dataclasses
from collections.abc import Callable, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from transom.engine.api.checks import check_flag, check_int
from transom.engine.api.config import StepKind
from transom.engine.forward.context import PagedContext
from transom.engine.forward.inputs import StepInput
from transom.engine.forward.plan import AttentionPlan
from transom.engine.sampling.logits_processors import LogitsState
from transom.engine.sampling.sampler import sample
from transom.engine.speculative.tree import Tree
from transom.kvcache.cache import Cache
from transom.models.attend import Attend
from transom.models.causal_lm import CausalLM, model_spec
from transom.models.layers.decoder import Decoder
from transom.models.params import parameters, with_dtype
from transom.models.sharding import gathered
from transom.models.spec import ModelSpec, trace
from transom.pallas_kernels.target import Target

MAX_DRAFTS = 127
ANSWER_PIECE = 4096  # Tokens in one call of `remember_answers`.
ANSWER_CONTEXT = 32  # The last tokens of its prompt, which come before an answer there.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftContext:
    """The sequences for which a proposer drafts. Rows of length 0 are padding."""

    target: CausalLM  # The model that will verify the drafts.
    tokens: jax.Array  # [seqs, lookback]: each sequence's last tokens, after -1 where it is shorter.
    lengths: jax.Array  # [seqs]
    features: jax.Array | None  # [seqs, size]: what `taps` read at the token before the last.
    partitions: jax.Array  # [seqs]: as for `Proposer.remember_answers`. They are 0 for a proposer without that.
    _inputs: StepInput
    _logits_state: LogitsState | None
    _cache: Cache
    _plan: AttentionPlan | None
    _kernel_target: Target

    def sample(self, logits: jax.Array, depth: jax.typing.ArrayLike) -> jax.Array:
        """Draws from `[seqs, vocab]` logits as the model will for the token that comes `depth` after the last.

        It uses the same settings and random numbers, so equal logits nearly always give equal tokens. Drafts are not
        worth an exact search, so `top_k` and `top_p` may keep a few tokens too many, and are ignored if they cut after
        the 128 likeliest. Penalties count the sequence, and not the round's earlier drafts.
        """
        return self._sample_after(None, logits, depth)

    def _sample_after(self, drafts: jax.Array | None, logits: jax.Array, depth: jax.typing.ArrayLike) -> jax.Array:
        """Draws as `sample` does. Penalties also count `drafts`, which are `[seqs, n]` with -1 for none."""
        inputs = self._inputs
        lengths = self.lengths + depth - 1
        settings = inputs.settings._replace(reports_top=jax.tree.map(jnp.zeros_like, inputs.settings.reports_top))
        adjust = self._logits_state and self._logits_state.processor(inputs.slots, lengths, settings, drafts)
        logits = gathered(logits.astype(jnp.float32))
        samples = sample(logits, settings, inputs.keys, lengths, target=self._kernel_target, adjust=adjust, rough=True)
        return samples.tokens

    def decode(
        self,
        advance: Callable[[jax.Array, Any, Attend], tuple[jax.Array, Any]],
        tokens: jax.Array,
        carry: Any,
        depths: range,
    ) -> jax.Array:
        """Returns a chain of drafts, by decoding with the proposer's own layers once for each of `depths`.

        `advance(tokens, carry, attend) -> (logits, carry)` is one decode step of those layers. If `depths` begins at 2,
        `tokens` is the first draft. The layers store their first keys and values at the last token's position, and
        later ones after that. Recurrent layers advance a copy of their states.
        """
        plan = self._plan
        assert plan is not None
        rows = self._inputs._replace(slots=jnp.arange(len(tokens), dtype=jnp.int32))
        depth_of_column = jnp.arange(1, depths.stop, dtype=jnp.int32)[None]

        def draft_one(state: tuple[Cache, jax.Array, jax.Array, Any], index: jax.Array) -> tuple[Any, None]:
            cache, tokens, drafts, carry = state
            inputs = rows.ending_at(jnp.where(self.lengths > 0, self.lengths + index, 0))
            logits, carry = advance(tokens, carry, PagedContext(cache, plan, inputs, StepKind.DECODE).attend)
            tokens = self._sample_after(drafts, logits, depths.start + index)
            drafts = jnp.where(depth_of_column == depths.start + index, tokens[:, None], drafts)
            return (cache, tokens, drafts, carry), None

        drafts = jnp.where(depth_of_column < depths.start, tokens[:, None], -1)
        cache = self._cache._replace(states=jax.tree.map(lambda x: x[self._inputs.slots], self._cache.states))
        # A loop cuts a round's CUDA graph in three, and one layer is over before the host has launched the next.
        unroll = len(plan.places) == 1 and plan.target.platform != "cpu"
        indices = jnp.arange(len(depths), dtype=jnp.int32)
        (cache, _, drafts, _), _ = lax.scan(draft_one, (cache, tokens, drafts, carry), indices, unroll=unroll)
        self._cache.pages[:] = cache.pages
        self._cache.scales.update(cache.scales)
        return drafts


class Proposer(nnx.Module):
    """Drafts the next tokens of sequences. Whatever it drafts, the answers are those of plain decoding, up to rounding.

    It is a Flax module, so the arrays among its attributes reach the step as arguments.

    Attributes:
        parents: For each draft, the earlier draft that it follows, or -1 if it follows the sequence.
        lookback: How many of a sequence's last tokens `propose` is shown, up to `max_model_len`.
        taps: Which of the model's `hidden_states` `propose` is shown.
        back_off: Whether `LLM` stops drafting while that is slower than plain decoding. That goes by the clock, so
            rounding can then differ between runs.
    """

    parents: Sequence[int] = ()
    lookback: int = 1
    taps: Sequence[int] = ()
    back_off: bool = True

    def bind(self, target: CausalLM) -> "Proposer":
        """Returns a proposer that is ready for `target`, or raises. `target` may hold shapes in place of arrays."""
        return self

    @abc.abstractmethod
    def propose(self, context: DraftContext) -> jax.Array:
        """Returns `[seqs, len(parents)]` token ids, with -1 for no draft. It runs under `jax.jit`."""
        raise NotImplementedError(f"{type(self).__name__} must define propose")

    def observe_tokens(
        self, target: CausalLM, tokens: jax.Array, following: jax.Array, features: jax.Array | None, attend: Attend
    ) -> jax.Array | None:
        """Runs the proposer over every token that the model keeps, and returns a row of features for each.

        The tokens lie on a flat axis, and `following` holds the token after each. A sequence's last row becomes
        `DraftContext.features`. Layers that call `attend` here get pages in the model's KV cache.
        """
        return features

    def remember_answers(self, tokens: jax.Array, count: jax.Array, partition: jax.Array) -> None:
        """Takes finished answers into the proposer's arrays, by assigning to them. It runs under `jax.jit`.

        Each is the prompt's last 32 tokens, the answer and a -1. `LLM` joins those that end in one call, and passes
        them in pieces: the first `count` of 4,096 `tokens`.

        The arrays keep their shapes, and outlive updates of the model and `sleep`. Only requests of one `partition`
        share a prefix cache, and a draft from another would let its acceptance reveal that one's text.
        """

    @property
    def remembers(self) -> bool:
        return type(self).remember_answers is not Proposer.remember_answers


def chain(num_tokens: int) -> tuple[int, ...]:
    """Checks the option `num_tokens`, and returns the `parents` of so many drafts that each follow the one before."""
    return tuple(range(-1, check_int("num_tokens", num_tokens, 1, MAX_DRAFTS) - 1))


def bind_proposer(speculative: object, target: CausalLM) -> Proposer | None:
    """Checks the option `speculative`, and returns a copy that later changes to it do not reach."""
    if speculative is None:
        return None
    if not isinstance(speculative, Proposer):
        raise ValueError(f"speculative must be a proposer, such as transom.NGram(), got {speculative!r}")
    with jax.ensure_compile_time_eval():  # Reading a checkpoint is not part of a caller's trace.
        bound = speculative.bind(target)
    if not isinstance(bound, Proposer):
        raise ValueError(f"{type(speculative).__name__}.bind must return a proposer, got {bound!r}")
    proposer = with_dtype(bound, None)
    name = type(proposer).__name__
    spec = model_spec(target)
    if type(proposer).propose is Proposer.propose:
        raise ValueError(f"{name} must define propose")
    for field in ("parents", "taps"):
        value = getattr(proposer, field)
        if not isinstance(value, Sized):
            raise ValueError(f"{name}.{field} must be a sequence of ints, got {value!r}")
    check_int(f"the number of {name}'s parents", len(proposer.parents), 1, MAX_DRAFTS)
    proposer.parents = nnx.static(
        tuple(check_int(f"{name}.parents[{n}]", parent, -1, n - 1) for n, parent in enumerate(proposer.parents))
    )
    if spec.recurrent and Tree(tuple(proposer.parents)).branches:
        raise ValueError(f"{name} drafts a tree, and a model with recurrent layers can verify only a chain")
    proposer.taps = nnx.static(
        tuple(check_int(f"each of {name}.taps", tap, 0, len(spec.result) - 1) for tap in proposer.taps)
    )
    proposer.lookback = check_int(f"{name}.lookback", proposer.lookback, 1, 2**20)
    proposer.back_off = check_flag(f"{name}.back_off", proposer.back_off)
    return proposer


def check_same_proposer(given: Proposer, own: Proposer | None) -> None:
    """Raises unless two bound proposers differ only in their weights, so that the same programs run both."""
    if own is None:
        raise ValueError("this LLM has no proposer to update: create it with speculative=")

    def describe(proposer: Proposer) -> dict[str, object]:
        settings = {name: getattr(proposer, name) for name in ("parents", "taps", "lookback", "back_off")}
        return {"type": type(proposer), **settings} | {name: x.shape for name, x in parameters(proposer).items()}

    theirs, ours = describe(given), describe(own)
    if name := next((name for name in ours | theirs if theirs.get(name) != ours.get(name)), None):
        raise ValueError(f"the proposer differs from the LLM's in its {name}: {theirs.get(name)}, not {ours.get(name)}")
    if not parameters(own):
        raise ValueError(f"{type(own).__name__} has no weights to update")


def proposer_spec(model: CausalLM, proposer: Proposer) -> ModelSpec:
    """Returns the spec of the proposer's own layers. Its `result` is the shape of the features that they yield."""
    return trace(_observe_zeros, model, proposer)


def _observe_zeros(model: CausalLM, proposer: Proposer, tokens: jax.Array, attend: Attend) -> jax.Array | None:
    tapped = [jnp.zeros_like(model_spec(model).result[tap]) for tap in proposer.taps]
    return proposer.observe_tokens(model, tokens, tokens, jnp.concatenate(tapped, axis=1) if tapped else None, attend)


def as_decoder(target: CausalLM, proposer: Proposer) -> Decoder:
    """Returns `target` if it is of a built-in family, or raises. Published heads use its norm or its embedding."""
    if not isinstance(target, Decoder):
        raise ValueError(f"{type(proposer).__name__} drafts for Transom's own families, not {type(target).__name__}")
    return target
