"""The queue as workers see it: a lane for each model and account, in order of priority and then age.

A running job stays in its lane while any of its parts waits.

Reading it costs a few index lookups a lane, however many jobs wait. The worker's scheduler/policy.py
chooses among the lanes.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from sqlalchemy import ARRAY, BigInteger, ColumnElement, Select, Table, all_, bindparam, exists, func, select, text

from farm.server.db import ByIndex, Tx
from farm.server.db.schema import CLAIMABLE, jobs, tallies
from farm.server.queue.rank import Rank

NEVER = "'9000-01-01 00:00+00'"
"""The `not_before` of a job that waits for another. Released triggers and indexes know a blocked job by it."""
# As a subquery, the number is hidden from the planner, which would otherwise plan every call anew.
DUE = f"{CLAIMABLE} AND not_before <= now() AND needs_mb <= (SELECT %(gpu_mb)s::int)"
RUNNING = """(SELECT coalesce(sum(greatest(held_parts, 1)), 0) FROM jobs r
              WHERE r.account_id = {account} AND r.status = 'running')"""
"""Each part that is being rendered counts as a job, since it may have a GPU of its own."""
HAS_SPARE_PARTS = "status = 'running' AND spare_parts > 0"
SERVED = """(SELECT extract(epoch FROM started_at)::float FROM jobs s
             WHERE s.account_id = {account} AND started_at IS NOT NULL ORDER BY started_at DESC LIMIT 1)"""

_FIRST_DUE = f"""SELECT id, model, account_id, priority, seq, shape, thrift, not_before, spare_parts FROM jobs
                 WHERE {DUE} {{after}} ORDER BY model, account_id, priority DESC, seq LIMIT 1"""
# Each round of the recursion skips along the index to the first job of the next lane.
HEADS = ByIndex(f"""
WITH RECURSIVE heads AS (
    ({_FIRST_DUE.format(after="")})
    UNION ALL
    SELECT following.* FROM heads h,
    LATERAL ({_FIRST_DUE.format(after="AND (model, account_id) > (h.model, h.account_id)")}) following
)
SELECT h.id AS job_id, h.model, h.account_id, h.priority, h.seq, h.shape, h.thrift AS memory_mode, a.cap, a.ceiling,
       extract(epoch FROM not_before)::float AS ready_at, h.spare_parts,
       (SELECT version FROM models WHERE name = h.model),
       coalesce({SERVED.format(account="h.account_id")}, 0) AS served_at,
       CASE WHEN cap > 0 OR (SELECT min(account_id) < max(account_id) FROM heads)
            THEN {RUNNING.format(account="h.account_id")} ELSE 0 END AS running
FROM heads h,
LATERAL (SELECT max_running AS cap, max_priority AS ceiling FROM accounts WHERE id = h.account_id LIMIT 1) a
WHERE NOT (SELECT paused FROM models WHERE name = h.model)""")


def _any_waiting(test: Callable[[Table], ColumnElement[bool]]) -> Select[bool]:
    """Whether a queued job passes a test, or a running one that has parts waiting."""
    any_queued = select(func.coalesce(func.sum(tallies.c.queued), 0) > 0).where(test(tallies))
    return select(any_queued.scalar_subquery() | exists().where(text(HAS_SPARE_PARTS), test(jobs)))


_ACCOUNT_IDS = bindparam("account_ids", type_=ARRAY(BigInteger))
ANY_ABOVE = _any_waiting(lambda table: table.c.priority > bindparam("priority"))
ANY_BESIDES = _any_waiting(lambda table: table.c.account_id != all_(_ACCOUNT_IDS))


@dataclass(frozen=True)
class Lane:
    """One account's due jobs for one model, with the facts of the first."""

    model: str
    version: int
    job_id: str
    account_id: int
    priority: int
    seq: int
    shape: str
    memory_mode: int
    ready_at: float
    served_at: float
    """When a job of its account last started."""
    running: int
    """Its account's running jobs. They go uncounted if it has no cap and nobody else is waiting."""
    cap: int
    """Its account's `max_running`, or 0."""
    ceiling: int
    """Its account's `max_priority`."""
    spare_parts: int = 0
    """Those of its first job that wait, and that the count of queued jobs leaves out."""

    @property
    def rank(self) -> Rank:
        return Rank(self.account_id, self.priority, self.ceiling)


def open_to(tx: Tx, gpu_mb: int) -> list[Lane]:
    """The lanes, less those of paused models and of accounts that are at their cap."""
    lanes = tx.all(Lane, HEADS, gpu_mb=gpu_mb)
    return [lane for lane in lanes if not lane.cap or lane.running < lane.cap]


def any_above(tx: Tx, priority: int) -> bool:
    return tx.one(bool, ANY_ABOVE, priority=priority)


def any_besides(tx: Tx, account_ids: Collection[int]) -> bool:
    """Whether some other account has a job queued."""
    return tx.one(bool, ANY_BESIDES, account_ids=list(account_ids))


def running(tx: Tx, account_id: int) -> int:
    return tx.one(int, ByIndex(f"SELECT {RUNNING.format(account='%(account)s')}"), account=account_id)
