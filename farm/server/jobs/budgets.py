"""An account's GPU-seconds for a calendar month in UTC: what it has used, what its jobs will use, and its budget.

A submission is judged by estimates. Those can be wrong or missing, so the keeper also stops what overruns.
"""

from dataclasses import dataclass

from farm.server.accounts.keys import Caller
from farm.server.db import ByIndex, Tx
from farm.server.fleet.usage import USED_THIS_MONTH
from farm.server.jobs import transitions
from farm.server.jobs.job_row import COLUMNS, GPU_SECONDS, JobRow
from farm.server.queue.timings import JOB_SECONDS
from farm.spec.errors import OverBudget
from farm.spec.job import Failure

ROUNDING = 0.001
"""Of a budget. Five jobs fit a budget that was made five times their estimate."""
OVERRUN = 0.05
"""Of a budget. Running jobs that would end within this much more may end, since stopping them wastes what they used."""
STOPPED = Failure(
    code=OverBudget.code,
    message="The account has used its budget for the month. Retry the job once that is raised, or next month.",
)

# A retry starts from the windows that it took over.
_TAKEN_OVER = """CASE WHEN retry_of IS NOT NULL THEN (
    SELECT (old.progress->'fraction')::float FROM jobs old
    WHERE old.id = j.retry_of AND EXISTS (SELECT FROM artifacts WHERE job_id = j.id AND role = 'stream')) END"""
# Progress lags behind a job's start, so a running job counts for its estimate at most, until it has used that.
_SPENT = f"""CASE WHEN status = 'running' THEN (
    SELECT share FROM (SELECT {GPU_SECONDS} / nullif({JOB_SECONDS}, 0) AS share) spent WHERE share < 1) END"""
_DONE = f"greatest(coalesce((progress->'fraction')::float, 0), {_TAKEN_OVER}, {_SPENT})"
COMMITTED = f"""(SELECT coalesce(sum({JOB_SECONDS}), 0) FROM (
    SELECT model, shape, sum(work * (1 - {_DONE})) AS work FROM jobs j
    WHERE account_id = a.id AND status IN ('queued', 'running') GROUP BY 1, 2) j)"""
"""What the unfinished jobs of the account `a` have yet to use, as SQL. Those of a model with no timings count 0."""
_COMMITTED_AT_MOST = """(SELECT coalesce(sum(work * (SELECT max(rate) FROM timings WHERE model = j.model)), 0) FROM (
    SELECT model, CASE WHEN sum(blocked) > 0 THEN 'infinity' ELSE sum(work) END AS work FROM tallies
    WHERE account_id = a.id GROUP BY 1
    UNION ALL SELECT model, work FROM jobs WHERE account_id = a.id AND status = 'running') j)"""
"""All of their work at each model's slowest rate, which reads no queued job. Tallies lack blocked jobs' work."""
# One statement, so that a job which ends meanwhile is counted once.
_SPENDING = """
SELECT budget_gpu_seconds AS budget, {used} AS used, {committed} AS committed
FROM accounts a WHERE id = %(account)s AND budget_gpu_seconds IS NOT NULL"""
SPENDING = ByIndex(_SPENDING.format(used=USED_THIS_MONTH, committed=COMMITTED))
SPENDING_AT_MOST = ByIndex(_SPENDING.format(used=USED_THIS_MONTH, committed=_COMMITTED_AT_MOST))
EXHAUSTED = ByIndex(f"""
SELECT * FROM (
    SELECT id AS account_id, budget_gpu_seconds AS budget, {USED_THIS_MONTH} AS used FROM accounts a
    WHERE budget_gpu_seconds IS NOT NULL AND id = ANY(ARRAY(
        SELECT account_id FROM jobs WHERE status = 'running' UNION SELECT account_id FROM tallies)) OFFSET 0) busy
WHERE used >= budget""")
# By each job's own pace, since its estimate may be what was wrong.
RUNNING = ByIndex(f"""
SELECT id, coalesce({GPU_SECONDS} * (1 - done) / nullif(done, 0), 'infinity') AS seconds_left
FROM jobs j, LATERAL (SELECT coalesce((progress->'fraction')::float, 0) AS done) d
WHERE account_id = %(account)s AND status = 'running' AND progress->>'stage' IS DISTINCT FROM 'publishing'""")
_LOCK = f"SELECT {COLUMNS} FROM jobs WHERE {{}} LIMIT {transitions.SWEEP_ROWS} FOR NO KEY UPDATE SKIP LOCKED"
LOCK_QUEUED = ByIndex(_LOCK.format("account_id = %(account)s AND status = 'queued'"))
LOCK_RUNNING = ByIndex(_LOCK.format("id = ANY(%(ids)s::text[]) AND lease_until IS NOT NULL"))


@dataclass(frozen=True)
class Spending:
    budget: float
    used: float
    committed: float

    @property
    def left(self) -> float:
        return max(0, self.budget - self.used - self.committed)


@dataclass(frozen=True)
class _Exhausted:
    account_id: int
    budget: float
    used: float


@dataclass(frozen=True)
class _Running:
    id: str
    seconds_left: float


def spending_of(tx: Tx, caller: Caller) -> Spending | None:
    """Read the caller's spending this month. None if the account has no budget."""
    if not caller.has_budget:
        return None
    return tx.first(Spending, SPENDING, account=caller.account_id)


def check(tx: Tx, caller: Caller) -> None:
    """Refuse the jobs that this transaction has inserted, if they don't fit the budget.

    The lock is held until it commits, so each of several submissions at once sees those before it.
    """
    if not caller.has_budget:
        return
    tx.lock("budget", caller.account_id)
    at_most = tx.first(Spending, SPENDING_AT_MOST, account=caller.account_id)
    if at_most is None or at_most.left > 0:
        return
    spending = spending_of(tx, caller)
    if spending is None:
        return
    of_budget = f"This account has used {spending.used:,.1f} of its {spending.budget:,.1f} GPU-seconds this month"
    if spending.used >= spending.budget:
        raise OverBudget(f"{of_budget}. Ask an admin for more, or wait for the next month.")
    if spending.used + spending.committed > spending.budget * (1 + ROUNDING):
        needed = f"its unfinished jobs would need {spending.committed:,.1f} more with these"
        raise OverBudget(f"{of_budget}, and {needed}. Ask for less, cancel some jobs, or ask an admin for more.")


def stop_overruns(tx: Tx) -> list[JobRow]:
    """Fail some jobs of accounts that have used their budgets."""
    stopped: list[JobRow] = []
    for account in tx.all(_Exhausted, EXHAUSTED):
        jobs = tx.all(JobRow, LOCK_QUEUED, account=account.account_id)
        jobs += tx.all(JobRow, LOCK_RUNNING, ids=_too_far_from_done(tx, account))
        transitions.fail_locked(tx, jobs, STOPPED)
        stopped += jobs
    return stopped


def _too_far_from_done(tx: Tx, account: _Exhausted) -> list[str]:
    """Its running jobs, less those nearest their ends that fit the overrun, and those that are being published."""
    room = account.budget * (1 + OVERRUN) - account.used
    too_far = []
    for job in sorted(tx.all(_Running, RUNNING, account=account.account_id), key=lambda job: job.seconds_left):
        room -= job.seconds_left
        if room < 0:
            too_far.append(job.id)
    return too_far
