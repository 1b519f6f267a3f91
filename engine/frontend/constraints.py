"""Turns a request's structured outputs, tools and bad words into the rules that its answers must follow."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Collection

from transom.engine.api.checks import FieldError
from transom.engine.api.sampling_params import SamplingParams
from transom.engine.text.answers.answer_format import ChatPlan
from transom.engine.text.grammars.builder import Grammar, GrammarBuilder
from transom.engine.text.grammars.compiler import GrammarCompiler
from transom.engine.text.grammars.constraint import Rules, mask_of
from transom.engine.text.tokenizer import Tokenizer

MAX_BAD_WORD_TOKENS = 32  # The engine's thread looks up every run of up to this many, for each token.
_TOOL_NAME = re.compile(r'[^\s<>{}\[\]"]+')  # Every syntax can tell where such a name ends.


def needs_grammar(params: SamplingParams, plan: ChatPlan | None) -> bool:
    return params.structured_outputs is not None or (plan is not None and plan.enforces_calls)


def enforced_plan(plan: ChatPlan | None) -> ChatPlan | None:
    """Returns the plan by which answers are parsed when a grammar has written them."""
    return plan and dataclasses.replace(plan, format=plan.format.enforced)


class RuleMaker:
    """Makes and checks the rules of one engine's requests. Grammars are compiled here, in the caller's thread."""

    def __init__(
        self, tokenizer: Tokenizer, *, vocab_size: int, eos_ids: Collection[int], banned: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        self._banned = banned  # By the checkpoint, anywhere in an answer.
        self._grammar_vocab_size = max(vocab_size, tokenizer.vocab_size)
        self._compiler = GrammarCompiler(tokenizer, self._grammar_vocab_size, self._eos_ids)
        self._phrases = functools.lru_cache(maxsize=4)(functools.partial(_phrases, tokenizer, vocab_size))

    def rules(self, params: SamplingParams, plan: ChatPlan | None) -> Rules:
        """Returns a request's rules, or raises an error that says why they cannot be enforced."""
        compiled = None
        free_spans = {}
        if needs_grammar(params, plan):
            field = "tools" if params.structured_outputs is None else "structured_outputs"
            if params.ignore_eos:
                raise FieldError(f"ignore_eos cannot be followed, since {field} end the answer", "ignore_eos")
            try:
                grammar = self._grammar(params, plan)
                compiled = self._compiler.compile(grammar.source)
                compiled.expect(params.n)
            except (ValueError, RecursionError) as error:
                reason = error if isinstance(error, ValueError) else "it is nested too deeply"
                culprit = "a tool's schema" if field == "tools" else "the structured output"
                culprit += " or a tool's schema" if field != "tools" and plan and plan.tools else ""
                raise FieldError(f"{culprit} is refused: {reason}", field) from None
            free_spans = dict(grammar.free_spans)
        banned = [*self._banned, *(token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf)]
        has_bans = banned or params.allowed_token_ids or params.bad_words
        return Rules(
            grammar=compiled,
            free_spans=free_spans,
            phrases=self._phrases(params.bad_words or ()),
            allowed=mask_of(params.allowed_token_ids, banned, self._vocab_size) if has_bans else None,
            eos_ids=self._eos_ids,
            vocab_size=self._vocab_size,
            grammar_vocab_size=self._grammar_vocab_size,
        )

    def _grammar(self, params: SamplingParams, plan: ChatPlan | None) -> Grammar:
        for name in plan.tools if plan else ():
            if not _TOOL_NAME.fullmatch(name):
                raise ValueError(f"the name {name!r} holds white space, brackets or quotes")
        builder = GrammarBuilder(self._tokenizer)
        content = builder.structured(params.structured_outputs) if params.structured_outputs else None
        return builder.finish(plan.format.write(builder, plan, content) if plan else content or "")


def _phrases(tokenizer: Tokenizer, vocab_size: int, words: tuple[str, ...]) -> dict[tuple[int, ...], list[int]]:
    """Returns the last token of each word, by the tokens before it. A word is banned after a space too."""
    phrases = collections.defaultdict(list)
    for word in words:
        for spelling in (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,):
            ids = tokenizer.encode(spelling, add_special_tokens=False)
            if not 0 < len(ids) <= MAX_BAD_WORD_TOKENS:
                message = f"each of bad_words must have 1 to {MAX_BAD_WORD_TOKENS} tokens, and one has {len(ids)}"
                raise FieldError(message, "bad_words")
            if ids[-1] < vocab_size:
                phrases[tuple(ids[:-1])].append(ids[-1])
    return dict(phrases)
