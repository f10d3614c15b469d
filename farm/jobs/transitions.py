"""Every change of a job's status. Each locks the job's row, and writes the outbox in the same transaction."""

from collections.abc import Sequence

from farm.db import Row, Tx, as_json
from farm.jobs import artifacts, records
from farm.jobs.artifacts import Artifact
from farm.jobs.lease import Lease, hold
from farm.jobs.setbacks import Standing, judge
from farm.spec.errors import NotFound
from farm.spec.job import Failure, Metrics, Progress, Setback, Status
from farm.spec.thrift import Thrift
from farm.webhooks import outbox

SWEEP_ROWS = 100
LOST = Failure(code="worker_lost", message="The worker stopped renewing its lease.")
LATE = Failure(code="deadline_exceeded", message="The job did not finish within its deadline_seconds.")


def start(tx: Tx, job_id: str, worker: str, lease_seconds: float) -> Row:
    """Open an attempt on a queued job, whose row the caller has locked."""
    job = tx.one(
        """UPDATE jobs SET status = 'running', attempt = attempt + 1, started_at = coalesce(started_at, now()),
                           lease_until = now() + make_interval(secs => %(lease)s),
                           progress = progress || '{"stage": "preparing"}'
           WHERE id = %(id)s AND status = 'queued' RETURNING *""",
        id=job_id,
        lease=lease_seconds,
    )
    tx.run(
        """INSERT INTO attempts (job_id, number, worker, checkpoint_before)
           VALUES (%(id)s, %(attempt)s, %(worker)s, %(checkpoint)s)""",
        **job,
        worker=worker,
    )
    if job["attempt"] == 1:
        outbox.enqueue(tx, job, "job.started")
    records.notify(tx, job_id)
    return job


def succeed(tx: Tx, lease: Lease, outputs: Sequence[Artifact], metrics: Metrics, steps: int | None = None) -> None:
    job = hold(tx, lease)
    steps = steps or job["progress"].get("total_steps")
    artifacts.add(tx, job["id"], outputs)
    artifacts.drop(tx, job["id"], ["input", "lora", "preview", "carry", "piece", "sound"])
    progress = Progress(fraction=1, step=steps or 0, total_steps=steps)
    tx.run(
        "UPDATE jobs SET metrics = %(metrics)s, progress = %(progress)s WHERE id = %(id)s",
        id=job["id"],
        metrics=as_json(metrics),
        progress=as_json(progress),
    )
    _finish(tx, job, "succeeded")


def fail(tx: Tx, lease: Lease, failure: Failure) -> None:
    _finish(tx, hold(tx, lease), "failed", failure)


def set_back(tx: Tx, lease: Lease, setback: Setback, cause: Failure, *, shared: bool = False) -> None:
    """End the attempt, and queue the job again unless that was its last chance."""
    job = hold(tx, lease)
    attempt = tx.one(
        """UPDATE attempts SET finished_at = now(), outcome = %(outcome)s, cause = %(cause)s
           WHERE job_id = %(job_id)s AND number = %(attempt)s RETURNING checkpoint_before""",
        **vars(lease),
        outcome=setback,
        cause=cause.message,
    )
    before = Standing(job["crashes"], job["losses"], Thrift(job["thrift"]))
    after = judge(before, setback, cause, advanced=job["checkpoint"] > attempt["checkpoint_before"], shared=shared)
    if after.failure:
        _finish(tx, job, "failed", after.failure)
        return
    tx.run(
        """UPDATE jobs SET status = 'queued', lease_until = NULL, crashes = %(crashes)s, losses = %(losses)s,
                           thrift = %(thrift)s, not_before = now() + make_interval(secs => %(wait)s),
                           progress = progress || '{"stage": "queued"}'
           WHERE id = %(id)s""",
        **vars(after),
        id=job["id"],
    )
    records.notify(tx, job["id"])


def cancel(tx: Tx, account_id: int, job_id: str) -> None:
    """It takes effect here and now; the worker finds its lease gone. A job that has ended stays as it is."""
    job = tx.first(
        "SELECT * FROM jobs WHERE id = %(id)s AND account_id = %(account)s FOR NO KEY UPDATE",
        id=job_id,
        account=account_id,
    )
    if job is None:
        raise NotFound("There is no such job.")
    if job["finished_at"] is None:
        _finish(tx, job, "canceled")


def expire_leases(tx: Tx, lease_seconds: float) -> list[Row]:
    """After Postgres restarts, workers get one period to renew."""
    jobs = _sweep(
        tx,
        """status = 'running' AND lease_until < now()
           AND pg_postmaster_start_time() < now() - make_interval(secs => %(lease)s)""",
        lease=lease_seconds,
    )
    for job in jobs:
        set_back(tx, Lease(job["id"], job["attempt"]), "lost", LOST)
    return jobs


def fail_overdue(tx: Tx) -> list[Row]:
    jobs = _sweep(tx, "finished_at IS NULL AND deadline_at < now()")
    for job in jobs:
        _finish(tx, job, "failed", LATE)
    return jobs


def fail_unservable(tx: Tx, model: str, cause: str) -> list[Row]:
    jobs = _sweep(tx, "status = 'queued' AND model = %(model)s", model=model)
    for job in jobs:
        _finish(tx, job, "failed", Failure(code="model_unavailable", message=f"No worker can run {model}. {cause}"))
    return jobs


def _sweep(tx: Tx, condition: str, **values: object) -> list[Row]:
    return tx.all(f"SELECT * FROM jobs WHERE {condition} LIMIT {SWEEP_ROWS} FOR NO KEY UPDATE SKIP LOCKED", **values)


def _finish(tx: Tx, job: Row, status: Status, failure: Failure | None = None) -> None:
    tx.run(
        """WITH closed AS (UPDATE attempts SET finished_at = now(), outcome = %(status)s, cause = %(cause)s
                           WHERE job_id = %(id)s AND finished_at IS NULL)
           UPDATE jobs SET status = %(status)s, error = %(error)s, lease_until = NULL, finished_at = now(),
                           expires_at = now() + retention, progress = progress || %(ending)s
           WHERE id = %(id)s""",
        id=job["id"],
        status=status,
        cause=failure and failure.message,
        error=as_json(failure),
        ending=as_json({"stage": "done", "eta_seconds": 0 if status == "succeeded" else None}),
    )
    artifacts.drop(tx, job["id"], ["journal"])
    outbox.enqueue(tx, job, f"job.{status}")
    records.notify(tx, job["id"])
