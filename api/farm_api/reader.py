"""Reads of single jobs. Those that arrive together share a statement, since a round trip is half of a read's cost."""

import gevent
from gevent.event import AsyncResult

from farm.server.db import Database, Row
from farm.server.jobs import records

GATHER_SECONDS = 0.02
"""The longest that reads gather while the statement before theirs is still out."""


class Reader:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._asked: set[str] = set()
        self._next, self._last = AsyncResult(), AsyncResult()
        self._last.set()

    def get(self, account_id: int, job_id: str) -> Row:
        """Never stale: a statement starts after the last read that it answers has arrived."""
        first, answer = not self._asked, self._next
        self._asked.add(job_id)
        if first:
            gevent.sleep(0)  # the other requests that are ready run now
            self._last.wait(GATHER_SECONDS)
            asked, self._asked, self._last, self._next = self._asked, set(), answer, AsyncResult()
            try:
                with self._db.read() as tx:
                    found = records.by_id(tx, asked)
                answer.set(found)
            except BaseException as error:
                answer.set_exception(error)
                raise
        return records.owned(answer.get().get(job_id), account_id)
