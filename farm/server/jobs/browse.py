"""Reads for pages and players, each of which costs a page and not a history."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import func, select

from farm.server.db import ByIndex, Tx
from farm.server.db.schema import artifacts
from farm.server.jobs import records
from farm.server.jobs.records import JobRecord
from farm.server.queue import queue_counts

COUNT_RUNNING = ByIndex("SELECT count(*) FROM jobs WHERE account_id = %(account)s AND status = 'running'")
LAST_ENDED = ByIndex("""
SELECT id FROM jobs WHERE account_id = %(account)s AND status = %(status)s AND finished_at IS NOT NULL
ORDER BY finished_at DESC LIMIT %(limit)s""")


@dataclass(frozen=True)
class Unfinished:
    queued: int
    running: int


@dataclass(frozen=True)
class Segment:
    part: int
    seconds: float
    continuous: bool
    """Whether its packets' counters fit its neighbours'. Those that earlier releases stored begin afresh."""


def unfinished(tx: Tx, account_id: int) -> Unfinished:
    """Count an account's jobs that haven't ended."""
    running = tx.one(int, COUNT_RUNNING, account=account_id)
    return Unfinished(queued=queue_counts.queued_for(tx, account_id), running=running)


def last_ended(tx: Tx, account_id: int, statuses: Iterable[str], limit: int) -> list[JobRecord]:
    """The last jobs to end with any of these statuses, latest first."""
    job_ids = []
    for status in statuses:
        job_ids += tx.all(str, LAST_ENDED, account=account_id, status=status, limit=limit)
    found = records.by_id(tx, job_ids).values()
    return sorted(found, key=lambda record: record.finished_at or record.created_at, reverse=True)[:limit]


def segments(tx: Tx, job_id: str, after: Segment | None, limit: int) -> list[Segment]:
    """A page of a job's stream, in order."""
    seconds = artifacts.c.facts["seconds"].as_float().label("seconds")
    continuous = artifacts.c.facts.has_key("continuous").label("continuous")
    statement = select(artifacts.c.part, seconds, continuous)
    statement = statement.where(artifacts.c.job_id == job_id, artifacts.c.role == "stream")
    if after:
        statement = statement.where(artifacts.c.part > after.part)
    return tx.all(Segment, statement.order_by(artifacts.c.part).limit(limit))


def longest_segment_seconds(tx: Tx, job_id: str) -> float | None:
    """The longest that any segment of the job's stream will be. None until it has one."""
    longest = select(func.max(artifacts.c.facts["longest"].as_float()))
    return tx.first(float, longest.where(artifacts.c.job_id == job_id, artifacts.c.role == "stream"))
