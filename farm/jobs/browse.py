"""An account's jobs in the orders that pages and other clients show them. Each read costs a page, not a history."""

from collections.abc import Sequence

from farm.db import Row, Tx
from farm.jobs import records
from farm.spec.errors import NotFound


def of_models(
    tx: Tx, account_id: int, models: Sequence[str], status: str | None, after: str | None, limit: int, oldest: bool
) -> list[Row]:
    """Newest first, or oldest. The records have no place in the queue."""
    conditions = ["j.account_id = %(account)s", "j.model = ANY(%(models)s)", *["j.status = %(status)s"] * bool(status)]
    cursor = None
    if after:
        cursor = tx.first(
            "SELECT seq FROM jobs WHERE id = %(id)s AND account_id = %(account)s", id=after, account=account_id
        )
        if cursor is None:
            raise NotFound("The job named by `after` doesn't exist.", "after")
        conditions.append(f"j.seq {'>' if oldest else '<'} %(seq)s")
    return tx.all(
        f"{records.MANY} WHERE {' AND '.join(conditions)} ORDER BY j.seq {'' if oldest else 'DESC'} LIMIT %(limit)s",
        account=account_id,
        models=list(models),
        status=status,
        limit=limit,
        **(cursor or {}),
    )


def next_up(tx: Tx, account_id: int, limit: int) -> list[Row]:
    """The queued jobs that will start first."""
    return tx.all(
        f"""{records.ONE} WHERE j.account_id = %(account)s AND j.status = 'queued'
            ORDER BY -j.priority, j.seq LIMIT %(limit)s""",
        account=account_id,
        limit=limit,
    )


def unfinished(tx: Tx, account_id: int) -> Row:
    """How many are `queued`, and how many `running`."""
    count = "(SELECT count(*) FROM jobs WHERE account_id = %(account)s AND status = '{0}') AS {0}".format
    return tx.one(f"SELECT {count('queued')}, {count('running')}", account=account_id)
