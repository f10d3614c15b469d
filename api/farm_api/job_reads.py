"""The caller's jobs as routes show them: one now, one as it changes, or a list."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from flask import g

from farm.server.db import Tx
from farm.server.jobs import records, search
from farm.server.jobs.present import Presenter
from farm.server.jobs.records import JobRecord, Selection
from farm.spec.errors import Conflict, NotFound, Unavailable
from farm.spec.job import Job, Output
from farm_api import slots
from farm_api.context import caller, farm, public_url
from farm_api.paging import PAGE_ROWS, in_pages

OUTAGE_PAUSE_SECONDS = 0.5


def presenter() -> Presenter:
    context = farm()
    return Presenter(context.bucket, context.settings.link_seconds, public_url(), caller().link_secret)


def with_request(record: JobRecord) -> JobRecord:
    """Add a large request to the record that was read without it. NotFound if the job has gone."""
    if record.request is not None:
        return record
    slots.take(slots.LARGE_REPLIES)
    with farm().db.read() as tx:
        return records.with_request(tx, record)


def with_requests(found: Iterable[JobRecord]) -> Iterator[JobRecord]:
    """Add each record's request, leaving out jobs that have been deleted meanwhile."""
    for record in found:
        try:
            yield with_request(record)
        except NotFound:
            continue


def reserve_wait(seconds: float) -> None:
    """Take a waiting request's slot. Do it before making what it will wait for, so that a refusal leaves nothing."""
    if seconds > 0:
        slots.take(slots.HELD)


def following(job_id: str, seconds: float) -> Iterator[JobRecord]:
    """A job's record as it changes, while the client is there and its key holds."""
    reserve_wait(seconds)
    hung_up = slots.current().hung_up()
    for record in farm().watcher.follow(caller().account_id, job_id, seconds, stop=hung_up):
        g.identify()
        yield record


def job_of(job_id: str, wait: float = 0) -> Job:
    """A job, once it has ended or the wait is over.

    A wait sits out the database's absence, since a 503 would invite the client to submit its job again.
    """
    deadline = time.monotonic() + wait
    while (left := deadline - time.monotonic()) > 0:
        with suppress(Unavailable):
            last = deque(following(job_id, left), maxlen=1).pop()
            return presenter().job(with_request(last))
        time.sleep(min(left, OUTAGE_PAUSE_SECONDS))
    record = farm().reader.get(caller().account_id, job_id)
    return presenter().job(with_request(record))


def output_of(job: Job, index: int) -> Output:
    if not job.outputs:
        raise Conflict(f"The job has no output: its status is {job.status}.", code="no_output")
    if index >= len(job.outputs):
        raise NotFound(f"The job has {len(job.outputs)} outputs, counted from 0.", "index")
    return job.outputs[index]


class JobListing:
    """Up to `limit` selected jobs, read as they are iterated. Its attributes are right once they have been."""

    def __init__(self, selection: Selection, limit: int, after: str | None = None, text: str = "") -> None:
        self.first_id: str | None = None
        self.last_id: str | None = None
        self.has_more = False
        self._selection = selection
        self._limit = limit
        self._after = after
        self._text = text

    def __iter__(self) -> Iterator[Job]:
        present = presenter().job
        found = in_pages(self._read_page, min(self._limit + 1, PAGE_ROWS))
        for record in with_requests(islice(found, self._limit)):
            self.first_id = self.first_id or record.id
            self.last_id = record.id
            yield present(record)
        self.has_more = next(found, None) is not None

    def _read_page(self, tx: Tx, last: JobRecord | None, limit: int) -> list[JobRecord]:
        after_seq = last.seq if last else records.seq_of(tx, self._selection.account_id, self._after)
        return search.matching(tx, self._selection, self._text, limit, after_seq)
