"""Reads of single jobs. Those that arrive together share a statement, since a round trip is half of a read's cost."""

import gevent
from gevent.event import AsyncResult

from farm.server.db import Database
from farm.server.jobs import records
from farm.server.jobs.records import JobRecord

GATHER_SECONDS = 0.02
"""The longest that reads gather while the statement before theirs is still out."""


class Reader:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._gathered_ids: set[str] = set()
        self._next_answer = AsyncResult()
        self._last_answer = AsyncResult()
        self._last_answer.set()

    def get(self, account_id: int, job_id: str) -> JobRecord:
        """Read a job. It is never stale: a statement starts after the last read that it answers has arrived."""
        answer = self._next_answer
        is_first = not self._gathered_ids
        self._gathered_ids.add(job_id)
        if is_first:
            self._gather_and_read(answer)
        return records.owned(answer.get().get(job_id), account_id)

    def _gather_and_read(self, answer: AsyncResult) -> None:
        gevent.sleep(0)  # the other requests that are ready run now
        self._last_answer.wait(GATHER_SECONDS)
        job_ids = self._gathered_ids
        self._gathered_ids = set()
        self._last_answer = answer
        self._next_answer = AsyncResult()
        try:
            with self._db.read() as tx:
                found = records.by_id(tx, job_ids)
        except BaseException as error:  # whatever it is, the other readers must not wait for ever
            answer.set_exception(error)
            raise
        answer.set(found)
