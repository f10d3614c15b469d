"""Lets other requests run during a long computation.

gevent switches only when a request has to wait. Parsing never does, and neither does writing to a
client that keeps up.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import gevent
from gevent.lock import Semaphore

Item = TypeVar("Item")

SLICE_SECONDS = 0.01
PAUSE_SECONDS = 0.001
"""With no pause at all, gevent would come back to us up to 50 times before it polled its sockets."""


class Pacer:
    def __init__(self) -> None:
        self._slice_ends = 0.0
        self._pausing = Semaphore()

    def pace(self) -> None:
        """Pause if the process has computed for a whole slice since the last pause."""
        if time.thread_time() < self._slice_ends:
            return
        self._start_slice()
        # One resumes at a time, so that a short request waits for one slice however many are long.
        with self._pausing:
            gevent.sleep(PAUSE_SECONDS)
        self._start_slice()

    def _start_slice(self) -> None:
        self._slice_ends = time.thread_time() + SLICE_SECONDS


pace = Pacer().pace


def paced_value(value: Item) -> Item:
    """`pace`, in the form of a parser's hook or a validator."""
    pace()
    return value


def paced(items: Iterable[Item]) -> Iterator[Item]:
    return map(paced_value, items)
