"""Shares a worker's few decoders between accounts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SLOTS = 4
RESERVED_SLOTS = 2
"""An account that holds a slot can't take these last ones, so it takes three accounts to fill all."""
CHECK_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class _Request:
    account: int


class Slots:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holders: list[int] = []
        self._waiting: list[_Request] = []

    @contextmanager
    def hold(self, account: int, check: Callable[[], None]) -> Iterator[None]:
        """Wait for a slot. `check` is called meanwhile, and may raise to give up."""
        self._acquire(_Request(account), check)
        try:
            yield
        finally:
            with self._changed:
                self._holders.remove(account)
                self._changed.notify_all()

    def _acquire(self, request: _Request, check: Callable[[], None]) -> None:
        with self._changed:
            self._waiting.append(request)
            try:
                check()
                while self._next() is not request:
                    self._changed.wait(CHECK_SECONDS)
                    check()
                self._holders.append(request.account)
            finally:
                self._waiting.remove(request)
                self._changed.notify_all()

    def _next(self) -> _Request | None:
        """The oldest request that may have a slot now."""
        free = SLOTS - len(self._holders)
        for request in self._waiting:
            must_leave = RESERVED_SLOTS if request.account in self._holders else 0
            if free > must_leave:
                return request
        return None
