"""An account's jobs in the orders that pages and other clients show them. Each read costs a page, not a history."""

from farm.server.db import Row, Tx
from farm.server.jobs import records
from farm.server.queue import queue_counts
from farm.server.queue.lanes import RUNNING


def videos(tx: Tx, account_id: int, after: str | None, limit: int, oldest: bool) -> list[Row]:
    """The jobs of video models, and of those with no card. Newest first, or oldest, and with no place in the queue."""
    models = "ARRAY(SELECT name FROM models WHERE NOT removed AND coalesce(card->>'kind', 'video') = 'video')"
    conditions = ["j.account_id = %(account)s", f"j.model = ANY({models})"]
    if cursor := records.cursor_at(tx, account_id, after):
        conditions.append(f"j.seq {'>' if oldest else '<'} %(seq)s")
    clauses = f"WHERE {' AND '.join(conditions)} ORDER BY j.seq {'' if oldest else 'DESC'} LIMIT %(limit)s"
    return tx.all(f"{records.MANY} {clauses}", account=account_id, limit=limit, **cursor)


def unfinished(tx: Tx, account_id: int) -> Row:
    """How many are `queued`, and how many `running`."""
    running = tx.one(f"SELECT {RUNNING.format(account='%(account)s')} AS running", account=account_id)
    return running | {"queued": queue_counts.queued_for(tx, account_id)}
