"""How much is queued, without counting it. Triggers append each change to `tallies`, and a sum gives the total."""

from farm.server.db import Tx


def queued_for(tx: Tx, account_id: int) -> int:
    statement = "SELECT coalesce(sum(queued + blocked), 0)::bigint AS n FROM tallies WHERE account_id = %(account)s"
    return int(tx.one(statement, account=account_id)["n"])


def fold(tx: Tx) -> None:
    """Readers see the rows from before or from after, and the same sums either way."""
    if tx.try_lock("fold tallies"):
        tx.run(
            """WITH gone AS (
                   DELETE FROM tallies WHERE (account_id, model, priority) IN
                       (SELECT account_id, model, priority FROM tallies GROUP BY 1, 2, 3 HAVING count(*) > 1)
                   RETURNING *)
               INSERT INTO tallies
               SELECT account_id, model, priority, sum(queued), sum(blocked), sum(work) * (sum(queued) > 0)::int
               FROM gone GROUP BY 1, 2, 3 HAVING sum(queued + blocked) > 0"""
        )
