"""What a worker holds while it renders a job, and the check that it still does."""

from dataclasses import dataclass

from sqlalchemy import bindparam

from farm.server.db import Tx
from farm.server.db.schema import jobs
from farm.server.jobs.job_row import LOCK, JobRow
from farm.spec.errors import LeaseLost

# Only a running job has a lease. Asked by its status, the planner might scan the index of running jobs.
HOLD = LOCK.where(jobs.c.attempt == bindparam("attempt"), jobs.c.lease_until.is_not(None))


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int


def hold(tx: Tx, lease: Lease) -> JobRow:
    """Lock the job's row. This is the fence: every write by a worker starts here, so a late one changes nothing."""
    job = tx.first(JobRow, HOLD, job_id=lease.job_id, attempt=lease.attempt)
    if job is None:
        raise LeaseLost(f"Attempt {lease.attempt} of {lease.job_id} is over.")
    return job
