"""GPU-seconds by account, model and day. Deleting a job doesn't undo its charge."""

from datetime import date

from farm.server.db import Row, Tx
from farm.spec.fleet import Usage

SUMS = """a.name AS account, model, sum(gpu_seconds) AS gpu_seconds, sum(succeeded)::bigint AS succeeded
FROM (SELECT * FROM usage WHERE folded AND {days} UNION ALL SELECT * FROM usage WHERE NOT folded) u
JOIN accounts a ON a.id = account_id"""
EVER = "'-infinity'::date"
"""The day of the rows that hold the totals of all time."""


def charge(tx: Tx, job: Row, gpu_seconds: float, succeeded: bool) -> None:
    if gpu_seconds or succeeded:
        tx.run(
            """INSERT INTO usage (account_id, model, gpu_seconds, succeeded)
               VALUES (%(account)s, %(model)s, %(seconds)s, %(succeeded)s)""",
            account=job["account_id"],
            model=job["model"],
            seconds=gpu_seconds,
            succeeded=int(succeeded),
        )


def fold(tx: Tx) -> None:
    if tx.try_lock("fold usage"):
        tx.run(
            f"""WITH gone AS (DELETE FROM usage WHERE NOT folded RETURNING *)
               INSERT INTO usage AS u (day, account_id, model, gpu_seconds, succeeded, folded)
               SELECT days, account_id, model, sum(gpu_seconds), sum(succeeded), true
               FROM gone, unnest(ARRAY[day, {EVER}]) days GROUP BY 1, 2, 3
               ON CONFLICT (day, account_id, model) WHERE folded DO UPDATE
               SET gpu_seconds = u.gpu_seconds + excluded.gpu_seconds, succeeded = u.succeeded + excluded.succeeded"""
        )


def totals(tx: Tx) -> list[Row]:
    return tx.all(f"SELECT {SUMS.format(days=f'day = {EVER}')} GROUP BY 1, 2")


def of(tx: Tx, account_id: int | None, since: date, until: date) -> list[Usage]:
    """Both days are included. With no account, everyone's."""
    rows = tx.all(
        f"""SELECT day, {SUMS.format(days="day BETWEEN %(since)s AND %(until)s")}
            WHERE day BETWEEN %(since)s AND %(until)s AND account_id = coalesce(%(account)s, account_id)
            GROUP BY 1, 2, 3""",
        account=account_id,
        since=since,
        until=until,
    )
    return sorted((Usage(**row) for row in rows), key=lambda usage: (usage.day, usage.account, usage.model))
