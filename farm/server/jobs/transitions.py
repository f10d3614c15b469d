"""Every change of a job's status. Each locks the job's row, and writes the outbox in the same transaction.

queued  -> running    start
running -> queued     set_back, expire_leases
running -> succeeded  succeed
running -> failed     fail; set_back or expire_leases, once `retry_policy` allows no more
queued  -> failed     fail_unservable, advance_stages
either  -> failed     fail_overdue, fail_locked
either  -> canceled   cancel, cancel_many

A split job also moves between `queued` and `running` as its parts are taken and finished: see `split`.

The database itself refuses to leave a final state.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import func

from farm.server.db import ByIndex, Tx, as_json, planned_once
from farm.server.db.schema import READY, jobs
from farm.server.fleet import usage, workers
from farm.server.jobs import artifacts, job_row, marks, outbox, parts, retry_policy, roll_up, split, stages
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.job_row import CHANNEL, COLUMNS, JobRow
from farm.server.jobs.lease import Lease, close_attempt, hold
from farm.server.jobs.retry_policy import RetryState
from farm.server.queue import timings
from farm.spec.errors import LeaseLost
from farm.spec.job import Failure, Metrics, Progress, Setback, Status
from farm.spec.memory_mode import MemoryMode

SWEEP_ROWS = 100
SPENT = ["journal", "input", "lora", "preview"]
"""What a job that has succeeded needs no more."""
REUSABLE = ["carry", "piece", "sound"]
"""What it keeps only if it has scenes or follows a video with cuts, for a later job to reuse."""
LOST = Failure(code="worker_lost", message="The worker stopped renewing its lease.")
LATE = Failure(code="deadline_exceeded", message="The job did not finish within its deadline_seconds.")

_IDS = planned_once("ids")
_START = f"""
WITH started AS (
    UPDATE jobs SET status = 'running', attempt = attempt + 1, metrics = NULL,
                    started_at = coalesce(started_at, clock_timestamp()),
                    lease_until = now() + make_interval(secs => %(lease)s),
                    progress = progress || '{{{{"stage": "preparing"}}}}'
    WHERE {{which}} RETURNING {COLUMNS}),
opened AS (
    INSERT INTO attempts (job_id, number, worker, checkpoint_before)
    SELECT id, attempt, %(worker)s, checkpoint FROM started)
SELECT *, pg_notify('{CHANNEL}', id) FROM started"""
START = ByIndex(_START.format(which=f"id = ANY({_IDS})"))
FREE = "finished_at IS NULL AND (lease_until IS NULL OR spare_parts + 0 > 0) AND not_before <= now()"
"""That a job, or a part of it, may start now.

Its words match no partial index. A planner that believed one of those to be empty would scan it, in place of looking
the id up.
"""
START_IF_FREE = ByIndex(
    _START.format(
        which=f"""id = (SELECT id FROM jobs WHERE id = %(id)s AND {FREE} AND needs_mb <= %(gpu_mb)s AND parts = 1
                        FOR NO KEY UPDATE SKIP LOCKED)"""
    )
)
CLOSE = ByIndex(f"""
WITH closed AS (
    UPDATE attempts SET finished_at = now(), outcome = %(status)s, cause = %(cause)s
    WHERE job_id = ANY({_IDS}) AND finished_at IS NULL),
dropped AS (DELETE FROM artifacts WHERE job_id = ANY({_IDS}) AND role = ANY(%(spent)s))
UPDATE jobs SET status = %(status)s, error = %(error)s, lease_until = NULL, finished_at = now(),
                held_parts = 0, spare_parts = 0,
                expires_at = now() + retention, progress = progress || %(last_progress)s,
                metrics = %(metrics_by_id)s::jsonb -> id,
                gpu_seconds = gpu_seconds + (%(seconds_by_id)s::jsonb -> id)::float
WHERE id = ANY({_IDS})
RETURNING EXISTS (SELECT FROM waits WHERE source_id = id) AS awaited, pg_notify('{CHANNEL}', id)""")
LOCK_IN_ORDER = ByIndex(f"""
SELECT j.* FROM unnest(%(ids)s::text[]) wanted,
LATERAL (SELECT {COLUMNS} FROM jobs WHERE id = wanted FOR NO KEY UPDATE) j""")

_SWEEP = f"SELECT {COLUMNS} FROM jobs WHERE {{}} LIMIT {SWEEP_ROWS} FOR NO KEY UPDATE SKIP LOCKED"
_SERVER_IS_SETTLED = "pg_postmaster_start_time() < now() - make_interval(secs => %(lease)s)"
LOCK_LAPSED = ByIndex(_SWEEP.format(f"status = 'running' AND lease_until < now() AND {_SERVER_IS_SETTLED}"))
LOCK_OVERDUE = ByIndex(_SWEEP.format("finished_at IS NULL AND deadline_at < now()"))
LOCK_QUEUED_FOR = ByIndex(_SWEEP.format(f"{READY} AND model = %(model)s"))


def start(tx: Tx, job_ids: list[str], worker: str, lease_seconds: float) -> list[JobRow]:
    """Open an attempt on each of some queued jobs, whose rows the caller has locked."""
    return _announce_starts(tx, tx.all(JobRow, START, ids=job_ids, worker=worker, lease=lease_seconds))


def start_if_free(tx: Tx, job_id: str, worker: str, lease_seconds: float, gpu_mb: int) -> JobRow | None:
    """Lock and start a job of one part in one statement, unless it is no longer due or another is taking it."""
    started = tx.all(JobRow, START_IF_FREE, id=job_id, worker=worker, lease=lease_seconds, gpu_mb=gpu_mb)
    return _announce_starts(tx, started)[0] if started else None


def _announce_starts(tx: Tx, started: list[JobRow]) -> list[JobRow]:
    for job in started:
        if job.attempt == 1:
            outbox.enqueue(tx, job, "job.started")
    return sorted(started, key=lambda job: job.seq)


def succeed(tx: Tx, lease: Lease, outputs: Sequence[Artifact], metrics: Metrics, steps: int | None = None) -> None:
    """Publish the outputs. `metrics` and `steps` are the attempt's own."""
    job = hold(tx, lease)
    if lease.part is not None:
        parts.change(tx, job.id, lease.part, metrics=metrics.model_dump())
        found = parts.of(tx, job.id)
        metrics = roll_up.metrics(found, job.metrics)
        steps = roll_up.progress(found).total_steps
    job = replace(job, metrics=metrics.model_dump())
    artifacts.add(tx, job.id, outputs)
    did_all_the_work = job.attempt == job.parts and not (metrics.reused_windows or job.request.get("reuse"))
    if did_all_the_work:
        timings.observe_job(tx, job.model, job.shape, job.work, metrics, job.parts)
    steps = steps or job.progress.get("total_steps")
    whole = Progress(fraction=1, step=steps or 0, total_steps=steps, eta_seconds=0)
    _finish(tx, [job], "succeeded", progress=whole)


def fail(tx: Tx, lease: Lease, failure: Failure) -> None:
    _finish(tx, [hold(tx, lease)], "failed", failure)


def set_back(tx: Tx, lease: Lease, setback: Setback, cause: Failure, *, shared: bool = False) -> None:
    """End the attempt, and queue the job or its part again unless that was the job's last try."""
    job = hold(tx, lease)
    attempt = close_attempt(tx, lease, setback, cause.message)
    before = RetryState(job.crashes, job.losses, MemoryMode(job.thrift))
    after = before
    if lease.attempt > job.excused_attempt:
        checkpoint = job.checkpoint if lease.part is None else parts.of(tx, job.id)[lease.part].checkpoint
        advanced = checkpoint > attempt.checkpoint_before
        after = retry_policy.judge(before, setback, cause, advanced=advanced, shared=shared)
    if after == before:
        _requeue(tx, job, lease, after)
    elif after.failure is None:
        _requeue(tx, job, lease, after, excused_attempt=job.attempt)
    elif setback == "out_of_memory" and (larger_mb := workers.larger_gpu_mb(tx, attempt.worker, job.model)):
        alone = replace(before, memory_mode=MemoryMode.ALONE)
        _requeue(tx, job, lease, alone, excused_attempt=job.attempt, needs_mb=larger_mb)
    else:
        _finish(tx, [job], "failed", after.failure)


def cancel(tx: Tx, account_id: int, job_id: str) -> bool:
    """Cancel a job at once. Returns whether a worker had the job, and will find its lease gone."""
    job = job_row.lock(tx, account_id, job_id)
    if job.finished_at is None:
        _finish(tx, [job], "canceled")
    return job.status == "running"


def cancel_many(tx: Tx, job_ids: Sequence[str]) -> None:
    """Cancel those that haven't ended or gone. They are locked in the order given."""
    found = tx.all(JobRow, LOCK_IN_ORDER, ids=list(job_ids))
    _finish(tx, [job for job in found if job.finished_at is None], "canceled")


def expire_leases(tx: Tx, lease_seconds: float) -> list[JobRow]:
    """Set back jobs whose leases have lapsed. After Postgres restarts, workers get one period to renew."""
    expired = []
    for job in tx.all(JobRow, LOCK_LAPSED, lease=lease_seconds):
        leases = parts.lapsed(tx, job.id) if job.held_parts else [Lease(job.id, job.attempt)]
        for lease in leases:
            marks.add_lost(tx, lease, lease_seconds)
            with suppress(LeaseLost):  # the one before was the job's last try
                set_back(tx, lease, "lost", LOST)
        if leases:
            expired.append(job)
        else:  # its parts were renewed while its row was locked
            split.settle(tx, job)
    return expired


def fail_overdue(tx: Tx) -> list[JobRow]:
    overdue = tx.all(JobRow, LOCK_OVERDUE)
    _finish(tx, overdue, "failed", LATE)
    return overdue


def fail_locked(tx: Tx, locked: Sequence[JobRow], failure: Failure) -> None:
    """Fail unfinished jobs whose rows the caller has locked."""
    _finish(tx, locked, "failed", failure)


def fail_unservable(tx: Tx, model: str, cause: str) -> list[JobRow]:
    queued = tx.all(JobRow, LOCK_QUEUED_FOR, model=model)
    _finish(tx, queued, "failed", Failure(code="model_unavailable", message=f"No worker can run {model}. {cause}"))
    return queued


def advance_stages(tx: Tx) -> list[JobRow]:
    """Queue jobs whose inputs are made, and fail those whose inputs never will be. The keeper does what is left."""
    seen: list[JobRow] = []
    while len(seen) < SWEEP_ROWS:
        found = stages.with_ended_sources(tx, SWEEP_ROWS - len(seen))
        if not found:
            break
        seen += found
        for job in found:
            if failure := stages.settle_waits(tx, job.id):
                _close(tx, [job], "failed", failure)
    return seen


def _requeue(tx: Tx, job: JobRow, lease: Lease, state: RetryState, **more: object) -> None:
    columns = more | {
        "not_before": func.greatest(jobs.c.not_before, func.now() + timedelta(seconds=state.wait)),
        "crashes": state.crashes,
        "losses": state.losses,
        "thrift": int(state.memory_mode),
    }
    if lease.part is not None:
        split.release(tx, job, lease.part)
        split.settle(tx, job, **columns)
        return
    usage.charge(tx, job.account_id, job.model, job.attempt_gpu_seconds, succeeded=False)
    gpu_seconds = jobs.c.gpu_seconds + job.attempt_gpu_seconds
    job_row.change(tx, job.id, gpu_seconds=gpu_seconds, **job_row.as_queued(), **columns)
    job_row.notify(tx, job.id)


def _finish(
    tx: Tx,
    ending: Sequence[JobRow],
    status: Status,
    failure: Failure | None = None,
    progress: Progress | None = None,
) -> None:
    if not ending:
        return
    others_wait = _close(tx, ending, status, failure, progress)
    if others_wait:
        advance_stages(tx)


def _close(
    tx: Tx,
    ending: Sequence[JobRow],
    status: Status,
    failure: Failure | None,
    progress: Progress | None = None,
) -> bool:
    """End jobs in one statement, since one may be a stage of another. Returns whether others wait for any of them."""
    for job in ending:
        if job.held_parts:
            split.release(tx, job)
    last_progress = progress.model_dump() if progress else {"eta_seconds": None}
    awaited = tx.all(
        bool,
        CLOSE,
        ids=[job.id for job in ending],
        status=status,
        cause=failure.message if failure else None,
        error=as_json(failure),
        last_progress=as_json(last_progress | {"stage": "done"}),
        metrics_by_id=as_json({job.id: job.metrics for job in ending if job.metrics is not None}),
        seconds_by_id=as_json({job.id: job.attempt_gpu_seconds for job in ending}),
        spent=_spent_roles(ending, status),
    )
    for job in ending:
        usage.charge(tx, job.account_id, job.model, job.attempt_gpu_seconds, succeeded=status == "succeeded")
        outbox.enqueue(tx, job, f"job.{status}")
    return any(awaited)


def _spent_roles(ending: Sequence[JobRow], status: Status) -> list[str]:
    """The roles of the artifacts to drop. Jobs succeed one at a time; any that doesn't keeps its work for a retry."""
    if status != "succeeded":
        return ["journal"]
    request = ending[0].request
    return SPENT if request.get("scenes") or request.get("source_cuts") else SPENT + REUSABLE
