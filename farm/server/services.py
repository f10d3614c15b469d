"""What each role starts with: its connections to the servers, and the threads that repeat its chores."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import structlog

from farm.server.accounts.callers import Callers
from farm.server.bus import Bus
from farm.server.db import Database
from farm.server.db.migrate import require_migrated
from farm.server.settings import Settings
from farm.server.storage.bucket import Bucket
from farm.spec.errors import FarmError, Unavailable

LONGEST_RETRY_SECONDS = 1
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
        """Make the clients. No server is contacted until it is used."""
        db = Database(settings.database_url.get_secret_value())
        return cls(settings, db, Bucket(settings), Bus(settings), Callers(db))

    def show_alive(self) -> None:
        """Touch the file that the health check of a role with no port looks at."""
        if self.settings.alive_file:
            self.settings.alive_file.touch()

    def check(self) -> None:
        """Refuse wrong settings and a revoked invite at once. An outage is neither: each role rides those out."""
        with _riding_out_an_outage():
            require_migrated(self.db)
        self.db.check_invite()
        with _riding_out_an_outage():
            self.bucket.check()


@contextmanager
def _riding_out_an_outage() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        log.warning("starting_anyway", cause=error.message)


def repeat(chore: Callable[[], bool | None], seconds: float, wake: threading.Event | None = None) -> None:
    """Run a chore for ever on a thread of its own: again at once if it returns True, else after a pause or a wake."""
    arguments = (chore, seconds, wake or threading.Event())
    threading.Thread(target=_run_forever, args=arguments, name=chore.__name__, daemon=True).start()


def _run_forever(chore: Callable[[], bool | None], seconds: float, wake: threading.Event) -> None:
    last_cause = None
    while True:
        wake.clear()
        try:
            has_more = chore()
        except FarmError as error:
            if error.message != last_cause:
                log.warning("chore_postponed", chore=chore.__name__, cause=error.message)
            last_cause = error.message
            time.sleep(min(seconds, LONGEST_RETRY_SECONDS))
        except Exception:  # the thread's boundary
            log.exception("chore_failed", chore=chore.__name__)
            time.sleep(min(seconds, LONGEST_RETRY_SECONDS))
        else:
            last_cause = None
            if not has_more:
                wake.wait(seconds)
