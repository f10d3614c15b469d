"""A short-lived cache of keys. No change takes effect later than the reply that confirms it."""

import time

from farm.server.accounts import keys
from farm.server.accounts.keys import Caller
from farm.server.db import Database

CACHE_SECONDS = 0.25


class Callers:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._known: dict[str, Caller] = {}
        self._expires = 0.0

    def find(self, secret: str) -> Caller | None:
        now = time.monotonic()
        if now >= self._expires:
            self._known = {}
            self._expires = now + CACHE_SECONDS
        known = self._known  # a slow lookup must not write into a later period's
        if secret not in known:
            with self._db.read() as tx:
                caller = keys.authenticate(tx, secret)
            if caller is None:
                return None
            known[secret] = caller
        return known[secret]


def wait_out_caches() -> None:
    """Call this after committing a change to a key or its limits. When it returns, every process has seen it."""
    time.sleep(CACHE_SECONDS)
