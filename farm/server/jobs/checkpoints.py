"""What a running attempt writes: its inputs, journal and segments. All of it is behind the lease's fence."""

from collections.abc import Collection, Sequence

from sqlalchemy import BigInteger, ColumnElement, cast, func, literal

from farm.server.db import Tx, schema
from farm.server.db.schema import attempts, jobs
from farm.server.jobs import artifacts, job_row, parts, split, stream
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact, Role
from farm.server.jobs.job_row import JobRow
from farm.server.jobs.lease import Lease, hold
from farm.server.jobs.stored import stored
from farm.server.storage import ledger
from farm.spec.errors import NotFound
from farm.spec.request import JobRequest

WORK_ROLES: list[Role] = ["journal", *SEGMENT_ROLES]
CALLS_PER_WINDOW = 2**32
ALL_WINDOWS = range(2**31 - 1)
PREVIEW_LINGER_SECONDS = 30
"""A client may just have been given the link to the preview that is replaced."""
MOST_REPAIRS = 20
"""How often a job's stored work may be found damaged. A bucket that spoils everything must not hold it for ever."""


def begin(tx: Tx, lease: Lease, request: JobRequest, model_fingerprint: str, share: float = 1) -> list[Artifact]:
    """Record what is being rendered, and return what there is to start from. Work of other weights is dropped.

    `share` is how much of the job's work the attempt's part is.
    """
    job = hold(tx, lease)
    if job.edition not in (None, model_fingerprint):
        artifacts.drop(tx, job.id, WORK_ROLES)
        _stop_other_parts(tx, job, lease)
    if lease.part is not None:
        parts.change(tx, job.id, lease.part, share=share)
    job_row.change(tx, job.id, request=cast(literal(stored(request)), schema.JSON), edition=model_fingerprint)
    return artifacts.of(tx, job.id, ["input", *WORK_ROLES])


def held(tx: Tx, lease: Lease, roles: list[Role]) -> list[Artifact]:
    """What the job has now, from all of its parts."""
    return artifacts.of(tx, hold(tx, lease).id, roles)


def offered_by(tx: Tx, lease: Lease, job_id: str, fingerprints: Collection[str]) -> list[Artifact]:
    """What the job that this one reuses has of windows with these fingerprints. Its owner was checked at submission."""
    hold(tx, lease)
    wanted = set(fingerprints)
    return [found for found in artifacts.of(tx, job_id, SEGMENT_ROLES) if found.facts.get("fingerprint") in wanted]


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
    """Store a finished window. Every carry stays, so that the job can go on from any window if a later one is lost."""
    job = hold(tx, lease)
    window = segment[0].part
    if artifacts.of(tx, job.id, SEGMENT_ROLES, window):
        return  # an earlier try committed, and only its reply was lost
    artifacts.drop(tx, job.id, ["journal"], windows=range(window, window + 1))
    # Reused windows are stored first, wherever they are. They must not hide the progress of those before them.
    _advance(tx, lease, segment, _checkpoint(0 if segment[0].facts.get("reused") else window + 1))
    roles = {artifact.role for artifact in segment}
    if "stream" in roles:
        stream.announce(tx, job)
    elif "unlisted" in roles:
        stream.list_next(tx, job)


def rewind(tx: Tx, lease: Lease, windows: range, part: int | None) -> None:
    """Drop some windows, and have their part rendered again. It may be another than the attempt's own, if it is done.

    The checkpoint goes back too, so that rendering them again counts as progress.
    """
    job = hold(tx, lease)
    has_dropped = artifacts.drop(tx, job.id, WORK_ROLES, windows=windows)
    if not has_dropped and part == lease.part:
        return
    if job.repairs >= MOST_REPAIRS:
        message = f"The bucket has lost or damaged this job's work {MOST_REPAIRS + 1} times."
        raise NotFound(f"{message} Check the object store, and retry the job.")
    stream.unlist_from(tx, job, windows.start)
    checkpoint = _checkpoint(windows.start)
    if part == lease.part:
        this_attempt = attempts.update().where(attempts.c.job_id == job.id, attempts.c.number == lease.attempt)
        tx.run(this_attempt.values(checkpoint_before=func.least(attempts.c.checkpoint_before, checkpoint)))
    job_row.change(tx, job.id, repairs=jobs.c.repairs + 1, checkpoint=func.least(jobs.c.checkpoint, checkpoint))
    if part is not None:
        parts.change(tx, job.id, part, done=False, checkpoint=func.least(schema.parts.c.checkpoint, checkpoint))
        split.settle(tx, job)
    job_row.notify(tx, job.id)


def keep_input(tx: Tx, lease: Lease, fetched: Artifact, *, changed: bool) -> None:
    """Keep what an input's URL gave. If that has `changed` since the job last had it, the job's work is useless."""
    job = hold(tx, lease)
    artifacts.drop(tx, job.id, ["input"], position=fetched.position)
    artifacts.add(tx, job.id, [fetched])
    if lease.part is not None:
        split.settle(tx, job)  # the other parts may have waited for this
    if changed:
        rewind(tx, lease, ALL_WINDOWS, lease.part)
        _stop_other_parts(tx, job, lease)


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


def _stop_other_parts(tx: Tx, job: JobRow, lease: Lease) -> None:
    """Once the job's work is dropped, no part that has begun may add to it.

    The job then has one part, or two workers with different weights would drop each other's work for ever.
    """
    if job.held_parts and any(part.share and part.number != lease.part for part in parts.of(tx, job.id)):
        split.unsplit(tx, job)


def _checkpoint(window: int, call: int = 0) -> ColumnElement[int]:
    """A place in a job's work, as one number."""
    return literal(window * CALLS_PER_WINDOW + call, BigInteger)


def _advance(tx: Tx, lease: Lease, work: Sequence[Artifact], checkpoint: ColumnElement[int]) -> None:
    """Add stored work. The checkpoint is a high-water mark, so that redoing old work doesn't count as progress."""
    artifacts.add(tx, lease.job_id, work)
    ledger.hand_over(tx, (artifact.key for artifact in work))
    if lease.part is None:
        job_row.change(tx, lease.job_id, checkpoint=func.greatest(jobs.c.checkpoint, checkpoint))
    else:
        parts.change(tx, lease.job_id, lease.part, checkpoint=func.greatest(schema.parts.c.checkpoint, checkpoint))
