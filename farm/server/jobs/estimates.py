"""What a request would cost, and when it would be done, without submitting it."""

from farm.server.accounts.keys import Caller
from farm.server.db import Tx
from farm.server.jobs import budgets
from farm.server.jobs.submit import Intake, NewRow, row_of
from farm.server.queue import forecast, timings
from farm.server.queue.forecast import PRIORITY_STEP, QueuedJob
from farm.server.queue.timings import JOB_SECONDS
from farm.spec.admin import Estimate
from farm.spec.request import JobRequest

SECONDS = f"SELECT {JOB_SECONDS} FROM (SELECT %(model)s::text, %(shape)s::text, %(work)s::float) j (model, shape, work)"
LAST_SEQ = PRIORITY_STEP - 1
"""Later than any job's, so that it goes behind the others of its priority."""


def estimate(tx: Tx, intake: Intake, caller: Caller, request: JobRequest) -> Estimate:
    """Estimate a request. It is refused as a submission would be, but for a full queue, the budget and its files."""
    [job] = intake.prepare(tx, caller, [request], in_batch=False)
    row = row_of(job)
    seconds = tx.first(float, SECONDS, model=job.model, shape=row.shape, work=row.work)
    spending = budgets.spending_of(tx, caller)
    return Estimate(
        gpu_seconds=seconds,
        eta_seconds=_eta(tx, caller, row, seconds, request.gpus),
        budget_left_gpu_seconds=spending.left if spending else None,
    )


def _eta(tx: Tx, caller: Caller, row: NewRow, seconds: float | None, gpus: int | None) -> float | None:
    if row.blocked:  # it would wait for another job's output
        return None
    helped = timings.helped_seconds(tx, row.model, row.shape, row.work, parts=row.parts, gpus=gpus)
    if seconds and helped:
        seconds = min(seconds, helped)
    queued = QueuedJob(
        id=row.id,
        account_id=caller.account_id,
        model=row.model,
        priority=row.priority,
        seq=LAST_SEQ,
        needs_mb=row.needs_mb,
        seconds_left=seconds,
        due_in=0,
        last_setback=None,
        parts=row.parts,
    )
    return forecast.of(tx, [queued])[queued.id].eta_seconds
