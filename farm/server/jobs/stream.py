"""Keeps a job's HLS stream in order, though its shots end in any.

A segment of a job with cuts is stored as `unlisted`, and becomes `stream` once all that come before it have.
"""

from sqlalchemy import Update, func, select, update

from farm.server.db import Tx
from farm.server.db.schema import artifacts as table
from farm.server.jobs import artifacts, job_row, outbox
from farm.server.jobs.artifacts import Role
from farm.server.jobs.job_row import JobRow


def announce(tx: Tx, job: JobRow) -> None:
    """Tell that a locked job's stream has one more segment."""
    outbox.enqueue(tx, job, "job.segment")
    job_row.notify(tx, job.id)


def list_next(tx: Tx, job: JobRow) -> None:
    """Add to a locked job's stream the segments that now follow on from it."""
    waiting = {segment.facts["place"]: segment for segment in artifacts.of(tx, job.id, ["unlisted"])}
    listed = tx.one(int, select(func.count()).where(table.c.job_id == job.id, table.c.role == "stream"))
    while segment := waiting.get(listed):
        tx.run(_change_role(job.id, "unlisted", "stream").where(table.c.part == segment.part))
        announce(tx, job)
        listed += 1


def unlist_from(tx: Tx, job: JobRow, window: int) -> None:
    """Take the later shots off a locked job's stream, until the windows that were dropped before them are back."""
    if tx.run(_change_role(job.id, "stream", "unlisted").where(table.c.part >= window)):
        list_next(tx, job)  # those windows may have had no frame to show


def _change_role(job_id: str, old: Role, new: Role) -> Update:
    return update(table).where(table.c.job_id == job_id, table.c.role == old).values(role=new)
