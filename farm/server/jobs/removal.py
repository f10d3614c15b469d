"""Deleting jobs. Their objects and the files that they brought go at the next sweep, unless others hold them."""

from collections.abc import Iterable

from farm.server.db import ByIndex, Tx
from farm.server.db.schema import jobs
from farm.server.jobs import batches, job_row, transitions

DELETE_EXPIRED = ByIndex("""
DELETE FROM jobs WHERE id IN (
    SELECT id FROM jobs WHERE expires_at <= now() LIMIT %(most)s FOR UPDATE SKIP LOCKED)
RETURNING batch_id""")


def delete(tx: Tx, account_id: int, job_id: str) -> bool:
    """Delete a job, cancelling it first if it hasn't ended. Returns whether a worker had it."""
    was_running = transitions.cancel(tx, account_id, job_id)
    batch_ids = tx.all(str, jobs.delete().where(jobs.c.id == job_id).returning(jobs.c.batch_id))
    _forget_batches(tx, batch_ids)
    job_row.notify(tx, job_id)
    return was_running


def delete_expired(tx: Tx) -> bool:
    """Delete some jobs whose retention is over. Returns whether more may be waiting."""
    batch_ids = tx.all(str, DELETE_EXPIRED, most=transitions.SWEEP_ROWS)
    _forget_batches(tx, batch_ids)
    return len(batch_ids) == transitions.SWEEP_ROWS


def _forget_batches(tx: Tx, batch_ids: Iterable[str | None]) -> None:
    """Given the batch of each deleted job, forget those that are now empty."""
    if ids := {batch_id for batch_id in batch_ids if batch_id}:
        batches.forget_emptied(tx, ids)
