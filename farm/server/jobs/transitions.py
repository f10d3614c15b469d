"""Every change of a job's status. Each locks the job's row, and writes the outbox in the same transaction.

queued  -> running    start, start_parts
running -> queued     set_back, expire_leases, finish_part, unsplit
running -> succeeded  succeed
running -> failed     fail; set_back or expire_leases, once `retry_policy` allows no more
queued  -> failed     fail_unservable, advance_stages
either  -> failed     fail_overdue, fail_locked
either  -> canceled   cancel, cancel_many

A split job is running while any of its parts is held, and queued while none is. Every part's attempt but the last
ends in `finish_part`; the last assembles the outputs, and ends in `succeed`.

The database itself refuses to leave a final state.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlalchemy import func, insert, literal, update

from farm.server.db import ByIndex, Tx, as_json, planned_once
from farm.server.db.schema import JSONB, READY, attempts, jobs
from farm.server.fleet import usage, workers
from farm.server.jobs import artifacts, job_row, outbox, parts, retry_policy, roll_up, stages
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.job_row import CHANNEL, COLUMNS, JobRow
from farm.server.jobs.lease import Lease, hold
from farm.server.jobs.retry_policy import RetryState
from farm.server.queue import timings
from farm.spec.errors import LeaseLost
from farm.spec.job import Failure, Metrics, Outcome, Progress, Setback, Status
from farm.spec.memory_mode import MemoryMode
from farm.spec.request import sources_in

SWEEP_ROWS = 100
SPENT = ["journal", "input", "lora", "preview"]
"""What a job that has succeeded needs no more."""
REUSABLE = ["carry", "piece", "sound"]
"""What it keeps only if it has scenes, for a later job to reuse."""
LOST = Failure(code="worker_lost", message="The worker stopped renewing its lease.")
UNSPLIT = "The job started again, on one worker."
LATE = Failure(code="deadline_exceeded", message="The job did not finish within its deadline_seconds.")
QUEUED_PROGRESS = {"stage": "queued", "eta_seconds": None}

_IDS = planned_once("ids")
START = ByIndex(f"""
WITH started AS (
    UPDATE jobs SET status = 'running', attempt = attempt + 1, metrics = NULL,
                    started_at = coalesce(started_at, clock_timestamp()),
                    lease_until = now() + make_interval(secs => %(lease)s),
                    progress = progress || '{{"stage": "preparing"}}'
    WHERE id = ANY({_IDS}) RETURNING {COLUMNS}),
opened AS (
    INSERT INTO attempts (job_id, number, worker, checkpoint_before)
    SELECT id, attempt, %(worker)s, checkpoint FROM started)
SELECT *, pg_notify('{CHANNEL}', id) FROM started""")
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


@dataclass(frozen=True)
class ClosedAttempt:
    worker: str
    checkpoint_before: int


def start(tx: Tx, job_ids: list[str], worker: str, lease_seconds: float) -> list[JobRow]:
    """Open an attempt on each of some queued jobs, whose rows the caller has locked."""
    started = tx.all(JobRow, START, ids=job_ids, worker=worker, lease=lease_seconds)
    for job in started:
        if job.attempt == 1:
            outbox.enqueue(tx, job, "job.started")
    return sorted(started, key=lambda job: job.seq)


def start_parts(tx: Tx, job: JobRow, worker: str, lease_seconds: float, most: int) -> list[Lease]:
    """Open attempts on the first parts that wait, of a split job whose row the caller has locked."""
    if job.status == "running" and not job.held_parts:  # a worker of an earlier release took all of it
        job_row.change(tx, job.id, spare_parts=0)
        return []
    found = parts.of(tx, job.id) or parts.create(tx, job.id, job.parts)
    if _lacks_url_copies(tx, job):
        most = min(most, 1)
    leases = []
    for attempt, part in enumerate([part for part in found if part.waits][:most], job.attempt + 1):
        leases.append(Lease(job.id, attempt, part.number))
        parts.give(tx, leases[-1], worker, lease_seconds)
        opened = {"number": attempt, "part": part.number, "worker": worker, "checkpoint_before": part.checkpoint}
        tx.run(insert(attempts).values(job_id=job.id, **opened))
    started_at = func.coalesce(jobs.c.started_at, func.clock_timestamp())
    settle(tx, job, attempt=job.attempt + len(leases), started_at=started_at)
    if job.attempt == 0:
        outbox.enqueue(tx, job, "job.started")
    return leases


def finish_part(tx: Tx, lease: Lease, metrics: Metrics) -> bool:
    """Record that a part is rendered and stored. Returns whether it is the last: its attempt then stays open."""
    job = hold(tx, lease)
    parts.change(tx, job.id, lease.part, metrics=metrics.model_dump())
    if all(part.done or part.number == lease.part for part in parts.of(tx, job.id)):
        return True
    _close_attempt(tx, lease, "succeeded", None)
    _release_parts(tx, job, lease.part)
    parts.change(tx, job.id, lease.part, done=True)
    settle(tx, job)
    return False


def unsplit(tx: Tx, job: JobRow) -> None:
    """End a locked job's attempts at no cost to it, and queue it as one part."""
    still_open = update(attempts).where(attempts.c.job_id == job.id, attempts.c.finished_at.is_(None))
    tx.run(still_open.values(finished_at=func.now(), outcome="released", cause=UNSPLIT))
    _release_parts(tx, job)
    parts.forget(tx, job.id)
    job_row.change(tx, job.id, parts=1, held_parts=0, spare_parts=0, **_queued())
    job_row.notify(tx, job.id)


def settle(tx: Tx, job: JobRow, **more: object) -> None:
    """Make a locked, split job's row say what its parts' rows do. `more` are other columns to write."""
    found = parts.of(tx, job.id)
    leases_until = [part.lease_until for part in found if part.lease_until]
    waiting = sum(part.waits for part in found)
    progress = roll_up.never_backwards(Progress(**job.progress), roll_up.progress(found)).model_dump()
    columns: dict[str, object] = {
        "held_parts": len(leases_until),
        "held_seconds": roll_up.held_seconds(found),
        "metrics": roll_up.metrics(found, job.metrics).model_dump(),
    }
    if leases_until:
        columns |= {"status": "running", "lease_until": min(leases_until), "progress": progress}
        columns["spare_parts"] = 0 if _lacks_url_copies(tx, job) else waiting
    else:
        columns |= _queued() | {"progress": progress | QUEUED_PROGRESS, "spare_parts": waiting - 1}
    job_row.change(tx, job.id, **columns, **more)
    job_row.notify(tx, job.id)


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
    did_all_the_work = job.attempt == job.parts and not metrics.reused_windows
    if did_all_the_work:
        timings.observe(tx, job.model, job.shape, job.work, metrics.gpu_seconds)
    steps = steps or job.progress.get("total_steps")
    whole = Progress(fraction=1, step=steps or 0, total_steps=steps, eta_seconds=0)
    _finish(tx, [job], "succeeded", progress=whole)


def fail(tx: Tx, lease: Lease, failure: Failure) -> None:
    _finish(tx, [hold(tx, lease)], "failed", failure)


def set_back(tx: Tx, lease: Lease, setback: Setback, cause: Failure, *, shared: bool = False) -> None:
    """End the attempt, and queue the job or its part again unless that was the job's last try."""
    job = hold(tx, lease)
    attempt = _close_attempt(tx, lease, setback, cause.message)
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
    """It takes effect here and now. Returns whether a worker had the job, and will find its lease gone."""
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
            with suppress(LeaseLost):  # the one before was the job's last try
                set_back(tx, lease, "lost", LOST)
        if leases:
            expired.append(job)
        else:  # its parts were renewed while its row was locked
            settle(tx, job)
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


def _close_attempt(tx: Tx, lease: Lease, outcome: Outcome, cause: str | None) -> ClosedAttempt:
    return tx.one(
        ClosedAttempt,
        update(attempts)
        .where(attempts.c.job_id == lease.job_id, attempts.c.number == lease.attempt)
        .values(finished_at=func.now(), outcome=outcome, cause=cause)
        .returning(attempts.c.worker, attempts.c.checkpoint_before),
    )


def _requeue(tx: Tx, job: JobRow, lease: Lease, state: RetryState, **more: object) -> None:
    columns = more | {
        "not_before": func.greatest(jobs.c.not_before, func.now() + timedelta(seconds=state.wait)),
        "crashes": state.crashes,
        "losses": state.losses,
        "thrift": int(state.memory_mode),
    }
    if lease.part is not None:
        _release_parts(tx, job, lease.part)
        settle(tx, job, **columns)
        return
    usage.charge(tx, job.account_id, job.model, job.attempt_gpu_seconds, succeeded=False)
    job_row.change(tx, job.id, gpu_seconds=jobs.c.gpu_seconds + job.attempt_gpu_seconds, **_queued(), **columns)
    job_row.notify(tx, job.id)


def _queued() -> dict[str, object]:
    """The columns of a job that goes back to the queue."""
    progress = jobs.c.progress.concat(literal(QUEUED_PROGRESS, JSONB))
    return {"status": "queued", "lease_until": None, "progress": progress}


def _release_parts(tx: Tx, job: JobRow, part: int | None = None) -> None:
    """Take a part, or all of them, from attempts that are ending, and charge what those used."""
    used = parts.release(tx, job.id, part)
    usage.charge(tx, job.account_id, job.model, used, succeeded=False)
    job_row.change(tx, job.id, gpu_seconds=jobs.c.gpu_seconds + used)


def _lacks_url_copies(tx: Tx, job: JobRow) -> bool:
    """Until one part has stored what the job's URLs give, no other starts: a URL may answer only once."""
    urls = {name for name, source in sources_in(job.request).items() if source.startswith("http")}
    return bool(urls and urls - {copy.facts["name"] for copy in artifacts.of(tx, job.id, ["input"])})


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
            _release_parts(tx, job)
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
    """A job that didn't succeed keeps its work for a retry. One that does ends by itself."""
    if status != "succeeded":
        return ["journal"]
    return SPENT if ending[0].request.get("scenes") else SPENT + REUSABLE
