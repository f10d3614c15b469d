"""A job of several parts is running while any of them is held, and queued while none is.

Every part's attempt but the last ends in `finish_part`. The last assembles the outputs. That, and every other way for
an attempt or the job to end, is in `transitions`.
"""

from sqlalchemy import func, insert, select, update

from farm.server.db import Tx
from farm.server.db.schema import attempts, jobs
from farm.server.fleet import usage, workers
from farm.server.jobs import artifacts, job_row, outbox, parts, roll_up
from farm.server.jobs.job_row import QUEUED_PROGRESS, JobRow
from farm.server.jobs.lease import Lease, close_attempt, hold
from farm.spec.job import Metrics, Progress
from farm.spec.plan import MOST_PARTS, Plan
from farm.spec.request import JobRequest, sources_in

UNSPLIT = "The job started again, on one worker."
PARTS_PER_WORKER = 2
LEAST_PARTS = 4
"""For a job that is divided. Each part fetches the whole source, so there are few, but enough for late workers."""
LEAST_FADED_WINDOWS = 3
"""In a part that renders one more to fade in from."""


def start_parts(tx: Tx, job: JobRow, worker: str, lease_seconds: float, most: int) -> list[Lease]:
    """Open attempts on the first parts that wait, of a split job whose row the caller has locked."""
    if job.status == "running" and not job.held_parts:  # a worker of an earlier release took all of it
        job_row.change(tx, job.id, spare_parts=0)
        return []
    found = parts.of(tx, job.id) or parts.create(tx, job.id, job.parts)
    if _lacks_url_copies(tx, job):
        most = min(most, 1)
    leases = []
    waiting = [part for part in found if part.waits]
    for attempt, part in enumerate(waiting[:most], start=job.attempt + 1):
        lease = Lease(job.id, attempt, part.number)
        leases.append(lease)
        parts.give(tx, lease, worker, lease_seconds)
        opened = {"number": attempt, "part": part.number, "worker": worker, "checkpoint_before": part.checkpoint}
        tx.run(insert(attempts).values(job_id=job.id, **opened))
    started_at = func.coalesce(jobs.c.started_at, func.clock_timestamp())
    settle(tx, job, attempt=job.attempt + len(leases), started_at=started_at)
    if job.attempt == 0:
        outbox.enqueue(tx, job, "job.started")
    return leases


def divide(tx: Tx, lease: Lease, request: JobRequest, plan: Plan) -> int:
    """Split a job whose length was unknown until this attempt measured its source. Returns how many parts it has.

    The attempt then holds the first. The others wait for `open_parts`, by when its worker renews the part's lease.
    """
    job = hold(tx, lease)
    if job.parts > 1:  # an earlier try committed, and only its reply was lost
        return job.parts
    may_have_been_unsplit = job.attempt > 1 and job.edition is not None
    count = min(_useful_parts(tx, plan), request.gpus or MOST_PARTS, MOST_PARTS)
    if may_have_been_unsplit or count == 1:
        return 1
    this_attempt = update(attempts).where(attempts.c.job_id == job.id, attempts.c.number == lease.attempt)
    worker = tx.one(str, this_attempt.values(part=0).returning(attempts.c.worker))
    lease_until = select(jobs.c.lease_until).where(jobs.c.id == job.id).scalar_subquery()
    parts.create(tx, job.id, count)
    parts.change(tx, job.id, 0, attempt=lease.attempt, worker=worker, lease_until=lease_until)
    job_row.change(tx, job.id, parts=count, held_parts=1)
    return count


def _useful_parts(tx: Tx, plan: Plan) -> int:
    """How many parts the fleet could use. Dividing a shot costs a window, so that is done only for idle workers."""
    fleet = workers.taking(tx)
    at_cuts = min(len(plan.shots), max(LEAST_PARTS, PARTS_PER_WORKER * fleet))
    if not plan.cross_fades:
        return at_cuts
    at_hand = min(fleet, 1 + workers.states(tx).get("idle", 0))
    return max(at_cuts, min(at_hand, plan.total_windows // LEAST_FADED_WINDOWS))


def open_parts(tx: Tx, lease: Lease) -> None:
    """Let other attempts take the rest of a job that was just divided."""
    settle(tx, hold(tx, lease))


def finish_part(tx: Tx, lease: Lease, metrics: Metrics) -> bool:
    """Record that a part is rendered and stored. Returns whether it is the last: its attempt then stays open."""
    job = hold(tx, lease)
    parts.change(tx, job.id, lease.part, metrics=metrics.model_dump())
    if all(part.done or part.number == lease.part for part in parts.of(tx, job.id)):
        return True
    close_attempt(tx, lease, "succeeded", None)
    release(tx, job, lease.part)
    parts.change(tx, job.id, lease.part, done=True)
    settle(tx, job)
    return False


def unsplit(tx: Tx, job: JobRow) -> None:
    """End a locked job's attempts at no cost to it, and queue it as one part."""
    still_open = update(attempts).where(attempts.c.job_id == job.id, attempts.c.finished_at.is_(None))
    tx.run(still_open.values(finished_at=func.now(), outcome="released", cause=UNSPLIT))
    release(tx, job)
    parts.forget(tx, job.id)
    job_row.change(tx, job.id, parts=1, held_parts=0, spare_parts=0, **job_row.as_queued())
    job_row.notify(tx, job.id)


def settle(tx: Tx, job: JobRow, **more: object) -> None:
    """Make a locked, split job's row say what its parts' rows do. `more` are other columns to write."""
    found = parts.of(tx, job.id)
    leases_until = [part.lease_until for part in found if part.lease_until]
    waiting = sum(part.waits for part in found)
    progress = roll_up.never_backwards(Progress(**job.progress), roll_up.progress(found)).model_dump()
    columns: dict[str, object] = {
        "held_parts": len(leases_until),
        "held_seconds": roll_up.held_seconds(found),
        "metrics": roll_up.metrics(found, job.metrics).model_dump(),
    }
    if leases_until:
        columns |= {"status": "running", "lease_until": min(leases_until), "progress": progress}
        columns["spare_parts"] = 0 if _lacks_url_copies(tx, job) else waiting
    else:
        columns |= job_row.as_queued() | {"progress": progress | QUEUED_PROGRESS, "spare_parts": waiting - 1}
    job_row.change(tx, job.id, **columns, **more)
    job_row.notify(tx, job.id)


def release(tx: Tx, job: JobRow, part: int | None = None) -> None:
    """Take a part, or all of them, from attempts that are ending, and charge what those used."""
    used = parts.release(tx, job.id, part)
    usage.charge(tx, job.account_id, job.model, used, succeeded=False)
    job_row.change(tx, job.id, gpu_seconds=jobs.c.gpu_seconds + used)


def _lacks_url_copies(tx: Tx, job: JobRow) -> bool:
    """Whether any of the job's URLs has yet to be stored. Until then one part runs: a URL may answer only once."""
    urls = {name for name, source in sources_in(job.request).items() if source.startswith("http")}
    return bool(urls and urls - {copy.facts["name"] for copy in artifacts.of(tx, job.id, ["input"])})
