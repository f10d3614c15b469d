"""Every change of a job's status. Each locks the job's row, and writes the outbox in the same transaction.

queued  -> running    start
running -> queued     set_back, expire_leases
running -> succeeded  succeed
running -> failed     fail; set_back or expire_leases, once `setbacks` allows no more
queued  -> failed     fail_unservable, advance_stages
either  -> failed     fail_overdue
either  -> canceled   cancel, cancel_many

The database itself refuses to leave a final state.
"""

from collections.abc import Sequence
from dataclasses import replace

from farm.server.db import ByIndex, Row, Tx, as_json, planned_once
from farm.server.fleet import usage, workers
from farm.server.jobs import artifacts, records, stages
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.lease import Lease, hold
from farm.server.jobs.retry_policy import RetryState, judge
from farm.server.queue import timings
from farm.server.queue.lanes import READY
from farm.server.webhooks import outbox
from farm.spec.job import Failure, Metrics, Progress, Setback, Status
from farm.spec.memory_mode import MemoryMode

SWEEP_ROWS = 100
SPENT = ["journal", "input", "lora", "preview", "carry", "piece", "sound"]
"""What a job that has succeeded needs no more."""
LOST = Failure(code="worker_lost", message="The worker stopped renewing its lease.")
LATE = Failure(code="deadline_exceeded", message="The job did not finish within its deadline_seconds.")


def start(tx: Tx, job_ids: list[str], worker: str, lease_seconds: float) -> list[Row]:
    """Open an attempt on each of some queued jobs, whose rows the caller has locked."""
    jobs = tx.all(
        f"""WITH started AS (
               UPDATE jobs SET status = 'running', attempt = attempt + 1, metrics = NULL,
                               started_at = coalesce(started_at, clock_timestamp()),
                               lease_until = now() + make_interval(secs => %(lease)s),
                               progress = progress || '{{"stage": "preparing"}}'
               WHERE id = ANY({planned_once("ids")}) RETURNING *),
           opened AS (INSERT INTO attempts (job_id, number, worker, checkpoint_before)
                      SELECT id, attempt, %(worker)s, checkpoint FROM started)
           SELECT *, pg_notify(%(channel)s, id) FROM started""",
        ids=job_ids,
        worker=worker,
        lease=lease_seconds,
        channel=records.CHANNEL,
    )
    for job in jobs:
        if job["attempt"] == 1:
            outbox.enqueue(tx, job, "job.started")
    return sorted(jobs, key=lambda job: job["seq"])


def succeed(tx: Tx, lease: Lease, outputs: Sequence[Artifact], metrics: Metrics, steps: int | None = None) -> None:
    job = hold(tx, lease)
    steps = steps or job["progress"].get("total_steps")
    artifacts.add(tx, job["id"], outputs)
    if job["attempt"] == 1:
        timings.observe(tx, job["model"], job["shape"], job["work"], metrics.gpu_seconds)
    progress = Progress(fraction=1, step=steps or 0, total_steps=steps, eta_seconds=0)
    _finish(tx, [job | {"metrics": metrics.model_dump()}], "succeeded", progress=progress)


def fail(tx: Tx, lease: Lease, failure: Failure) -> None:
    _finish(tx, [hold(tx, lease)], "failed", failure)


def set_back(tx: Tx, lease: Lease, setback: Setback, cause: Failure, *, shared: bool = False) -> None:
    """End the attempt, and queue the job again unless that was its last chance."""
    job = hold(tx, lease)
    attempt = tx.one(
        """UPDATE attempts SET finished_at = now(), outcome = %(outcome)s, cause = %(cause)s
           WHERE job_id = %(job_id)s AND number = %(attempt)s RETURNING worker, checkpoint_before""",
        **vars(lease),
        outcome=setback,
        cause=cause.message,
    )
    before = RetryState(job["crashes"], job["losses"], MemoryMode(job["thrift"]))
    after = judge(before, setback, cause, advanced=job["checkpoint"] > attempt["checkpoint_before"], shared=shared)
    needs_mb = job["needs_mb"]
    if (
        after.failure
        and setback == "out_of_memory"
        and (more := workers.larger_gpu_mb(tx, attempt["worker"], job["model"]))
    ):
        after, needs_mb = replace(before, memory_mode=MemoryMode.ALONE), more
    if after.failure:
        _finish(tx, [job], "failed", after.failure)
        return
    usage.charge(tx, job["account_id"], job["model"], _used(job), succeeded=False)
    tx.run(
        """UPDATE jobs SET status = 'queued', lease_until = NULL, crashes = %(crashes)s, losses = %(losses)s,
                           thrift = %(memory_mode)s, not_before = now() + make_interval(secs => %(wait)s),
                           needs_mb = %(needs_mb)s, gpu_seconds = gpu_seconds + %(used)s,
                           progress = progress || '{"stage": "queued", "eta_seconds": null}'
           WHERE id = %(id)s""",
        **vars(after),
        needs_mb=needs_mb,
        used=_used(job),
        id=job["id"],
    )
    records.notify(tx, job["id"])


def cancel(tx: Tx, account_id: int, job_id: str) -> bool:
    """It takes effect here and now. Returns whether a worker had the job, and will find its lease gone."""
    job = records.lock(tx, account_id, job_id)
    if job["finished_at"] is None:
        _finish(tx, [job], "canceled")
    return bool(job["status"] == "running")


def cancel_many(tx: Tx, job_ids: Sequence[str]) -> None:
    """Less those that have ended or gone. They are locked in the order given."""
    statement = """SELECT j.* FROM unnest(%(ids)s::text[]) wanted,
                   LATERAL (SELECT * FROM jobs WHERE id = wanted FOR NO KEY UPDATE) j"""
    _finish(tx, [job for job in tx.all(statement, ids=list(job_ids)) if not job["finished_at"]], "canceled")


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
    _finish(tx, jobs, "failed", LATE)
    return jobs


def fail_unservable(tx: Tx, model: str, cause: str) -> list[Row]:
    jobs = _sweep(tx, f"{READY} AND model = %(model)s", model=model)
    _finish(tx, jobs, "failed", Failure(code="model_unavailable", message=f"No worker can run {model}. {cause}"))
    return jobs


def advance_stages(tx: Tx) -> list[Row]:
    """Queue jobs whose inputs are made, and fail those whose inputs never will be. The keeper does what is left."""
    seen: list[Row] = []
    while len(seen) < SWEEP_ROWS and (jobs := stages.with_news(tx, SWEEP_ROWS - len(seen))):
        seen += jobs
        for job in jobs:
            if failure := stages.digest(tx, job["id"]):
                _close(tx, [job], "failed", failure)
    return seen


def _sweep(tx: Tx, condition: str, **values: object) -> list[Row]:
    statement = f"SELECT * FROM jobs WHERE {condition} LIMIT {SWEEP_ROWS} FOR NO KEY UPDATE SKIP LOCKED"
    return tx.all(ByIndex(statement), **values)


def _used(job: Row) -> float:
    """By its open attempt, as of the last renewal."""
    return float((job["metrics"] or {}).get("gpu_seconds", 0)) if job["status"] == "running" else 0


def _finish(
    tx: Tx, jobs: Sequence[Row], status: Status, failure: Failure | None = None, progress: Progress | None = None
) -> None:
    if jobs and _close(tx, jobs, status, failure, progress):
        advance_stages(tx)


def _close(
    tx: Tx, jobs: Sequence[Row], status: Status, failure: Failure | None, progress: Progress | None = None
) -> bool:
    """All at once, since one may be a stage of another. Returns whether other jobs wait for any of them."""
    ending = (progress.model_dump() if progress else {"eta_seconds": None}) | {"stage": "done"}
    ids = planned_once("ids")
    closed = tx.all(
        f"""WITH closed AS (UPDATE attempts SET finished_at = now(), outcome = %(status)s, cause = %(cause)s
                            WHERE job_id = ANY({ids}) AND finished_at IS NULL),
                 dropped AS (DELETE FROM artifacts WHERE job_id = ANY({ids}) AND role = ANY(%(spent)s))
            UPDATE jobs SET status = %(status)s, error = %(error)s, lease_until = NULL, finished_at = now(),
                            expires_at = now() + retention, progress = progress || %(ending)s,
                            metrics = %(metrics)s::jsonb -> id,
                            gpu_seconds = gpu_seconds + (%(used)s::jsonb -> id)::float
            WHERE id = ANY({ids})
            RETURNING EXISTS (SELECT FROM waits WHERE source_id = id) AS awaited, pg_notify(%(channel)s, id)""",
        ids=[job["id"] for job in jobs],
        status=status,
        cause=failure and failure.message,
        error=as_json(failure),
        ending=as_json(ending),
        metrics=as_json({job["id"]: job["metrics"] for job in jobs if job["metrics"] is not None}),
        used=as_json({job["id"]: _used(job) for job in jobs}),
        spent=SPENT if status == "succeeded" else ["journal"],
        channel=records.CHANNEL,
    )
    for job in jobs:
        usage.charge(tx, job["account_id"], job["model"], _used(job), succeeded=status == "succeeded")
        outbox.enqueue(tx, job, f"job.{status}")
    return any(row["awaited"] for row in closed)
