"""What a worker holds while it renders a job, and the check that it still does."""

from dataclasses import dataclass

from farm.server.db import Row, Tx
from farm.spec.errors import LeaseLost


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int


def hold(tx: Tx, lease: Lease) -> Row:
    """Lock the job's row. This is the fence: every write by a worker starts here, so a late one changes nothing."""
    row = tx.first(
        "SELECT * FROM jobs WHERE id = %(job_id)s AND attempt = %(attempt)s AND status = 'running' FOR NO KEY UPDATE",
        **vars(lease),
    )
    if row is None:
        raise LeaseLost(f"Attempt {lease.attempt} of {lease.job_id} is over.")
    return row
