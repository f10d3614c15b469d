"""What one account may occupy of an API process at once, so that there is always room for the others."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import cast
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import gevent
from flask import request
from gevent.event import Event
from gevent.socket import wait_read

from farm.spec import limits
from farm.spec.errors import OverLimit
from farm_api import connections
from farm_api.pacing import pace

ENVIRON_KEY = "farm.slots"
WRITE_BYTES = 2**18


@dataclass(frozen=True, eq=False)
class Limit:
    most: int
    what: str
    wait_seconds: float = 0
    """How long a request waits for room before it is refused."""


REQUESTS = Limit(1280, "requests open")
HELD = Limit(1024, "event streams and waiting requests open")
DOWNLOADS = Limit(128, "downloads open")
CONNECTIONS = Limit(4, "requests using the database", wait_seconds=5)
LARGE_REPLIES = Limit(8, "lists or large jobs being read", wait_seconds=60)
BODY_BYTES = Limit(2 * limits.BODY_BYTES, "bytes of large bodies in open requests", wait_seconds=60)

CROWDED_REQUESTS = connections.capacity() // 2
REQUESTS_WHEN_CROWDED = 16
"""Once a process has `CROWDED_REQUESTS` open, the rest of its room is for accounts with fewer than this."""


def _refusal(message: str) -> OverLimit:
    """Clients know this code to mean that nothing was done, and that they may try again."""
    return OverLimit(message, code="rate_limited")


class Allowance:
    """One account's use of one limit. Requests that wait are served in the order that they came."""

    def __init__(self, limit: Limit) -> None:
        self.used = 0
        self._limit = limit
        self._waiting: dict[Event, int] = {}

    def take(self, amount: int) -> None:
        if not self._waiting and self.used + amount <= self._limit.most:
            self.used += amount
            return
        granted = Event()
        self._waiting[granted] = amount
        if self._limit.wait_seconds:
            granted.wait(self._limit.wait_seconds)
        if not granted.is_set():
            del self._waiting[granted]
            self._grant()
            limit = self._limit
            raise _refusal(f"This account may have {limit.most} {limit.what} at once. Let some end first.")

    def give_back(self, amount: int) -> None:
        self.used -= amount
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            granted, amount = next(iter(self._waiting.items()))
            if self.used + amount > self._limit.most:
                return
            del self._waiting[granted]
            self.used += amount
            granted.set()


class ProcessSlots:
    """WSGI middleware that frees a request's slots when its reply has been sent, or can't be."""

    def __init__(self, app: WSGIApplication) -> None:
        self.open_requests = 0
        self._app = app
        self._allowances: defaultdict[int, dict[Limit, Allowance]] = defaultdict(dict)

    def allowance(self, account_id: int, limit: Limit) -> Allowance:
        allowances = self._allowances[account_id]
        if limit not in allowances:
            allowances[limit] = Allowance(limit)
        return allowances[limit]

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterator[bytes]:
        slots = RequestSlots(self, environ["gunicorn.socket"].connection)
        environ[ENVIRON_KEY] = slots
        body: Iterable[bytes] = ()
        try:
            body = self._app(environ, start_response)
            for piece in body:
                # The socket's timeout covers one whole write, so each must be small.
                for start in range(0, len(piece), WRITE_BYTES):
                    yield piece[start : start + WRITE_BYTES]
                    pace()
        finally:
            slots.close()
            if hasattr(body, "close"):
                body.close()


class RequestSlots:
    """What one request has taken. Until it is admitted for an account, it takes nothing."""

    def __init__(self, process: ProcessSlots, connection: socket.socket) -> None:
        self._process = process
        self._connection = connection
        self._account_id: int | None = None
        self._taken: defaultdict[Limit, int] = defaultdict(int)
        self._hung_up: Event | None = None
        self._listener: gevent.Greenlet | None = None

    def admit(self, account_id: int) -> None:
        own_requests = self._process.allowance(account_id, REQUESTS).used
        if self._process.open_requests >= CROWDED_REQUESTS and own_requests >= REQUESTS_WHEN_CROWDED:
            raise _refusal(
                f"The API is crowded, so an account may have {REQUESTS_WHEN_CROWDED} requests open. Let some end first."
            )
        self._account_id = account_id
        self._process.open_requests += 1
        self.take(REQUESTS)
        connections.anonymous.discard(self._connection)

    def take(self, limit: Limit, amount: int = 1) -> None:
        """Make this request's part of a limit `amount`, whatever it was."""
        if self._account_id is None:
            return
        allowance = self._process.allowance(self._account_id, limit)
        more = amount - self._taken[limit]
        if more > 0:
            allowance.take(more)
        else:
            allowance.give_back(-more)
        self._taken[limit] = amount

    def release(self, limit: Limit) -> None:
        self.take(limit, 0)

    def hung_up(self) -> Event:
        """An event that is set when the client closes its connection."""
        if self._hung_up is None:
            self._hung_up = Event()
            self._listener = gevent.spawn(self._await_hang_up, self._hung_up)
        return self._hung_up

    def _await_hang_up(self, hung_up: Event) -> None:
        with suppress(OSError):
            wait_read(self._connection.fileno())
            if self._connection.recv(1, socket.MSG_PEEK):
                return  # its next request, so it is still there
        hung_up.set()

    def close(self) -> None:
        for limit in self._taken:
            self.release(limit)
        if self._account_id is not None:
            self._process.open_requests -= 1
            self._account_id = None
        if self._listener is not None:
            self._listener.kill()


def current() -> RequestSlots:
    return cast(RequestSlots, request.environ[ENVIRON_KEY])


def admit(account_id: int) -> None:
    """Count this request as an account's."""
    current().admit(account_id)


def take(limit: Limit, amount: int = 1) -> None:
    """Take part of a limit until this request ends. Raises OverLimit if there is no room."""
    current().take(limit, amount)
