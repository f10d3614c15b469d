"""The queue as workers see it: a lane for each model and account, in order of priority and then age.

Reading it costs a few index lookups a lane, however many jobs wait. supervisor/dispatch.py chooses among the lanes.
"""

from dataclasses import dataclass

from farm.server.db import Tx

NEVER = "'9000-01-01 00:00+00'"
"""The `not_before` of a job that waits for another."""
READY = f"status = 'queued' AND not_before < {NEVER}"
"""Spelled as the partial indexes spell it."""
DUE = f"{READY} AND not_before <= now() AND needs_mb <= %(gpu_mb)s"
RUNNING = "(SELECT count(*) FROM jobs r WHERE r.account_id = {account} AND r.status = 'running')"
SERVED = """(SELECT extract(epoch FROM started_at)::float FROM jobs s
             WHERE s.account_id = {account} AND started_at IS NOT NULL ORDER BY started_at DESC LIMIT 1)"""

_FIRST = f"""SELECT model, account_id, priority, seq, shape, thrift, not_before FROM jobs WHERE {DUE} {{after}}
             ORDER BY model, account_id, priority DESC, seq LIMIT 1"""
HEADS = f"""
WITH RECURSIVE heads AS (
    ({_FIRST.format(after="")})
    UNION ALL SELECT n.* FROM heads h,
    LATERAL ({_FIRST.format(after="AND (model, account_id) > (h.model, h.account_id)")}) n
)
SELECT h.model, h.account_id, h.priority, h.seq, h.shape, h.thrift, extract(epoch FROM not_before)::float AS ready_at,
       (SELECT version FROM models WHERE name = h.model), cap,
       coalesce({SERVED.format(account="h.account_id")}, 0) AS served_at,
       CASE WHEN cap > 0 OR (SELECT min(account_id) < max(account_id) FROM heads)
            THEN {RUNNING.format(account="h.account_id")} ELSE 0 END AS running
FROM heads h, LATERAL (SELECT max_running AS cap FROM accounts WHERE id = h.account_id LIMIT 1) a
WHERE NOT (SELECT paused FROM models WHERE name = h.model)"""


@dataclass(frozen=True)
class Lane:
    """With the facts of its first job."""

    model: str
    version: int
    account_id: int
    priority: int
    seq: int
    shape: str
    thrift: int
    ready_at: float
    served_at: float
    """When a job of its account last started."""
    running: int
    """Its account's running jobs. They go uncounted if it has no cap and nobody else is waiting."""
    cap: int


def any_above(tx: Tx, priority: int) -> bool:
    """The cheap question, for a worker that has no room."""
    statement = "SELECT coalesce(sum(queued), 0) > 0 AS found FROM tallies WHERE priority > %(priority)s"
    return bool(tx.one(statement, priority=priority)["found"])


def open_to(tx: Tx, gpu_mb: int) -> list[Lane]:
    """Less those of paused models, and of accounts that are at their cap."""
    lanes = (Lane(**row) for row in tx.all(HEADS, gpu_mb=gpu_mb))
    return [lane for lane in lanes if not lane.cap or lane.running < lane.cap]
