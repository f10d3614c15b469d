"""Ending the caller's jobs, and telling the workers and the keeper."""

from farm.server.jobs import removal, transitions
from farm_api.context import caller, farm


def announce_cancel(*, was_running: bool) -> None:
    if was_running:
        farm().bus.recheck_leases()
    farm().bus.webhooks_due()


def cancel(job_id: str) -> None:
    with farm().db.begin() as tx:
        was_running = transitions.cancel(tx, caller().account_id, job_id)
    announce_cancel(was_running=was_running)


def delete(job_id: str) -> None:
    """Delete a job, cancelling it first if need be."""
    with farm().db.begin() as tx:
        was_running = removal.delete(tx, caller().account_id, job_id)
    announce_cancel(was_running=was_running)
