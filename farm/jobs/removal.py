"""Deleting finished jobs. Their objects go at the keeper's next sweep, unless another job holds them."""

from farm.db import Tx
from farm.jobs import records, transitions


def delete(tx: Tx, account_id: int, job_id: str) -> bool:
    """A job that hasn't ended is cancelled first. Returns whether a worker had it."""
    was_running = transitions.cancel(tx, account_id, job_id)
    tx.run("DELETE FROM jobs WHERE id = %(id)s", id=job_id)
    records.notify(tx, job_id)
    return was_running


def delete_expired(tx: Tx) -> bool:
    """Returns whether more may be waiting."""
    count = tx.run(
        """DELETE FROM jobs WHERE id IN
           (SELECT id FROM jobs WHERE expires_at <= now() LIMIT %(most)s FOR UPDATE SKIP LOCKED)""",
        most=transitions.SWEEP_ROWS,
    )
    return count == transitions.SWEEP_ROWS
