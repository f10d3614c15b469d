"""GPU-seconds by account, model and day. Deleting a job doesn't undo its charge."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from sqlalchemy import (
    BigInteger,
    Date,
    Double,
    Select,
    Subquery,
    delete,
    func,
    insert,
    literal_column,
    select,
    union_all,
)

from farm.server.db import Tx
from farm.server.db.schema import accounts, jobs, usage
from farm.spec.fleet import Usage

EVER = "'-infinity'::date"
"""The day of the rows that hold the totals of all time."""
TODAY = "(now() AT TIME ZONE 'UTC')::date"
FIRST_OF_MONTH = "date_trunc('month', now() AT TIME ZONE 'UTC')::date"
OPEN_SECONDS = """CASE WHEN j.status <> 'running' THEN 0 WHEN j.held_parts > 0 THEN j.held_seconds
                       ELSE coalesce((j.metrics->'gpu_seconds')::float, 0) END"""
"""What the open attempts of the job `j` have used, as SQL. Each is charged as it ends."""
USED_THIS_MONTH = f"""(SELECT coalesce(sum(seconds), 0) FROM (
    SELECT gpu_seconds FROM usage WHERE folded AND account_id = a.id AND day >= {FIRST_OF_MONTH} UNION ALL
    SELECT gpu_seconds FROM usage WHERE NOT folded AND account_id = a.id AND day >= {FIRST_OF_MONTH} UNION ALL
    SELECT {OPEN_SECONDS} FROM jobs j WHERE account_id = a.id AND status = 'running') used (seconds))"""
"""By the account `a`, as SQL."""
FOLD_LOCK = "fold usage"
CHARGE = insert(usage)
CHARGED = select(*usage.c["account_id", "model", "day", "gpu_seconds", "succeeded"])
FOLD = f"""
WITH gone AS (DELETE FROM usage WHERE NOT folded RETURNING *)
INSERT INTO usage AS u (day, account_id, model, gpu_seconds, succeeded, folded)
SELECT days, account_id, model, sum(gpu_seconds), sum(succeeded), true
FROM gone, unnest(ARRAY[day, {EVER}]) days GROUP BY 1, 2, 3
ON CONFLICT (day, account_id, model) WHERE folded DO UPDATE
SET gpu_seconds = u.gpu_seconds + excluded.gpu_seconds, succeeded = u.succeeded + excluded.succeeded"""


@dataclass(frozen=True)
class Total:
    account: str
    model: str
    gpu_seconds: float
    succeeded: int


def charge(tx: Tx, account_id: int, model: str, gpu_seconds: float, *, succeeded: bool) -> None:
    if gpu_seconds or succeeded:
        tx.run(CHARGE, account_id=account_id, model=model, gpu_seconds=gpu_seconds, succeeded=int(succeeded))


def fold(tx: Tx) -> None:
    """Add the appended rows into their day's row, and into that of all time."""
    if tx.try_lock(FOLD_LOCK):
        tx.run(FOLD)


def forget_account(tx: Tx, account_id: int) -> None:
    tx.lock(FOLD_LOCK)  # or a fold could put back rows that this doesn't see
    tx.run(delete(usage).where(usage.c.account_id == account_id))


def totals(tx: Tx) -> list[Total]:
    """Sum the usage of all time, for the attempts that have ended."""
    of_all_time = usage.c.day == literal_column(EVER, Date)
    rows = union_all(CHARGED.where(usage.c.folded, of_all_time), CHARGED.where(~usage.c.folded)).subquery()
    return tx.all(Total, _sums(rows))


def of(tx: Tx, account_id: int | None, since: date, until: date) -> list[Usage]:
    """List an account's usage by day, or with none, everyone's. Both days are included; open attempts count today."""
    # Folded and unfolded rows each have an index of their own.
    rows = union_all(CHARGED.where(usage.c.folded), CHARGED.where(~usage.c.folded), _open_attempts()).subquery()
    wanted = _sums(rows).add_columns(rows.c.day).group_by(rows.c.day).where(rows.c.day.between(since, until))
    if account_id is not None:
        wanted = wanted.where(rows.c.account_id == account_id)
    return sorted(tx.all(Usage, wanted), key=lambda row: (row.day, row.account, row.model))


def _open_attempts() -> Select[*tuple[Any, ...]]:
    """The running jobs, in the columns of `CHARGED`."""
    job = jobs.alias("j")
    seconds = literal_column(f"({OPEN_SECONDS})", Double)
    no_successes = literal_column("0::bigint", BigInteger)
    columns = select(job.c.account_id, job.c.model, literal_column(TODAY, Date), seconds, no_successes)
    return columns.where(job.c.status == literal_column("'running'"), seconds > 0)


def _sums(rows: Subquery) -> Select[*tuple[Any, ...]]:
    return (
        select(
            accounts.c.name.label("account"),
            rows.c.model,
            func.sum(rows.c.gpu_seconds).label("gpu_seconds"),
            func.sum(rows.c.succeeded).cast(BigInteger).label("succeeded"),
        )
        .join_from(rows, accounts, accounts.c.id == rows.c.account_id)
        .group_by(accounts.c.name, rows.c.model)
    )
