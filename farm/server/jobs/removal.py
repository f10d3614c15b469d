"""Deleting finished jobs. Their objects go at the keeper's next sweep, unless another job holds them."""

from farm.server.db import Row, Tx
from farm.server.jobs import batches, records, transitions


def delete(tx: Tx, account_id: int, job_id: str) -> bool:
    """A job that hasn't ended is cancelled first. Returns whether a worker had it."""
    was_running = transitions.cancel(tx, account_id, job_id)
    _forget_batches(tx, tx.all("DELETE FROM jobs WHERE id = %(id)s RETURNING batch_id", id=job_id))
    records.notify(tx, job_id)
    return was_running


def delete_expired(tx: Tx) -> bool:
    """Returns whether more may be waiting."""
    gone = tx.all(
        """DELETE FROM jobs WHERE id IN
           (SELECT id FROM jobs WHERE expires_at <= now() LIMIT %(most)s FOR UPDATE SKIP LOCKED) RETURNING batch_id""",
        most=transitions.SWEEP_ROWS,
    )
    _forget_batches(tx, gone)
    return len(gone) == transitions.SWEEP_ROWS


def _forget_batches(tx: Tx, gone: list[Row]) -> None:
    if ids := {job["batch_id"] for job in gone} - {None}:
        batches.forget_emptied(tx, ids)
