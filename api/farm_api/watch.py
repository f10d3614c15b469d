"""One LISTEN connection for the process, which wakes every client that is waiting on a job."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psycopg
from gevent.event import Event

from farm.server.db import Database, Row
from farm.server.jobs import records
from farm.server.services import repeat
from farm_api.reader import Reader

RECHECK_SECONDS = 10
FRONT, SLOW_FACTOR = 100, 6
"""Nothing announces a move up the queue, so jobs near its front are read again. The rest are, but less often."""


class Watcher:
    def __init__(self, db: Database, reader: Reader) -> None:
        self._db, self._reader = db, reader
        self._waiting: dict[str, set[Event]] = {}
        repeat(self._listen, 1)

    def _listen(self) -> None:
        with suppress(psycopg.OperationalError), self._db.connect() as connection:
            connection.execute(f"LISTEN {records.CHANNEL}")
            for job_id in list(self._waiting):  # whatever happened while nobody listened
                self._wake(job_id)
            for notice in connection.notifies():
                self._wake(notice.payload)

    def _wake(self, job_id: str) -> None:
        for event in list(self._waiting.get(job_id, ())):
            event.set()

    def follow(self, account_id: int, job_id: str, seconds: float) -> Iterator[Row]:
        """The job now, after each change and every so often, until it ends or the time is up."""
        deadline, changed = time.monotonic() + seconds, Event()
        self._waiting.setdefault(job_id, set()).add(changed)
        try:
            while True:
                changed.clear()
                record = self._reader.get(account_id, job_id)
                for _ in range(1 if 0 < (record["queue_position"] or 0) <= FRONT else SLOW_FACTOR):
                    yield record
                    if record["finished_at"] or (left := deadline - time.monotonic()) <= 0:
                        return
                    if changed.wait(min(left, RECHECK_SECONDS)) or left <= RECHECK_SECONDS:
                        break
        finally:
            self._waiting[job_id].discard(changed)
            if not self._waiting[job_id]:
                del self._waiting[job_id]
