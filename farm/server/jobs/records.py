"""Reading jobs. A record names objects by key; `present` turns it into what users see.

`account_id + 0` keeps the planner from choosing the account's index where another column is narrower.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from operator import itemgetter
from typing import Any

from sqlalchemy import select

from farm.server.db import ByIndex, Row, Tx, planned_once
from farm.server.db.schema import READY, accounts, jobs
from farm.server.jobs.job_row import GPU_SECONDS
from farm.server.queue import forecast
from farm.server.queue.forecast import Forecast, QueuedJob
from farm.server.queue.lanes import NEVER
from farm.server.queue.timings import JOB_SECONDS
from farm.spec.errors import NotFound
from farm.spec.job import Status

SMALL_REQUEST_BYTES = 4096
"""As stored. A request can be megabytes, so a statement that reads many records leaves larger ones out."""
VIDEO_MODELS = "ARRAY(SELECT name FROM models WHERE NOT removed AND coalesce(card->>'kind', 'video') = 'video')"
ATTEMPT_COLUMNS = "number, worker, part, started_at, finished_at, outcome, cause"

SELECT_RECORDS = f"""
SELECT j.id, j.status, j.model, j.batch_id AS batch, j.retry_of, j.created_at, j.started_at, j.finished_at,
       CASE WHEN pg_column_size(j.request) <= {SMALL_REQUEST_BYTES} THEN j.request END AS request,
       j.expires_at, j.error, j.progress, j.metrics, j.account_id, j.seq, j.priority, j.needs_mb,
       j.request_id, j.spare_parts, {GPU_SECONDS} AS gpu_seconds,
       CASE WHEN j.status = 'queued' THEN date_part('epoch', j.not_before - now()) END AS due_in,
       NULL AS queue_position, false AS loading, {READY} AS ready,
       CASE WHEN j.status = 'queued' THEN {JOB_SECONDS} END AS seconds,
       CASE WHEN j.not_before = {NEVER} THEN (
           SELECT 'It waits for the output of ' || string_agg(source_id, ' and ') || '.'
           FROM waits WHERE job_id = j.id) END AS waiting,
       CASE WHEN j.attempt = 0 AND j.retry_of IS NULL THEN 0 ELSE (
           SELECT count(*) FROM artifacts WHERE job_id = j.id AND role = 'stream') END AS segments,
       CASE WHEN j.attempt = 0 THEN '[]' ELSE (
           SELECT coalesce(json_agg(json_build_object('role', role, 'part', part, 'key', key, 'facts', facts)
                                    ORDER BY part), '[]')
           FROM artifacts WHERE job_id = j.id AND role IN ('output', 'poster', 'preview')) END AS published,
       CASE WHEN j.attempt = 0 THEN '[]' ELSE (
           SELECT coalesce(json_agg(t ORDER BY number), '[]')
           FROM (SELECT {ATTEMPT_COLUMNS} FROM attempts WHERE job_id = j.id) t) END AS attempts
FROM jobs j"""
"""`forecast` completes the records of queued jobs, and `with_request` those with large requests."""
BY_ID = ByIndex(f"{SELECT_RECORDS} WHERE j.id = ANY({planned_once('ids')})")


PublishedFile = dict[str, Any]
"""The `role`, `part`, `key` and `facts` of an artifact that users see."""


@dataclass(frozen=True)
class JobRecord:
    """All that is shown of a job. Its JSON columns are left as they were read."""

    id: str
    seq: int
    account_id: int
    status: Status
    model: str
    batch: str | None
    retry_of: str | None
    request_id: str | None
    request: dict[str, Any] | None
    """None while a large one has not been read."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    error: dict[str, Any] | None
    progress: dict[str, Any]
    metrics: dict[str, Any] | None
    gpu_seconds: float | None
    """None in an event that an earlier release stored."""
    queue_position: int | None
    waiting: str | None
    loading: bool
    """Whether a worker is loading its model."""
    segments: int
    published: list[PublishedFile]
    attempts: list[dict[str, Any]]


RECORD_FIELDS = tuple(JobRecord.__annotations__)
_record_values = itemgetter(*RECORD_FIELDS)


@dataclass(frozen=True)
class StreamAccess:
    """What is needed to check a stream link, which comes with no key."""

    account_id: int
    link_secret: str
    ended: bool


@dataclass(frozen=True)
class Selection:
    """Which of an account's jobs to list, and in which order."""

    account_id: int
    status: str | None = None
    model: str | None = None
    batch_id: str | None = None
    videos_only: bool = False
    """The jobs of video models, and of models that have no card yet."""
    oldest_first: bool = False


def _read(tx: Tx, statement: str | ByIndex, /, **values: object) -> list[JobRecord]:
    rows = tx.all(dict, statement, **values)
    forecasts = forecast.of(tx, [_queued_job(row) for row in rows if row["ready"]])
    return [_record(row, forecasts.get(row["id"])) for row in rows]


def _queued_job(row: Row) -> QueuedJob:
    seconds_left = None
    if row["seconds"]:
        seconds_left = row["seconds"] * (1 - row["progress"].get("fraction", 0))
    return QueuedJob(
        id=row["id"],
        account_id=row["account_id"],
        model=row["model"],
        priority=row["priority"],
        seq=row["seq"],
        needs_mb=row["needs_mb"],
        seconds_left=seconds_left,
        parts=1 + row["spare_parts"],
        due_in=row["due_in"],
        last_setback=row["attempts"][-1]["cause"] if row["attempts"] else None,
    )


def _record(row: Row, expected: Forecast | None) -> JobRecord:
    if expected:
        row |= {"queue_position": expected.position, "waiting": expected.waiting, "loading": expected.loading}
        if expected.eta_seconds is not None:
            row["progress"] |= {"eta_seconds": expected.eta_seconds}
    return JobRecord(*_record_values(row))


def _no_such_job() -> NotFound:
    return NotFound("There is no such job.")


def by_id(tx: Tx, job_ids: Iterable[str]) -> dict[str, JobRecord]:
    """Read jobs of any account. Pass each through `owned`."""
    return {record.id: record for record in _read(tx, BY_ID, ids=list(job_ids))}


def owned(record: JobRecord | None, account_id: int) -> JobRecord:
    if record is None or record.account_id != account_id:
        raise _no_such_job()
    return record


def get(tx: Tx, account_id: int, job_id: str) -> JobRecord:
    return owned(by_id(tx, [job_id]).get(job_id), account_id)


def with_request(tx: Tx, record: JobRecord) -> JobRecord:
    """The record with its request, however large."""
    row = tx.first(dict, select(jobs.c.request).where(jobs.c.id == record.id))
    if row is None:
        raise _no_such_job()
    return replace(record, request=row["request"])


def seq_of(tx: Tx, account_id: int, job_id: str | None) -> int | None:
    """Where a page goes on from, given the `after` that a user sent."""
    if not job_id:
        return None
    seq = tx.first(int, select(jobs.c.seq).where(jobs.c.id == job_id, jobs.c.account_id == account_id))
    if seq is None:
        raise NotFound("The job named by `after` doesn't exist.", "after")
    return seq


def selected(tx: Tx, selection: Selection, limit: int, after_seq: int | None = None) -> list[JobRecord]:
    """A page of records."""
    conditions = ["j.account_id + 0 = %(account_id)s" if selection.batch_id else "j.account_id = %(account_id)s"]
    for column in ("status", "model", "batch_id"):
        if getattr(selection, column):
            conditions.append(f"j.{column} = %({column})s")
    if selection.videos_only:
        conditions.append(f"j.model = ANY({VIDEO_MODELS})")
    if after_seq is not None:
        conditions.append("j.seq > %(after_seq)s" if selection.oldest_first else "j.seq < %(after_seq)s")
    direction = "ASC" if selection.oldest_first else "DESC"
    statement = f"{SELECT_RECORDS} WHERE {' AND '.join(conditions)} ORDER BY j.seq {direction} LIMIT %(limit)s"
    return _read(tx, ByIndex(statement), **vars(selection), limit=limit, after_seq=after_seq)


def next_up(tx: Tx, account_id: int, limit: int) -> list[JobRecord]:
    """Its queued jobs that will start first."""
    clauses = f"WHERE j.account_id = %(account)s AND {READY} ORDER BY -j.priority, j.seq LIMIT %(limit)s"
    return _read(tx, ByIndex(f"{SELECT_RECORDS} {clauses}"), account=account_id, limit=limit)


def stream_access(tx: Tx, job_id: str) -> StreamAccess | None:
    columns = (jobs.c.account_id, accounts.c.link_secret, jobs.c.finished_at.is_not(None).label("ended"))
    return tx.first(StreamAccess, select(*columns).join_from(jobs, accounts).where(jobs.c.id == job_id))
