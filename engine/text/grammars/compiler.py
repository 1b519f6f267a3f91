"""Compiles grammars with llguidance, and refuses those that are wrong, too large or too slow."""

import functools
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection

import llguidance
import numpy as np

from transom.engine.text.tokenizer import Tokenizer

MASK_THREADS = min(os.cpu_count() or 1, 8)
MAX_GRAMMAR_BYTES = 2**20
MAX_COMPILE_SECONDS = 1  # Of processor time, so that a busy machine refuses no more than an idle one.
# llguidance follows references by recursion, so a long chain of them overflows the stack and ends the process. Nor can
# it be interrupted. A grammar that is large enough for either to matter is first compiled in a process of its own.
_TRIAL_BYTES = 4 * 2**10
_TRIAL_STACK_BYTES = 2**20  # Less than any thread of ours has.
_TRIAL = f"""
import signal, sys, threading, llguidance
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
threading.stack_size({_TRIAL_STACK_BYTES})
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Sets of tokens that llguidance allows at once, without looking at each. Its own are for 10 and 30 characters, which
# leaves much of the vocabulary to search near the end of a string with a `maxLength`.
_SLICES = [*llguidance.LLTokenizer.general_slices(), *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (4, 7, 16))]
_CACHED_GRAMMARS = 64
_QUICK_SECONDS = 0.02
_LONGEST_REASON = 300


class GrammarCompiler:
    """Compiles grammars for one vocabulary, and keeps the latest. Any thread may call it, and it releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._vocabulary = _Vocabulary(tokenizer, vocab_size, sorted(eos_ids))
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(functools.partial(CompiledGrammar, self._vocabulary))


class _Vocabulary:
    """llguidance's index of the tokens. It takes about a second to build, so it waits for the first grammar."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._size = vocab_size
        self._eos_ids = eos_ids
        self._lock = threading.Lock()
        self._index: llguidance.LLTokenizer | None = None

    def get(self) -> llguidance.LLTokenizer:
        if not self._eos_ids:
            raise ValueError("a constrained answer ends with an end-of-sequence token, and the checkpoint names none")
        with self._lock:
            if self._index is None:
                try:
                    source = self._tokenizer.to_json()
                    self._index = llguidance.LLTokenizer(source, self._size, self._eos_ids, slices=_SLICES)
                except ValueError as error:
                    raise ValueError(f"answers cannot be constrained with this tokenizer: {error}") from None
            return self._index


class CompiledGrammar:
    """A grammar that gives each answer a matcher of its own.

    A matcher and its copies share one lexer behind a lock, so their masks are computed one after another. A grammar
    that many answers use is therefore compiled once for each thread, if that is quick.
    """

    def __init__(self, vocabulary: _Vocabulary, source: str) -> None:
        if len(source) > MAX_GRAMMAR_BYTES:
            raise ValueError(
                f"it is too large: its grammar has {len(source):,} bytes, and may have {MAX_GRAMMAR_BYTES:,}"
            )
        if len(source) > _TRIAL_BYTES:
            _try_in_another_process(source)
        self._compile = functools.partial(_compile, vocabulary.get(), source)
        began = time.thread_time()
        self._originals = [self._compile()]
        self._most_originals = MASK_THREADS if time.thread_time() - began < _QUICK_SECONDS else 1
        self._expected = 0
        self._turns = itertools.count()

    def expect(self, answers: int) -> None:
        """Prepares for this many more answers, in the caller's thread."""
        self._expected += answers
        while len(self._originals) < min(self._expected, self._most_originals):
            self._originals.append(self._compile())

    def new_matcher(self) -> llguidance.LLMatcher:
        """Returns a matcher at the start of the grammar."""
        return self._originals[next(self._turns) % len(self._originals)].deep_copy()


def _compile(index: llguidance.LLTokenizer, source: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(index, source, log_level=0, limits=_LIMITS)
    is_possible = np.frombuffer(matcher.compute_bitmask(), np.uint8).any()  # Copies inherit the work that this does.
    if matcher.is_error() or not is_possible:
        raise ValueError(f"it cannot be enforced: {reason_of(matcher)}")
    return matcher


def reason_of(matcher: llguidance.LLMatcher) -> str:
    """Returns why a matcher allows no token, as one short line."""
    reason = " ".join(matcher.get_error().split())[:_LONGEST_REASON]
    return "no text can match it" if not reason or reason.startswith("NoExtension") else reason


def _try_in_another_process(source: str) -> None:
    command = [sys.executable, "-P", "-c", _TRIAL, str(MAX_COMPILE_SECONDS)]
    trial = subprocess.run(command, input=source, text=True, capture_output=True)
    if trial.returncode == -signal.SIGPROF:
        raise ValueError(f"it is too complex: its grammar takes more than {MAX_COMPILE_SECONDS} s to compile")
    if trial.returncode < 0:
        raise ValueError("it is too complex: its rules or references are nested too deeply")
    if trial.returncode:
        raise RuntimeError(f"the process that tries out large grammars failed: {trial.stderr}")
