"""Renewing a worker's leases, and writing its jobs' progress with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from farm.server.db import ByIndex, Tx, as_json, planned_once
from farm.server.jobs import outbox, parts, roll_up
from farm.server.jobs.job_row import CHANNEL, LOCK, JobRow
from farm.server.jobs.lease import Lease
from farm.server.jobs.parts import Part
from farm.spec.job import Metrics, Progress, Status

PROGRESS_EVENT_SECONDS = 2

LOCK_RUNNING = ByIndex(f"""
SELECT j.id, j.attempt, j.status, locked.* FROM unnest({planned_once("ids")}) wanted,
LATERAL (SELECT id, attempt, status FROM jobs WHERE id = wanted LIMIT 1) j LEFT JOIN LATERAL (
    SELECT attempt AS locked_attempt, progress, metrics, request->'webhook'->'events' AS webhook_events,
           coalesce(announced_at < now() - interval '{PROGRESS_EVENT_SECONDS} s', true) AS event_is_due
    FROM jobs WHERE id = j.id AND lease_until IS NOT NULL FOR NO KEY UPDATE SKIP LOCKED) locked ON true""")
RENEW = f"""
UPDATE jobs SET lease_until = coalesce(c.lease_until, now() + make_interval(secs => %(lease)s)),
                progress = c.progress, metrics = coalesce(c.metrics, jobs.metrics), held_seconds = c.held_seconds,
                announced_at = CASE WHEN c.announce THEN now() ELSE announced_at END
FROM json_to_recordset(%(changes)s)
     AS c (id text, progress jsonb, metrics jsonb, moved bool, announce bool, lease_until timestamptz,
           held_seconds float)
WHERE jobs.id = c.id AND jobs.id = ANY({planned_once("ids")})
RETURNING CASE WHEN c.moved THEN pg_notify('{CHANNEL}', c.id)::text END"""


@dataclass(frozen=True)
class Renewal:
    lease: Lease
    progress: Progress | None = None
    metrics: Metrics | None = None


@dataclass(frozen=True)
class Found:
    """A job that a worker asked about. The fields after `status` are None unless its row could be locked."""

    id: str
    attempt: int
    status: Status
    locked_attempt: int | None
    progress: dict[str, Any] | None
    metrics: dict[str, Any] | None
    webhook_events: list[str] | None
    event_is_due: bool | None


@dataclass(frozen=True)
class Change:
    """What `RENEW` writes to one job."""

    id: str
    progress: Progress
    metrics: Metrics | None
    moved: bool
    announce: bool
    lease_until: datetime | None = None
    """For a split job, when the first of its parts' leases runs out."""
    held_seconds: float = 0


def renew(tx: Tx, renewals: Sequence[Renewal], lease_seconds: float) -> list[Lease]:
    """Extend leases and write progress. Returns the leases that are gone.

    A job whose row is locked is left for next time, so that none holds up the rest.
    """
    of_parts = [renewal for renewal in renewals if renewal.lease.part is not None]
    if of_parts:
        parts.renew(tx, [(renewal.lease, renewal.progress, renewal.metrics) for renewal in of_parts], lease_seconds)
    by_lease = {renewal.lease: renewal for renewal in renewals}
    split_ids = {renewal.lease.job_id for renewal in of_parts}
    live: set[Lease] = set()
    changes = []
    for job in tx.all(Found, LOCK_RUNNING, ids=list({lease.job_id for lease in by_lease})):
        if job.status != "running":
            continue
        live.add(Lease(job.id, job.attempt))
        if renewal := by_lease.get(Lease(job.id, job.locked_attempt or 0)):
            changes.append(_change(job, renewal.progress, renewal.metrics))
        elif job.id in split_ids:
            found = parts.of(tx, job.id)
            held = {Lease(job.id, part.attempt, part.number) for part in found if part.attempt}
            live |= held
            if job.locked_attempt and held & by_lease.keys():
                changes.append(_rolled_up(job, found))
    tx.run(RENEW, lease=lease_seconds, changes=as_json(changes), ids=[change.id for change in changes])
    for change in changes:
        if change.announce:
            outbox.enqueue(tx, tx.one(JobRow, LOCK, job_id=change.id), "job.progress")
    return [lease for lease in by_lease if lease not in live]


def _rolled_up(job: Found, found: Sequence[Part]) -> Change:
    change = _change(job, roll_up.progress(found), roll_up.metrics(found, job.metrics))
    first_lapse = min(part.lease_until for part in found if part.lease_until)
    return replace(change, lease_until=first_lapse, held_seconds=roll_up.held_seconds(found))


def _change(job: Found, progress: Progress | None, metrics: Metrics | None) -> Change:
    before = Progress(**job.progress or {})
    after = roll_up.never_backwards(before, progress) if progress else before
    moved = after != before
    subscribed = "job.progress" in (job.webhook_events or [])
    announce = moved and subscribed and bool(job.event_is_due)
    return Change(job.id, after, metrics, moved, announce)
