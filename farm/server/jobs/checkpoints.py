"""What a running attempt writes: its inputs, journal and segments. All of it is behind the lease's fence."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, ColumnElement, cast, func, literal

from farm.server.db import Tx, schema
from farm.server.db.schema import attempts, jobs
from farm.server.jobs import artifacts, job_row, outbox
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact
from farm.server.jobs.lease import Lease, hold
from farm.server.jobs.stored import stored
from farm.server.storage import ledger
from farm.spec.errors import NotFound
from farm.spec.request import JobRequest

CALLS_PER_PART = 2**32
PREVIEW_LINGER_SECONDS = 30
"""A client may just have been given the link to the preview that is replaced."""
MOST_REPAIRS = 20
"""How often a job's stored work may be found damaged. A bucket that spoils everything must not hold it for ever."""


def begin(tx: Tx, lease: Lease, request: JobRequest, model_fingerprint: str) -> list[Artifact]:
    """Record what is being rendered, and return what there is to start from. Work of other weights is dropped."""
    if hold(tx, lease).edition not in (None, model_fingerprint):
        artifacts.drop(tx, lease.job_id, ["journal", *SEGMENT_ROLES])
    _update_job(tx, lease, request=cast(literal(stored(request)), schema.JSON), edition=model_fingerprint)
    return artifacts.of(tx, lease.job_id, ["input", "journal", *SEGMENT_ROLES])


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
        job_row.notify(tx, lease.job_id)


def rewind(tx: Tx, lease: Lease, part: int) -> None:
    """Drop the work from a part on. The checkpoint goes back too, so that rendering it again counts as progress."""
    job = hold(tx, lease)
    if not artifacts.drop(tx, lease.job_id, ["journal", *SEGMENT_ROLES], from_part=part):
        return
    if job.repairs >= MOST_REPAIRS:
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
    job_row.notify(tx, lease.job_id)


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
    job_row.notify(tx, lease.job_id)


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
