"""Reading a job, and waiting on it. The process's clients share their statements, and one LISTEN connection."""

import time
from collections.abc import Iterator
from contextlib import suppress

import gevent
import psycopg
from gevent.event import AsyncResult, Event

from farm.db import Database, Row
from farm.jobs import records
from farm.services import repeat

RECHECK_SECONDS = 10
FRONT, SLOW_FACTOR = 100, 6
"""Nothing announces a move up the queue, so jobs near its front are read again. The rest are, but less often."""


class Watcher:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._waiting: dict[str, set[Event]] = {}
        self._asked: set[str] = set()
        self._answer: AsyncResult[dict[str, Row]] = AsyncResult()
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

    def read(self, account_id: int, job_id: str) -> Row:
        """Reads that arrive together share a statement. It starts after the last has arrived, so none is stale."""
        first, answer = not self._asked, self._answer
        self._asked.add(job_id)
        if first:
            gevent.sleep(0)  # the other requests that are ready run now
            asked, self._asked, self._answer = self._asked, set(), AsyncResult()
            try:
                with self._db.read() as tx:
                    found = records.by_id(tx, asked)
                answer.set(found)
            except BaseException as error:
                answer.set_exception(error)
                raise
        return records.owned(answer.get().get(job_id), account_id)

    def follow(self, account_id: int, job_id: str, seconds: float) -> Iterator[Row]:
        """The job now, after each change and every so often, until it ends or the time is up."""
        deadline, changed = time.monotonic() + seconds, Event()
        self._waiting.setdefault(job_id, set()).add(changed)
        try:
            while True:
                changed.clear()
                record = self.read(account_id, job_id)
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
