"""Follows each answer through its grammar and its bad words, and computes the masks of a batch's next tokens."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import llguidance
import llguidance.numpy
import numpy as np

from transom.engine.api.constraint import MASK_BITS
from transom.engine.text.grammars.compiler import MASK_THREADS, CompiledGrammar, reason_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """All that constrains the answers of one request."""

    grammar: CompiledGrammar | None
    free_spans: Mapping[tuple[int, ...], frozenset[int]]  # As in `Grammar`.
    phrases: Mapping[tuple[int, ...], list[int]]  # The tokens that are banned after each run of tokens.
    allowed: np.ndarray | None  # The mask that the request's and the checkpoint's other bans leave, if there are any.
    eos_ids: Collection[int]
    vocab_size: int  # The model's.
    grammar_vocab_size: int  # A tokenizer may have more tokens than its model, as Gemma 3's has.


class AnswerConstraint:
    """The `Constraint` of one answer."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._span_ends = rules.free_spans.get(())  # None outside a free span.
        self._matched = _latest_tokens(rules.free_spans)  # Those that the grammar has seen.
        self._latest = _latest_tokens(rules.phrases)

    @functools.cached_property
    def matcher(self) -> llguidance.LLMatcher:
        """Its own matcher, which is copied at the first use, so that answers in the queue take no memory."""
        assert self.rules.grammar is not None
        return self.rules.grammar.new_matcher()

    @property
    def follows_grammar(self) -> bool:
        return self.rules.grammar is not None and self._span_ends is None

    @property
    def needs_mask(self) -> bool:
        return self.follows_grammar or bool(self.rules.phrases)

    def accept(self, token: int) -> bool:
        if self.follows_grammar or token in (self._span_ends or ()):
            self.matcher.consume_token(token)  # An error here shows with the next mask.
            if spans := self.rules.free_spans:
                self._matched.append(token)
                self._span_ends = next((spans[key] for key in _endings(self._matched) if key and key in spans), None)
        elif self._span_ends is not None and token in self.rules.eos_ids and not self.matcher.is_accepting():
            self._span_ends = None  # The model would stop inside its reasoning. The grammar makes it answer instead.
            return False
        self._latest.append(token)
        return True

    def apply_bans(self, mask: np.ndarray) -> None:
        """Takes the banned tokens out of the next token's mask."""
        if self.rules.allowed is not None:
            mask &= self.rules.allowed
        for ending in _endings(self._latest) if self.rules.phrases else ():
            for token in self.rules.phrases.get(ending, ()):
                mask.view(np.uint32)[token // MASK_BITS] &= ~np.uint32(1 << token % MASK_BITS)


def next_masks(constraints: Sequence[AnswerConstraint]) -> list[np.ndarray | str]:
    """Returns the mask of each answer's next token, or the reason why no token can follow.

    The grammars' masks are computed in one call, since every release of the GIL can mean a wait to get it back.
    """
    if not constraints:
        return []
    rules = constraints[0].rules
    masks = llguidance.numpy.allocate_token_bitmask(len(constraints), rules.grammar_vocab_size)
    matchers = [(each.matcher, row) for row, each in enumerate(constraints) if each.follows_grammar]
    if matchers:
        llguidance.numpy.fill_next_token_bitmask_par(_executor(), matchers, masks)
    masks = masks[:, : math.ceil(rules.vocab_size / MASK_BITS)]
    for each, mask in zip(constraints, masks, strict=True):
        each.apply_bans(mask)
    is_empty = np.bitwise_or.reduce(masks, axis=1) == 0
    stuck = dict.fromkeys(np.flatnonzero(is_empty).tolist(), "every token that may come next is banned")
    stuck |= {row: reason_of(matcher) for matcher, row in matchers if matcher.is_error()}
    return [
        f"the constrained answer cannot go on: {stuck[row]}" if row in stuck else mask for row, mask in enumerate(masks)
    ]


def mask_of(allowed: Iterable[int] | None, banned: Iterable[int], vocab_size: int) -> np.ndarray:
    """Returns the mask of the `allowed` tokens, or of all for None, without the `banned` ones."""
    flags = np.zeros(vocab_size + -vocab_size % MASK_BITS, bool)
    flags[slice(vocab_size) if allowed is None else list(allowed)] = True
    flags[list(banned)] = False
    return np.packbits(flags, bitorder="little").view(np.int32)


@functools.cache
def _executor() -> llguidance.LLExecutor:
    return llguidance.LLExecutor(MASK_THREADS)


def _latest_tokens(keys: Iterable[tuple[int, ...]]) -> collections.deque[int]:
    """Returns an empty queue that keeps as many tokens as the longest of `keys` has."""
    return collections.deque(maxlen=max(map(len, keys), default=0))


def _endings(tokens: Iterable[int]) -> list[tuple[int, ...]]:
    """Returns every run with which `tokens` end, from the longest down to the empty one."""
    whole = tuple(tokens)
    return [whole[start:] for start in range(len(whole) + 1)]
