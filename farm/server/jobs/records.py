"""Reading jobs. A record is plain JSON that names objects by key; `present` turns it into what users see.

`account_id + 0` keeps the planner from choosing the account's index where another column is narrower.
"""

from collections.abc import Iterable

from farm.server.db import Row, Tx, planned_once
from farm.server.queue import forecast
from farm.server.queue.lanes import NEVER, READY
from farm.server.queue.timings import JOB_SECONDS
from farm.spec.errors import NotFound

CHANNEL = "farm_jobs"

MANY = f"""
SELECT j.id, j.status, j.model, j.batch_id AS batch, j.retry_of, j.request, j.created_at, j.started_at, j.finished_at,
       j.expires_at, j.error, j.progress, j.metrics, j.account_id, j.seq, j.priority, j.needs_mb,
       j.work, extract(epoch FROM j.not_before - now())::float AS due_in,
       NULL AS queue_position, false AS loading, {READY} AS ready,
       CASE WHEN j.status = 'queued' THEN {JOB_SECONDS} END AS seconds,
       CASE WHEN j.not_before = {NEVER} THEN (
           SELECT 'It waits for the output of ' || string_agg(source_id, ' and ') || '.'
           FROM waits WHERE job_id = j.id) END AS waiting,
       (SELECT count(*) FROM artifacts WHERE job_id = j.id AND role = 'stream') AS segments,
       (SELECT coalesce(json_agg(json_build_object('role', role, 'part', part, 'key', key, 'facts', facts)
                                 ORDER BY part), '[]')
        FROM artifacts WHERE job_id = j.id AND role IN ('output', 'poster', 'preview')) AS published,
       (SELECT coalesce(json_agg(t ORDER BY number), '[]') FROM attempts t WHERE job_id = j.id) AS attempts
FROM jobs j"""
"""`forecast.annotate` completes the records of queued jobs."""


def notify(tx: Tx, job_id: str) -> None:
    """Wake the clients that wait on this job, once the transaction commits."""
    tx.run("SELECT pg_notify(%(channel)s, %(id)s)", channel=CHANNEL, id=job_id)


def _read(tx: Tx, clauses: str, /, **values: object) -> list[Row]:
    rows = tx.all(f"{MANY} {clauses}", **values)
    forecast.annotate(tx, rows)
    return rows


def by_id(tx: Tx, job_ids: Iterable[str]) -> dict[str, Row]:
    """Of any account: pass each through `owned`."""
    return {row["id"]: row for row in _read(tx, f"WHERE j.id = ANY({planned_once('ids')})", ids=list(job_ids))}


def owned(row: Row | None, account_id: int) -> Row:
    if row is None or row["account_id"] != account_id:
        raise NotFound("There is no such job.")
    return row


def get(tx: Tx, account_id: int, job_id: str) -> Row:
    return owned(by_id(tx, [job_id]).get(job_id), account_id)


def lock(tx: Tx, account_id: int, job_id: str) -> Row:
    """The job's bare row."""
    statement = "SELECT * FROM jobs WHERE id = %(id)s AND account_id + 0 = %(account)s FOR NO KEY UPDATE"
    return owned(tx.first(statement, id=job_id, account=account_id), account_id)


def of_batch(tx: Tx, account_id: int, batch_id: str) -> list[Row]:
    """In the order submitted."""
    clauses = "WHERE j.batch_id = %(id)s AND j.account_id + 0 = %(account)s ORDER BY j.seq"
    if rows := _read(tx, clauses, id=batch_id, account=account_id):
        return rows
    raise NotFound("There is no such batch.")


def cursor_at(tx: Tx, account_id: int, after: str | None) -> Row:
    """The `seq` that a page goes on from; nothing for the first page."""
    if not after:
        return {}
    statement = "SELECT seq FROM jobs WHERE id = %(id)s AND account_id = %(account)s"
    if cursor := tx.first(statement, id=after, account=account_id):
        return cursor
    raise NotFound("The job named by `after` doesn't exist.", "after")


def page(tx: Tx, account_id: int, limit: int, after: str | None, **equal: str | None) -> list[Row]:
    """Newest first. `equal` holds columns to filter by; their names come from code, never from users."""
    conditions = [f"j.{column} = %({column})s" for column, value in equal.items() if value]
    if cursor := cursor_at(tx, account_id, after):
        conditions.append("j.seq < %(seq)s")
    where = " AND ".join(["j.account_id = %(account)s", *conditions])
    clauses = f"WHERE {where} ORDER BY j.seq DESC LIMIT %(limit)s"
    return _read(tx, clauses, account=account_id, limit=limit, **equal, **cursor)


def next_up(tx: Tx, account_id: int, limit: int) -> list[Row]:
    """Its queued jobs that will start first."""
    clauses = f"WHERE j.account_id = %(account)s AND {READY} ORDER BY -j.priority, j.seq LIMIT %(limit)s"
    return _read(tx, clauses, account=account_id, limit=limit)


def stream_access(tx: Tx, job_id: str) -> Row | None:
    """What is needed to check a stream link, which comes with no key."""
    return tx.first(
        """SELECT a.link_secret, j.finished_at IS NOT NULL AS ended
           FROM jobs j JOIN accounts a ON a.id = j.account_id WHERE j.id = %(id)s""",
        id=job_id,
    )
