"""Draws tokens from logits. Every setting is an array, so that one program serves any mix of requests."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from transom.engine.api.sampling_settings import MAX_TOP, TOP_ALLOWED, SamplingSettings
from transom.pallas_kernels.invariant.arithmetic import divide, pinned, total
from transom.pallas_kernels.target import Target, arithmetic_for, invariant_target
from transom.pallas_kernels.topk import in_blocks, largest, roughly_largest, take, threshold

LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
_BLOCK = 128  # A draw picks a block of this many tokens, and then a token within it.
MIN_TEMPERATURE = 1e-30  # Dividing by less would overflow, so it counts as greedy.

LogitsProcessor = Callable[[jax.Array], jax.Array]


class Samples(NamedTuple):
    """The token that was drawn for each row, and the likeliest tokens beside it."""

    tokens: jax.Array  # [rows]
    logprobs: jax.Array  # [rows]. NaN where the logits were not finite.
    top_ids: jax.Array  # [rows, MAX_TOP], for rows that report them. A temperature-only batch has no columns.
    top_logprobs: jax.Array


def is_processed(logprobs_mode: str) -> bool:
    """Checks `logprobs_mode`, and returns whether it asks for the distribution that was sampled."""
    if logprobs_mode not in LOGPROBS_MODES:
        raise ValueError(f"logprobs_mode must be one of {', '.join(LOGPROBS_MODES)}, got {logprobs_mode!r}")
    return logprobs_mode == "processed_logprobs"


def sample(
    logits: jax.Array,
    settings: SamplingSettings,
    keys: jax.Array,
    positions: jax.Array,
    *,
    target: Target,
    ban: LogitsProcessor | None = None,
    adjust: LogitsProcessor | None = None,
    processed: bool = False,
    rough: bool = False,
) -> Samples:
    """Draws a token for each row of `logits`. A batch pays only for the settings that some row uses.

    A row's draw depends on its key (`[rows, 2]` uint32) and its position, and not on its batch.
    `ban` applies the checkpoint's bans, and `adjust` a request's biases and penalties. Log-probabilities are of the
    distribution that was sampled if `processed`, and otherwise of `logits`. A `rough` draw needs a tenth of the
    kernels. Its `top_k` and `top_p` may keep a few tokens too many, and are ignored if they keep more than `MAX_TOP`.
    It reports no likeliest tokens.
    """
    with arithmetic_for(target):
        noise = pinned(_gumbel(keys, positions, math.ceil(logits.shape[1] / _BLOCK) + _BLOCK))
        allowed = logits if ban is None else ban(logits)
        sampler = _Sampler(_Logits.of(logits), allowed, settings, noise, target, processed=processed, rough=rough)
        if settings.reports_top is None:  # Temperature-only settings compile to a program without a conditional.
            return sampler.with_reported_logprobs(sampler.draw_unfiltered(allowed))
        return sampler.with_reported_logprobs(sampler.draw_by_cheapest_branch(adjust))


def inverse_temperature(temperature: jax.Array) -> jax.Array:
    """Returns the factor by which a temperature scales the logits."""
    return pinned(1 / jnp.maximum(temperature, MIN_TEMPERATURE))


class _Normalizer(NamedTuple):
    """A row's log-sum-exp, as `peak + log_total`. Both are `[rows, 1]`."""

    peak: jax.Array | None  # None if it has been added to `log_total`.
    log_total: jax.Array

    def logprobs(self, logits: jax.Array) -> jax.Array:
        """Returns the log-probabilities of some of each row's logits, `[rows]` or `[rows, n]`."""
        peak, log_total = jax.tree.map(lambda x: x if logits.ndim == 2 else x[:, 0], tuple(self))
        return (logits if peak is None else pinned(logits - peak)) - log_total


class _Logits(NamedTuple):
    """Logits with their maxima, so that every use of one array shares a single pass over it."""

    values: jax.Array  # [rows, vocab]
    block_maxima: jax.Array  # [rows, blocks]
    peak: jax.Array  # [rows]

    @classmethod
    def of(cls, values: jax.Array) -> "_Logits":
        # Without the barrier, here and in `_block_sums`, XLA would read the whole row again for the second reduction.
        block_maxima = lax.optimization_barrier(in_blocks(values, _BLOCK).max(axis=2))
        return cls(values, block_maxima, block_maxima.max(axis=1))

    def log_normalizer(self) -> _Normalizer:
        """Returns each row's log-sum-exp."""
        peak = self.peak[:, None]
        sums = _block_sums(jnp.exp(pinned(in_blocks(self.values, _BLOCK) - peak[..., None])))
        log_total = pinned(jnp.log(total(sums)[:, None]))
        # Kept apart, the two terms give the bits of a draw at a temperature of 1, and so those of the training pass.
        return _Normalizer(peak, log_total) if invariant_target() else _Normalizer(None, peak + log_total)


class _Filters(NamedTuple):
    """Which rows use each filter, and which belong to a beam search."""

    top_k: jax.Array  # [rows] bool, as are the next two.
    top_p: jax.Array
    min_p: jax.Array
    beams: jax.Array  # [rows, 1]


@dataclasses.dataclass(eq=False)
class _Sampler:
    """The parts of one call of `sample`, and the arrays that its branches share."""

    raw: _Logits  # The model's own.
    allowed: jax.Array  # The logits after the checkpoint's bans.
    settings: SamplingSettings
    noise: jax.Array  # [rows, _BLOCK + blocks]: for the tokens within a block, and then for the blocks.
    target: Target
    processed: bool
    rough: bool

    def __post_init__(self) -> None:
        self.num_top = 0 if self.settings.reports_top is None else min(MAX_TOP, self.allowed.shape[1])
        self.greedy = self.settings.temperature < MIN_TEMPERATURE
        self.scale = inverse_temperature(self.settings.temperature)
        self.normalizer = self.raw.log_normalizer()

    def draw_by_cheapest_branch(self, adjust: LogitsProcessor | None) -> Samples:
        """Draws through a conditional whose branches leave out the filters or `adjust` when no row needs them."""
        settings = self.settings
        uses = _Filters(
            *_uses_top_k_and_top_p(settings, self.allowed.shape[1]),
            min_p=~self.greedy & (settings.min_p > 0),
            beams=(settings.reports_top == TOP_ALLOWED)[:, None],
        )

        def adjusted() -> jax.Array:
            return adjust(self.allowed) if adjust else self.allowed

        if self.rough and self.target.platform != "cpu":  # Every draft would pay a GPU's price for the conditional.
            return self._draw_filtered(adjusted(), uses)
        # The filters take most of the time to compile, so one branch has them, whether or not it needs to adjust.
        branches = [lambda: self.draw_unfiltered(self.allowed), lambda: self._draw_filtered(adjusted(), uses)]
        if adjust is not None and self.target.platform != "cpu":  # A CPU would lose more in compiling than it gains.
            branches.insert(1, lambda: self.draw_unfiltered(adjusted()))
        needs_filters = (uses.top_k | uses.top_p | uses.min_p | (settings.reports_top > 0)).any()
        needs_adjusting = (settings.adjusted > 0).any()
        return lax.switch(jnp.where(needs_filters, len(branches) - 1, needs_adjusting.astype(jnp.int32)), branches)

    def draw_unfiltered(self, logits: jax.Array) -> Samples:
        """Draws by the temperature alone, and reports no likeliest tokens."""
        return self._draw_without_top(logits, jnp.full(len(logits), -jnp.inf, jnp.float32))

    def _draw_without_top(self, logits: jax.Array, cutoff: jax.Array) -> Samples:
        tokens, logprobs, _ = self._draw(logits, cutoff)
        shape = len(logits), self.num_top
        return Samples(tokens, logprobs, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    def with_reported_logprobs(self, samples: Samples) -> Samples:
        """Returns `samples` with the log-probabilities that were asked for, and NaN where logits were not finite."""
        raw = self.normalizer.logprobs(take(self.raw.values, samples.tokens))
        finite = jnp.isfinite(raw) & jnp.isfinite(samples.logprobs)
        logprobs = samples.logprobs if self.processed else raw
        if self.processed and self.settings.reports_top is not None:  # Beams are always ranked by the raw ones.
            logprobs = jnp.where(self.settings.reports_top == TOP_ALLOWED, raw, logprobs)
        return samples._replace(logprobs=jnp.where(finite, logprobs, jnp.nan))

    def _draw_filtered(self, logits: jax.Array, uses: _Filters) -> Samples:
        """Draws after top-k, top-p and min-p, and reports the likeliest tokens."""
        if self.rough:
            best = roughly_largest(logits, self.num_top)
            return self._draw_without_top(logits, self._cutoff(logits, best, best, uses))
        best, ids = largest(logits, self.num_top)
        cutoff = self._cutoff(logits, best, logits, uses)
        tokens, logprobs, log_total = self._draw(logits, cutoff)
        if self.processed:
            kept = jnp.where(self.greedy[:, None], ids == tokens[:, None], best >= cutoff[:, None])
            scores = pinned((best - best[:, :1]) * self.scale[:, None]) - log_total[:, None]
            scores = jnp.where(uses.beams, self.normalizer.logprobs(best), jnp.where(kept, scores, -jnp.inf))
            return Samples(tokens, logprobs, ids, scores)
        raw = self.raw.values
        if logits is not raw:  # Report the model's own likeliest tokens, but keep the banned ones from beams.

            def of_the_model() -> tuple[jax.Array, jax.Array]:
                return largest(raw if self.allowed is raw else jnp.where(uses.beams, self.allowed, raw), self.num_top)

            best, ids = lax.cond((self.settings.reports_top > 0).any(), of_the_model, lambda: (best, ids))
        return Samples(tokens, logprobs, ids, self.normalizer.logprobs(best))

    def _cutoff(self, logits: jax.Array, best: jax.Array, searched: jax.Array, uses: _Filters) -> jax.Array:
        """Returns the lowest logit of each row that its filters keep. The arrays are as for `top_k_top_p_cutoff`."""
        cutoff = top_k_top_p_cutoff(logits, best, searched, self.settings, self.target)
        min_p_cutoff = best[:, 0] + divide(pinned(jnp.log(self.settings.min_p)), self.scale)
        return jnp.maximum(cutoff, jnp.where(uses.min_p, min_p_cutoff, -jnp.inf))

    def _draw(self, values: jax.Array, cutoff: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Draws from `softmax(values * scale)` over the values from `cutoff` up.

        Returns the token, its log-probability, and the log of the softmax's denominator. It draws a block of tokens and
        then a token within it, each by the Gumbel-max trick. That takes few random numbers, and unlike in a search of
        the cumulative sum, rounding in the logits seldom changes the result.
        """
        logits = self.raw if values is self.raw.values else _Logits.of(values)

        def score(x: jax.Array) -> jax.Array:
            low, peak, scale = (jnp.expand_dims(each, range(1, x.ndim)) for each in (cutoff, logits.peak, self.scale))
            return jnp.where(x < low, -jnp.inf, pinned((x - peak) * scale))

        def pick(if_greedy: jax.Array, log_weights: jax.Array, noise: jax.Array) -> jax.Array:
            return lax.argmax(jnp.where(self.greedy[:, None], if_greedy, log_weights + noise), 1, jnp.int32)

        blocks = in_blocks(values, _BLOCK)
        masses = _block_sums(jnp.exp(score(blocks)))
        block = pick(logits.block_maxima, pinned(jnp.log(masses)), self.noise[:, _BLOCK:])
        candidates = take(blocks, block)
        offset = pick(candidates, score(candidates), self.noise[:, :_BLOCK])
        log_total = jnp.where(self.greedy, 0, pinned(jnp.log(total(masses))))
        return block * _BLOCK + offset, score(take(candidates, offset)) - log_total, log_total


def top_k_top_p_cutoff(
    logits: jax.Array, best: jax.Array, searched: jax.Array, settings: SamplingSettings, target: Target
) -> jax.Array:
    """Returns the lowest logit of each row that top-k and then top-p keep, or -inf if it uses neither.

    `best` holds each row's largest logits. The cutoff is looked for in `searched`, which is `logits` or `best`.
    """
    uses_top_k, uses_top_p = _uses_top_k_and_top_p(settings, logits.shape[1])
    scale = inverse_temperature(settings.temperature)
    top_k_cutoff = threshold(searched, best, None, settings.top_k, uses_top_k, target)

    def weigh(values: jax.Array) -> jax.Array:  # Unnormalised probabilities, after top-k.
        kept = values >= top_k_cutoff[:, None]
        return jnp.where(kept, pinned(jnp.exp(pinned((values - best[:, :1]) * scale[:, None]))), 0)

    mass = settings.top_p * total(weigh(logits))
    return jnp.maximum(top_k_cutoff, threshold(searched, best, weigh, mass, uses_top_p, target))


def _uses_top_k_and_top_p(settings: SamplingSettings, vocab: int) -> tuple[jax.Array, jax.Array]:
    """Returns which rows use top-k, and which use top-p. A greedy row uses neither."""
    greedy = settings.temperature < MIN_TEMPERATURE
    return ~greedy & (settings.top_k > 0) & (settings.top_k < vocab), ~greedy & (settings.top_p < 1)


def _block_sums(blocks: jax.Array) -> jax.Array:
    return lax.optimization_barrier(total(pinned(blocks)))


def _gumbel(keys: jax.Array, positions: jax.Array, count: int) -> jax.Array:
    """Returns `[rows, count]` Gumbel noise, which depends only on each row's key and position."""

    def one_row(key: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (count,), jnp.float32)

    return jax.vmap(one_row)(keys, positions)
