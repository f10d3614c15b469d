"""The database as routes see it: one account gets only a few of the pool's connections at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flask import has_request_context

from farm.server.db import Database, Tx
from farm.spec.errors import OverLimit, Unavailable
from farm_api import slots


class FairDatabase(Database):
    def __init__(self, shared: Database) -> None:
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    @contextmanager
    def begin(self, *, long: bool = False) -> Iterator[Tx]:
        with _connection_slot(), self._shared.begin(long=long) as tx:
            yield tx

    @contextmanager
    def read(self) -> Iterator[Tx]:
        with _connection_slot(), self._shared.read() as tx:
            yield tx


@contextmanager
def _connection_slot() -> Iterator[None]:
    if not has_request_context():
        yield
        return
    request_slots = slots.current()
    try:
        request_slots.take(slots.CONNECTIONS)
    except OverLimit:  # which may as well mean that Postgres has stopped answering
        raise Unavailable("This account's earlier requests still wait for the database. Try again shortly.") from None
    try:
        yield
    finally:
        request_slots.release(slots.CONNECTIONS)
