"""A short-lived cache of keys. No change takes effect later than the reply that confirms it."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from farm.server.accounts import keys
from farm.server.accounts.keys import Caller
from farm.server.db import Database

CACHE_SECONDS = 0.25


@dataclass(frozen=True)
class _Period:
    ends: float
    known: dict[str, Caller] = field(default_factory=dict)
    lookups: dict[str, Future[Caller | None]] = field(default_factory=dict)
    """Those under way. When a period begins, a busy key's requests share one."""


class Callers:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._period = _Period(ends=0.0)

    def find(self, secret: str) -> Caller | None:
        now = time.monotonic()
        if now >= self._period.ends:
            self._period = _Period(ends=now + CACHE_SECONDS)
        period = self._period  # a slow lookup must not write into a later one
        if secret in period.known:
            return period.known[secret]
        if secret in period.lookups:
            return period.lookups[secret].result()
        return self._look_up(secret, period)

    def _look_up(self, secret: str, period: _Period) -> Caller | None:
        lookup: Future[Caller | None] = Future()
        period.lookups[secret] = lookup
        try:
            with self._db.read() as tx:
                caller = keys.authenticate(tx, secret)
        except BaseException as error:  # whatever it is, those who share the lookup must not wait for ever
            lookup.set_exception(error)
            raise
        finally:
            period.lookups.pop(secret, None)
        if caller:
            period.known[secret] = caller
        lookup.set_result(caller)
        return caller


def wait_out_caches() -> None:
    """Call this after committing a change to a key or its limits. When it returns, every process has seen it."""
    time.sleep(CACHE_SECONDS)
