"""Spares a busy key its lookup on most requests, with no change taking effect later than the reply that confirms it."""

import time

from farm.server.accounts import keys
from farm.server.accounts.keys import Caller
from farm.server.db import Database

MEMORY_SECONDS = 0.25


class Callers:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._known: dict[str, Caller] = {}
        self._until = 0.0

    def find(self, secret: str) -> Caller | None:
        if (now := time.monotonic()) >= self._until:
            self._known, self._until = {}, now + MEMORY_SECONDS
        known = self._known  # a slow lookup must not write into a later period's
        if secret not in known:
            with self._db.read() as tx:
                if (caller := keys.authenticate(tx, secret)) is None:
                    return None
            known[secret] = caller
        return known[secret]


def outlast_memory() -> None:
    """Call this after committing a change to a key or its limits. When it returns, every process has seen it."""
    time.sleep(MEMORY_SECONDS)
