"""The incremental detokenizer, which builds an answer's text as its tokens arrive and cuts it at a stop string."""

from collections.abc import Sequence

from transom.engine.api.sampling_params import SamplingParams
from transom.engine.text.tokenizer import CONTEXT_TOKENS, INCOMPLETE, Tokenizer

_MAX_PENDING = 32  # Tokens that may wait for a character to be completed.
_CHARACTER_TOKENS = 4  # The most that one character can span.


class Detokenizer:
    """Decodes one answer, a token at a time. Each token costs the same, however long the answer is.

    Text is released only once nothing can take it back: its last character is complete, and it cannot be the
    beginning of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._stops = tuple(params.stop or ())
        self._context = list(prompt_ids[-CONTEXT_TOKENS:])
        self._pending: list[int] = []  # Tokens whose text ends inside a character.
        self._used = 0  # Characters of that text that are held or released already.
        self._held = ""  # Text that may be the beginning of a stop string.
        self._skipped: list[range] = []  # Where the held text spells a special token that is matched but never shown.
        self._released: list[str] = []
        self._length = 0  # Characters that are released or held.

    @property
    def length(self) -> int:
        """How many characters the text would have if it ended here."""
        return self._length + len(self._incomplete())

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Decodes a token, and returns the stop string that it completes, if any. No token may follow that one."""
        searched = len(self._held)
        text = self._held + self._complete_characters(token)
        if not self._stops:  # The usual case, in the engine's thread, for every token of every stream.
            self._released.append(text)
            return None
        special = self._tokenizer.special_tokens.get(token) if self._params.skip_special_tokens else None
        if special and any(special in stop for stop in self._stops):
            self._skipped.append(range(len(text), len(text) + len(special)))
            text += special
        if may_stop and (match := self._first_stop(text, searched)):
            end, start, stop = match
            self._held = text[:end] if self._params.include_stop_str_in_output else text[:start]
            self._pending = []
            return stop
        open_ends = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(open_ends, len(text))
        self._released.append(self._visible(text[:safe]))
        self._held = text[safe:]
        self._skipped = [range(span.start - safe, span.stop - safe) for span in self._skipped if span.stop > safe]
        return None

    def extend(self, last_ids: Sequence[int]) -> None:
        """Releases what was held back, and then the text of an answer's last tokens, which stop nothing."""
        self._released.append(self._visible(self._held))
        self._held = ""
        self._skipped = []
        if not self._pending and INCOMPLETE not in (text := self._decode(self._context, last_ids)):
            self._released.append(text)
            self._length += len(text)
            self._context = [*self._context, *last_ids][-CONTEXT_TOKENS:]
        elif len(last_ids) > _CHARACTER_TOKENS:
            self.extend(last_ids[: len(last_ids) // 2])
            self.extend(last_ids[len(last_ids) // 2 :])
        else:  # A decoder may let one bad byte spoil its neighbours, so those go one by one, as in a stream.
            self._released += map(self._complete_characters, last_ids)

    def finish(self, last_ids: Sequence[int] = ()) -> None:
        """Ends the answer with `last_ids`, as `extend` takes them, and releases any part of a character too."""
        self.extend(last_ids)
        self._released.append(self._incomplete())
        self._pending = []

    def take_text(self) -> str:
        """Returns the text that has been released since the last call."""
        text = "".join(self._released)
        self._released.clear()
        return text

    def _incomplete(self) -> str:
        """Returns what the bytes that wait for the rest of their character decode to."""
        return self._decode(self._context, self._pending)[self._used :]

    def _first_stop(self, text: str, searched: int) -> tuple[int, int, str] | None:
        """Returns the end, start and value of the stop string that ends first, past the `searched` characters."""
        found = [(text.find(stop, max(searched + 1 - len(stop), 0)), stop) for stop in self._stops]
        matches = [(start + len(stop), start, stop) for start, stop in found if self._is_match(start, stop)]
        return min(matches, default=None)

    def _is_match(self, start: int, stop: str) -> bool:
        """Returns whether `stop`, as found at `start`, takes in whole each skipped token that it touches."""
        edges = start, start + len(stop)
        return start >= 0 and not any(span.start < edge < span.stop for span in self._skipped for edge in edges)

    def _visible(self, text: str) -> str:
        """Returns the beginning of the held text without its skipped tokens."""
        for span in reversed(self._skipped):
            text = text[: max(span.start, 0)] + text[span.stop :]
        return text

    def _decode(self, context: Sequence[int], ids: Sequence[int]) -> str:
        return self._tokenizer.decode_continuation(context, ids, self._params.skip_special_tokens) if ids else ""

    def _complete_characters(self, token: int) -> str:
        """Returns the characters that `token` completes."""
        # A token without text is no use as context. It is decoded twice, since a decoder may strip one leading space.
        if not self._tokenizer.decode([token] * 2, skip_special_tokens=self._params.skip_special_tokens):
            return ""
        pending = [*self._pending, token]
        text = self._decode(self._context, pending)
        done_tokens = done_length = 0  # The pending tokens that can become context, and the length of their text.
        if not text.endswith(INCOMPLETE):
            done_tokens = len(pending)
            done_length = len(text)
        elif len(pending) > _MAX_PENDING:  # Bytes that never form a character must not pile up.
            head = pending[:-_CHARACTER_TOKENS]
            head_text = self._decode(self._context, head)
            if head_text + self._decode(head, pending[-_CHARACTER_TOKENS:]) == text:
                done_tokens = len(head)
                done_length = len(head_text)
        complete_length = max(done_length, len(text.rstrip(INCOMPLETE)), self._used)
        new = text[self._used : complete_length]
        self._length += len(new)
        self._used = complete_length - done_length
        self._context = [*self._context, *pending[:done_tokens]][-CONTEXT_TOKENS:]
        self._pending = pending[done_tokens:]
        return new
