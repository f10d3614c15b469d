"""The connections that each role opens at its start."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import structlog

from farm.server.accounts.callers import Callers
from farm.server.bus import Bus
from farm.server.db import Database
from farm.server.db.migrate import require_migrated
from farm.server.settings import Settings
from farm.server.storage.bucket import Bucket
from farm.spec.errors import FarmError, Unavailable

log = structlog.get_logger()


@dataclass(frozen=True)
class Services:
    settings: Settings
    db: Database
    bucket: Bucket
    bus: Bus
    callers: Callers

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        """Nothing is contacted until it is used."""
        db = Database(settings.database_url.get_secret_value())
        return cls(settings, db, Bucket(settings), Bus(settings), Callers(db))

    def show_alive(self) -> None:
        """For the health checks of roles that have no port."""
        if self.settings.alive_file:
            self.settings.alive_file.touch()

    def check(self) -> None:
        """Refuse wrong settings at once. An outage is not that: each role rides those out."""
        for check in (partial(require_migrated, self.db), self.bucket.check):
            try:
                check()
            except Unavailable as error:
                log.warning("starting_anyway", cause=error.message)


def repeat(chore: Callable[[], bool | None], seconds: float, wake: threading.Event | None = None) -> None:
    """Run a chore for ever on a plain thread: at once if it returns True, otherwise after a pause or a wake."""

    def loop() -> None:
        signal, last_cause = wake or threading.Event(), None
        while True:
            signal.clear()
            try:
                if not chore():
                    signal.wait(seconds)
                last_cause = None
                continue
            except FarmError as error:
                if error.message != last_cause:
                    log.warning("chore_postponed", chore=chore.__name__, cause=error.message)
                last_cause = error.message
            except Exception:
                log.exception("chore_failed", chore=chore.__name__)
            time.sleep(min(seconds, 1))

    threading.Thread(target=loop, name=chore.__name__, daemon=True).start()
