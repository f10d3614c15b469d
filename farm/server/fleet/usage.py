"""GPU-seconds by account, model and day. Deleting a job doesn't undo its charge."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Date,
    Select,
    Subquery,
    func,
    insert,
    literal_column,
    select,
    union_all,
)

from farm.server.db import Tx
from farm.server.db.schema import accounts, usage
from farm.spec.fleet import Usage

EVER = "'-infinity'::date"
"""The day of the rows that hold the totals of all time."""
CHARGE = insert(usage)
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
    if tx.try_lock("fold usage"):
        tx.run(FOLD)


def totals(tx: Tx) -> list[Total]:
    rows = _rows(usage.c.folded & (usage.c.day == literal_column(EVER, Date)), ~usage.c.folded)
    return tx.all(Total, _sums(rows))


def of(tx: Tx, account_id: int | None, since: date, until: date) -> list[Usage]:
    """Day by day, with both days included. With no account, everyone's."""
    wanted: ColumnElement[bool] = usage.c.day.between(since, until)
    if account_id is not None:
        wanted &= usage.c.account_id == account_id
    rows = _rows(usage.c.folded & wanted, ~usage.c.folded & wanted)
    found = tx.all(Usage, _sums(rows).add_columns(rows.c.day).group_by(rows.c.day))
    return sorted(found, key=lambda row: (row.day, row.account, row.model))


def _rows(folded: ColumnElement[bool], unfolded: ColumnElement[bool]) -> Subquery:
    """Two selects, since each kind of row has an index of its own."""
    return union_all(select(usage).where(folded), select(usage).where(unfolded)).subquery()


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
