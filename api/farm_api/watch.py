"""One LISTEN connection for the process, which wakes every client that is waiting on a job."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import gevent
from gevent.event import Event

from farm.server.db import Database
from farm.server.jobs import job_row
from farm.server.jobs.records import JobRecord
from farm.server.services import repeat
from farm_api.reader import Reader

HEARTBEAT_SECONDS = 10
FRONT_OF_QUEUE = 100
REREAD_SECONDS = 60
"""Nothing announces a move up the queue. A job near its front is read at each heartbeat, any other this often."""


class Watcher:
    def __init__(self, db: Database, reader: Reader) -> None:
        self._db = db
        self._reader = reader
        self._waiting: dict[str, set[Event]] = {}
        repeat(self._listen, 1)

    def _listen(self) -> None:
        self._db.listen(job_row.CHANNEL, on_listening=self._wake_all, on_notice=self._wake)

    def _wake_all(self) -> None:
        """Make up for whatever happened while nobody listened."""
        for job_id in list(self._waiting):
            self._wake(job_id)

    def _wake(self, job_id: str) -> None:
        for event in list(self._waiting.get(job_id, ())):
            event.set()

    def follow(self, account_id: int, job_id: str, seconds: float, stop: Event) -> Iterator[JobRecord]:
        """Yield the job now, after each change and at each heartbeat, until it ends or the time is up."""
        deadline = time.monotonic() + seconds
        reread_at = 0.0
        with self._subscription(job_id) as changed:
            changed.set()
            while True:
                if changed.is_set() or time.monotonic() >= min(reread_at, deadline):
                    changed.clear()
                    record = self._reader.get(account_id, job_id)
                    reread_at = time.monotonic() + _seconds_until_stale(record)
                yield record
                left = deadline - time.monotonic()
                if record.finished_at or left <= 0:
                    return
                gevent.wait([changed, stop], min(left, HEARTBEAT_SECONDS), count=1)
                if stop.is_set():
                    return

    @contextmanager
    def _subscription(self, job_id: str) -> Iterator[Event]:
        changed = Event()
        self._waiting.setdefault(job_id, set()).add(changed)
        try:
            yield changed
        finally:
            self._waiting[job_id].discard(changed)
            if not self._waiting[job_id]:
                del self._waiting[job_id]


def _seconds_until_stale(record: JobRecord) -> float:
    position = record.queue_position
    near_front = position is not None and position <= FRONT_OF_QUEUE
    return 0 if near_front else REREAD_SECONDS
