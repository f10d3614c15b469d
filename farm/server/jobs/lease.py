"""What a worker holds while it renders a job, and the check that it still does."""

from dataclasses import dataclass

from sqlalchemy import bindparam, select

from farm.server.db import Tx
from farm.server.db.schema import jobs, parts
from farm.server.jobs.job_row import LOCK, JobRow
from farm.spec.errors import LeaseLost

# Only a running job has a lease. Asked by its status, the planner might scan the index of running jobs.
HOLD = LOCK.where(jobs.c.lease_until.is_not(None))
HOLDER = select(parts.c.attempt).where(parts.c.job_id == bindparam("job_id"), parts.c.number == bindparam("part"))


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    part: int | None = None
    """None for the whole job."""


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
