"""What a running attempt writes: its progress, inputs, journal and segments. All of it is behind the lease's fence."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import BigInteger, ColumnElement, func, literal

from farm.server.db import ByIndex, Row, Tx, as_json, planned_once, schema
from farm.server.db.schema import attempts, jobs
from farm.server.jobs import artifacts, records
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact
from farm.server.jobs.lease import Lease, hold
from farm.server.jobs.stored import stored
from farm.server.storage import ledger
from farm.server.webhooks import outbox
from farm.spec.errors import NotFound
from farm.spec.job import Metrics, Progress
from farm.spec.request import JobRequest

PROGRESS_EVENT_SECONDS = 2
CALLS_PER_PART = 2**32
PREVIEW_LINGER_SECONDS = 30
"""A client may just have been given the link to the preview that is replaced."""
MOST_REPAIRS = 20
"""How often a job's stored work may be found damaged. A bucket that spoils everything must not hold it for ever."""

LOCK_RUNNING = ByIndex(f"""
SELECT j.id, j.attempt, j.status, held.* FROM unnest({planned_once("ids")}) wanted,
LATERAL (SELECT id, attempt, status FROM jobs WHERE id = wanted LIMIT 1) j LEFT JOIN LATERAL (
    SELECT attempt AS current, progress, account_id, json_build_object('webhook', request->'webhook') AS request,
           coalesce(announced_at < now() - make_interval(secs => %(gap)s), true) AS due
    FROM jobs WHERE id = j.id AND lease_until IS NOT NULL FOR NO KEY UPDATE SKIP LOCKED) held ON true""")
RENEW = f"""
UPDATE jobs SET lease_until = now() + make_interval(secs => %(lease)s), progress = c.progress,
                metrics = coalesce(c.metrics, jobs.metrics),
                announced_at = CASE WHEN c.announce THEN now() ELSE announced_at END
FROM json_to_recordset(%(changes)s) AS c (id text, progress jsonb, metrics jsonb, moved bool, announce bool)
WHERE jobs.id = c.id AND jobs.id = ANY({planned_once("ids")})
RETURNING CASE WHEN c.moved THEN pg_notify(%(channel)s, c.id)::text END"""


@dataclass(frozen=True)
class Renewal:
    lease: Lease
    progress: Progress | None = None
    metrics: Metrics | None = None


def begin(tx: Tx, lease: Lease, request: JobRequest, model_fingerprint: str) -> list[Artifact]:
    """Record what is being rendered, and return what there is to start from. Work of other weights is dropped."""
    if hold(tx, lease)["edition"] not in (None, model_fingerprint):
        artifacts.drop(tx, lease.job_id, ["journal", *SEGMENT_ROLES])
    tx.run(
        "UPDATE jobs SET request = %(request)s, edition = %(edition)s WHERE id = %(id)s",
        id=lease.job_id,
        request=stored(request),
        edition=model_fingerprint,
    )
    return artifacts.of(tx, lease.job_id, ["input", "journal", *SEGMENT_ROLES])


def renew(tx: Tx, renewals: Sequence[Renewal], lease_seconds: float) -> list[Lease]:
    """Extend leases and write progress. Returns the leases that are gone.

    A job whose row is locked is left for next time, so that none holds up the rest.
    """
    ids = [renewal.lease.job_id for renewal in renewals]
    rows = tx.all(dict, LOCK_RUNNING, ids=ids, gap=PROGRESS_EVENT_SECONDS)
    locked = {Lease(row["id"], row["current"]): row for row in rows if row["current"]}
    changes = [_change(locked[renewal.lease], renewal) for renewal in renewals if renewal.lease in locked]
    tx.run(
        RENEW,
        lease=lease_seconds,
        changes=as_json(changes),
        ids=[change["id"] for change in changes],
        channel=records.CHANNEL,
    )
    announced = {change["id"] for change in changes if change["announce"]}
    for job in locked.values():
        if job["id"] in announced:
            outbox.enqueue(tx, job, "job.progress")
    running = {Lease(row["id"], row["attempt"]) for row in rows if row["status"] == "running"}
    return [renewal.lease for renewal in renewals if renewal.lease not in running]


def _change(job: Row, renewal: Renewal) -> Row:
    """What `RENEW` writes to one job."""
    before = Progress(**job["progress"])
    after = _never_backwards(before, renewal.progress) if renewal.progress else before
    moved = after != before
    webhook = job["request"]["webhook"]
    subscribed = bool(webhook) and "job.progress" in webhook["events"]
    return {
        "id": job["id"],
        "progress": after,
        "metrics": renewal.metrics,
        "moved": moved,
        "announce": moved and subscribed and job["due"],
    }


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


def commit_chunk(tx: Tx, lease: Lease, chunk: Artifact, calls: int) -> None:
    """Store a chunk of the journal. It supersedes whatever the journal held from its first call on."""
    hold(tx, lease)
    table = schema.artifacts
    superseded = table.delete().where(
        table.c.job_id == lease.job_id,
        table.c.role == "journal",
        table.c.part == chunk.part,
        table.c.position >= chunk.position,
    )
    tx.run(superseded)
    _advance(tx, lease, [chunk], _checkpoint(chunk.part, chunk.position + calls))


def commit_segment(tx: Tx, lease: Lease, segment: Sequence[Artifact]) -> None:
    """Store a finished part. Every carry stays, so that the job can go on from any window if a later one is lost."""
    job = hold(tx, lease)
    part = segment[0].part
    if artifacts.of(tx, lease.job_id, SEGMENT_ROLES, part):
        return  # an earlier try committed, and only its reply was lost
    artifacts.drop(tx, lease.job_id, ["journal"])
    _advance(tx, lease, segment, _checkpoint(part + 1))
    if any(artifact.role == "stream" for artifact in segment):
        outbox.enqueue(tx, job, "job.segment")
        records.notify(tx, lease.job_id)


def rewind(tx: Tx, lease: Lease, part: int) -> None:
    """Drop the work from a part on. The checkpoint goes back too, so that rendering it again counts as progress."""
    job = hold(tx, lease)
    if not artifacts.drop(tx, lease.job_id, ["journal", *SEGMENT_ROLES], from_part=part):
        return
    if job["repairs"] >= MOST_REPAIRS:
        message = f"The bucket has lost or damaged this job's work {MOST_REPAIRS + 1} times."
        raise NotFound(f"{message} Check the object store, and retry the job.")
    checkpoint = _checkpoint(part)
    _update_job(
        tx,
        lease,
        repairs=jobs.c.repairs + 1,
        checkpoint=func.least(jobs.c.checkpoint, checkpoint),
    )
    this_attempt = attempts.update().where(
        attempts.c.job_id == lease.job_id,
        attempts.c.number == lease.attempt,
    )
    tx.run(this_attempt.values(checkpoint_before=func.least(attempts.c.checkpoint_before, checkpoint)))
    records.notify(tx, lease.job_id)


def keep_input(tx: Tx, lease: Lease, fetched: Artifact, *, changed: bool) -> None:
    """Keep what an input's URL gave. If that has `changed` since the job last had it, the job's work is useless."""
    hold(tx, lease)
    artifacts.drop(tx, lease.job_id, ["input"], position=fetched.position)
    artifacts.add(tx, lease.job_id, [fetched])
    if changed:
        rewind(tx, lease, 0)


def forget_input(tx: Tx, lease: Lease, position: int) -> None:
    """Let a retry fetch a URL again, unless windows were already made from what it gave."""
    hold(tx, lease)
    if not artifacts.of(tx, lease.job_id, SEGMENT_ROLES):
        artifacts.drop(tx, lease.job_id, ["input"], position=position)


def replace_preview(tx: Tx, lease: Lease, preview: Artifact) -> None:
    hold(tx, lease)
    earlier = artifacts.of(tx, lease.job_id, ["preview"])
    artifacts.drop(tx, lease.job_id, ["preview"])
    for old in earlier:
        ledger.postpone(tx, old.key, PREVIEW_LINGER_SECONDS)
    artifacts.add(tx, lease.job_id, [preview])
    records.notify(tx, lease.job_id)


def _checkpoint(part: int, call: int = 0) -> ColumnElement[int]:
    """A place in a job's work, as one number."""
    return literal(part * CALLS_PER_PART + call, BigInteger)


def _advance(tx: Tx, lease: Lease, work: Sequence[Artifact], checkpoint: ColumnElement[int]) -> None:
    """Add stored work. The checkpoint is a high-water mark, so that redoing old work doesn't count as progress."""
    artifacts.add(tx, lease.job_id, work)
    ledger.hand_over(tx, (artifact.key for artifact in work))
    _update_job(tx, lease, checkpoint=func.greatest(jobs.c.checkpoint, checkpoint))


def _update_job(tx: Tx, lease: Lease, **values: object) -> None:
    tx.run(jobs.update().where(jobs.c.id == lease.job_id).values(**values))
