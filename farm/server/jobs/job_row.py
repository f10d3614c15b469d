"""A row of `jobs`, as the code that changes a job reads it, and the ways to lock one."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from sqlalchemy import bindparam, literal, select

from farm.server.db import Tx
from farm.server.db.schema import JSONB, jobs
from farm.server.fleet.usage import OPEN_SECONDS
from farm.spec.errors import NotFound
from farm.spec.job import Status

CHANNEL = "farm_jobs"
"""A job's id is sent here by NOTIFY whenever the job changes."""
QUEUED_PROGRESS = {"stage": "queued", "eta_seconds": None}


@dataclass(frozen=True)
class JobRow:
    """The fields are columns of `schema.jobs`, which says what each means. One that is added here is selected."""

    id: str
    seq: int
    account_id: int
    request_id: str | None
    model: str
    request: dict[str, Any]
    priority: int
    shape: str
    work: float
    needs_mb: int
    status: Status
    finished_at: datetime | None
    progress: dict[str, Any]
    metrics: dict[str, Any] | None
    attempt: int
    edition: str | None
    checkpoint: int
    crashes: int
    losses: int
    repairs: int
    thrift: int
    parts: int
    held_parts: int
    excused_attempt: int

    @property
    def attempt_gpu_seconds(self) -> float:
        """Used by its open attempt, as of the last renewal. Attempts at parts are counted in the parts' rows."""
        if self.status != "running" or self.held_parts or self.metrics is None:
            return 0
        return float(self.metrics.get("gpu_seconds", 0))


COLUMNS = ", ".join(field.name for field in fields(JobRow))
"""For statements in SQL."""
GPU_SECONDS = f"(j.gpu_seconds + {OPEN_SECONDS})"
"""The whole cost of the job `j` so far, as SQL."""
LOCK = (
    select(*(jobs.c[field.name] for field in fields(JobRow)))
    .where(jobs.c.id == bindparam("job_id"))
    .with_for_update(key_share=True)  # FOR NO KEY UPDATE
)
LOCK_OWN = LOCK.where(jobs.c.account_id + 0 == bindparam("account_id"))  # `+ 0` keeps the planner to the id's index


def lock(tx: Tx, account_id: int, job_id: str) -> JobRow:
    """Lock one of an account's jobs until the transaction ends."""
    job = tx.first(JobRow, LOCK_OWN, job_id=job_id, account_id=account_id)
    if job is None:
        raise NotFound("There is no such job.")
    return job


def change(tx: Tx, job_id: str, **columns: object) -> None:
    """Write to a job's row, which the caller has locked."""
    tx.run(jobs.update().where(jobs.c.id == job_id).values(**columns))


def as_queued() -> dict[str, object]:
    """The columns of a job that goes back to the queue."""
    progress = jobs.c.progress.concat(literal(QUEUED_PROGRESS, JSONB))
    return {"status": "queued", "lease_until": None, "progress": progress}


def notify(tx: Tx, job_id: str) -> None:
    """Wake the clients that wait on this job, once the transaction commits."""
    tx.run("SELECT pg_notify(%(channel)s, %(id)s)", channel=CHANNEL, id=job_id)
