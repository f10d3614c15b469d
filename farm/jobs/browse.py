"""An account's jobs in the orders that pages and other clients show them. Each read costs a page, not a history."""

from collections.abc import Sequence

from farm.db import Row, Tx
from farm.fleet import tallies
from farm.jobs import records
from farm.jobs.lanes import RUNNING


def of_models(
    tx: Tx, account_id: int, models: Sequence[str], status: str | None, after: str | None, limit: int, oldest: bool
) -> list[Row]:
    """Newest first, or oldest. The records have no place in the queue."""
    conditions = ["j.account_id = %(account)s", "j.model = ANY(%(models)s)", *["j.status = %(status)s"] * bool(status)]
    if cursor := records.cursor_at(tx, account_id, after):
        conditions.append(f"j.seq {'>' if oldest else '<'} %(seq)s")
    return tx.all(
        f"{records.MANY} WHERE {' AND '.join(conditions)} ORDER BY j.seq {'' if oldest else 'DESC'} LIMIT %(limit)s",
        account=account_id,
        models=list(models),
        status=status,
        limit=limit,
        **cursor,
    )


def unfinished(tx: Tx, account_id: int) -> Row:
    """How many are `queued`, and how many `running`."""
    running = tx.one(f"SELECT {RUNNING.format(account='%(account)s')} AS running", account=account_id)
    return running | {"queued": tallies.queued_for(tx, account_id)}
