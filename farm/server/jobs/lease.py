"""What a worker holds while it renders a job, the check that it still does, and its end."""

from dataclasses import dataclass

from sqlalchemy import bindparam, func, select, update

from farm.server.db import Tx
from farm.server.db.schema import attempts, jobs, parts
from farm.server.jobs.job_row import LOCK, JobRow
from farm.spec.errors import LeaseLost
from farm.spec.job import Outcome

# Only a running job has a lease. Asked by its status, the planner might scan the index of running jobs.
HOLD = LOCK.where(jobs.c.lease_until.is_not(None))
HOLDER = select(parts.c.attempt).where(parts.c.job_id == bindparam("job_id"), parts.c.number == bindparam("part"))


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    part: int | None = None
    """None for the whole job."""


@dataclass(frozen=True)
class ClosedAttempt:
    worker: str
    checkpoint_before: int


def hold(tx: Tx, lease: Lease) -> JobRow:
    """Lock the job's row. This is the fence: every write by a worker starts here, so a late one changes nothing."""
    job = tx.first(JobRow, HOLD, job_id=lease.job_id)
    if job is None or _holder(tx, job, lease.part) != lease.attempt:
        raise LeaseLost(f"Attempt {lease.attempt} of {lease.job_id} is over.")
    return job


def _holder(tx: Tx, job: JobRow, part: int | None) -> int | None:
    """The attempt that has a running job, or a part of it."""
    if part is None:
        return job.attempt
    # A second statement, so that it sees what was committed while the first waited for the lock.
    return tx.first(int, HOLDER, job_id=job.id, part=part)


def close_attempt(tx: Tx, lease: Lease, outcome: Outcome, cause: str | None) -> ClosedAttempt:
    """Record how an attempt ended. The caller has passed `hold`, and goes on to change the job."""
    return tx.one(
        ClosedAttempt,
        update(attempts)
        .where(attempts.c.job_id == lease.job_id, attempts.c.number == lease.attempt)
        .values(finished_at=func.now(), outcome=outcome, cause=cause)
        .returning(attempts.c.worker, attempts.c.checkpoint_before),
    )
