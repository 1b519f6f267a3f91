"""Decides whether a decode call is cut to one step, so that the next stream to arrive gets its first token sooner."""

import collections

from transom.engine.scheduling.batch import Chunk

_WINDOW = 32  # The host is judged by this many single steps.
_MOST_LATE = 4  # It may launch the next call too late after this many of them.
_LONG_CALLS = 128  # After a host has fallen behind, this many calls pass before it is tried again.


class StreamPolicy:
    """Asks for single steps while streams arrive at a busy engine, as long as the host keeps up with the device.

    A new request waits for the running call and for the one launched behind it, which can be 16 steps. Single steps
    cut that to two, but cost a launch each. The choice depends on timing, as the batches of such streams do anyway.
    """

    def __init__(self) -> None:
        self._late: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self._long_calls_left = 0

    def wants_single_step(self, chunks: list[Chunk]) -> bool:
        """Returns whether the next call, which could run several decode steps, should run one."""
        if self._long_calls_left:
            self._long_calls_left -= 1
            return False
        return any(chunk.sequence.joined_as_stream for chunk in chunks)

    def record_launch(self, *, late: bool) -> None:
        """Records whether a single decode step had ended before the next one was launched."""
        self._late.append(late)
        if sum(self._late) > _MOST_LATE:
            self._late.clear()
            self._long_calls_left = _LONG_CALLS
