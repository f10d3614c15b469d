"""Renewing a worker's leases, and writing its jobs' progress with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from farm.server.db import ByIndex, Tx, as_json, planned_once
from farm.server.jobs import outbox
from farm.server.jobs.job_row import CHANNEL
from farm.server.jobs.lease import Lease, hold
from farm.spec.job import Metrics, Progress, Status

PROGRESS_EVENT_SECONDS = 2

LOCK_RUNNING = ByIndex(f"""
SELECT j.id, j.attempt, j.status, locked.* FROM unnest({planned_once("ids")}) wanted,
LATERAL (SELECT id, attempt, status FROM jobs WHERE id = wanted LIMIT 1) j LEFT JOIN LATERAL (
    SELECT attempt AS locked_attempt, progress, request->'webhook'->'events' AS webhook_events,
           coalesce(announced_at < now() - interval '{PROGRESS_EVENT_SECONDS} s', true) AS event_is_due
    FROM jobs WHERE id = j.id AND lease_until IS NOT NULL FOR NO KEY UPDATE SKIP LOCKED) locked ON true""")
RENEW = f"""
UPDATE jobs SET lease_until = now() + make_interval(secs => %(lease)s), progress = c.progress,
                metrics = coalesce(c.metrics, jobs.metrics),
                announced_at = CASE WHEN c.announce THEN now() ELSE announced_at END
FROM json_to_recordset(%(changes)s) AS c (id text, progress jsonb, metrics jsonb, moved bool, announce bool)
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


def renew(tx: Tx, renewals: Sequence[Renewal], lease_seconds: float) -> list[Lease]:
    """Extend leases and write progress. Returns the leases that are gone.

    A job whose row is locked is left for next time, so that none holds up the rest.
    """
    found = tx.all(Found, LOCK_RUNNING, ids=[renewal.lease.job_id for renewal in renewals])
    locked = {Lease(job.id, job.locked_attempt): job for job in found if job.locked_attempt}
    changes = {
        renewal.lease: _change(locked[renewal.lease], renewal) for renewal in renewals if renewal.lease in locked
    }
    job_ids = [lease.job_id for lease in changes]
    tx.run(RENEW, lease=lease_seconds, changes=as_json(list(changes.values())), ids=job_ids)
    for lease, change in changes.items():
        if change.announce:
            outbox.enqueue(tx, hold(tx, lease), "job.progress")
    running = {Lease(job.id, job.attempt) for job in found if job.status == "running"}
    return [renewal.lease for renewal in renewals if renewal.lease not in running]


def _change(job: Found, renewal: Renewal) -> Change:
    before = Progress(**job.progress or {})
    after = _never_backwards(before, renewal.progress) if renewal.progress else before
    moved = after != before
    subscribed = "job.progress" in (job.webhook_events or [])
    return Change(job.id, after, renewal.metrics, moved, announce=moved and subscribed and bool(job.event_is_due))


def _never_backwards(before: Progress, now: Progress) -> Progress:
    """While a resumed or slowed job catches up with what was last shown, the figures stand still."""
    etas = [eta for eta in (before.eta_seconds, now.eta_seconds) if eta is not None]
    return Progress(
        fraction=max(before.fraction, now.fraction),
        stage=now.stage,
        step=max(before.step, now.step),
        total_steps=now.total_steps or before.total_steps,
        eta_seconds=min(etas, default=None),
    )
