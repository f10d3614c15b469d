"""How much is queued, without counting it. Triggers append each change to `tallies`, and a sum gives the total."""

from sqlalchemy import BigInteger, bindparam, func, select

from farm.server.db import Tx
from farm.server.db.schema import tallies

QUEUED_FOR = select(func.coalesce(func.sum(tallies.c.queued + tallies.c.blocked), 0).cast(BigInteger)).where(
    tallies.c.account_id == bindparam("account_id")
)
FOLD = """
WITH gone AS (
    DELETE FROM tallies WHERE (account_id, model, priority) IN
        (SELECT account_id, model, priority FROM tallies GROUP BY 1, 2, 3 HAVING count(*) > 1)
    RETURNING *)
INSERT INTO tallies
SELECT account_id, model, priority, sum(queued), sum(blocked), CASE WHEN sum(queued) > 0 THEN sum(work) ELSE 0 END
FROM gone GROUP BY 1, 2, 3 HAVING sum(queued + blocked) > 0"""


def queued_for(tx: Tx, account_id: int) -> int:
    """An account's queued jobs, those that wait for other jobs included."""
    return tx.one(int, QUEUED_FOR, account_id=account_id)


def fold(tx: Tx) -> None:
    """Replace the appended rows by their sums. Readers get the same totals from before or from after."""
    if tx.try_lock("fold tallies"):
        tx.run(FOLD)
