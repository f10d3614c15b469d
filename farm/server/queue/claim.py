"""Taking jobs from a lane."""

from dataclasses import dataclass
from typing import Self

from farm.server.db import Row, Tx
from farm.server.jobs import transitions
from farm.server.jobs.lease import Lease
from farm.server.queue.lanes import DUE, RUNNING, Lane
from farm.spec.memory_mode import MemoryMode

LOOKAHEAD = 256
"""How far down a lane a worker looks for jobs of the shape that it is rendering."""

# The inner test says "queued" in words that match no partial index. A planner that believed one of those
# to be empty would scan it, in place of looking the id up.
TAKE = f"""
SELECT j.id FROM (SELECT id, shape, thrift, priority FROM jobs
                  WHERE {DUE} AND model = %(model)s AND account_id = %(account_id)s AND priority >= %(priority)s
                  ORDER BY priority DESC, seq LIMIT {LOOKAHEAD}) q,
LATERAL (SELECT id FROM jobs WHERE id = q.id AND finished_at IS NULL AND lease_until IS NULL AND not_before <= now()
         FOR NO KEY UPDATE SKIP LOCKED) j
WHERE %(joining)s::text IS NULL OR (q.shape = %(joining)s AND q.thrift = 0) LIMIT %(most)s"""


@dataclass(frozen=True)
class Claim:
    lease: Lease
    model: str
    request: Row
    shape: str
    thrift: MemoryMode
    priority: int
    account_id: int

    @classmethod
    def of(cls, job: Row) -> Self:
        lease, thrift = Lease(job["id"], job["attempt"]), MemoryMode(job["thrift"])
        return cls(lease, job["model"], job["request"], job["shape"], thrift, job["priority"], job["account_id"])


@dataclass(frozen=True)
class Claimant:
    id: str
    gpu_mb: int
    lease_seconds: float


def take(tx: Tx, worker: Claimant, lane: Lane, joining: str | None = None, most: int = 1) -> list[Claim]:
    """The first jobs that nobody else is taking. `joining` is a shape that they must be able to share calls with."""
    if lane.cap:
        if not tx.try_lock(f"cap {lane.account_id}"):
            return []
        running = tx.one(f"SELECT {RUNNING.format(account='%(id)s')} AS n", id=lane.account_id)["n"]
        most = max(0, min(most, lane.cap - running))
    ids = [row["id"] for row in tx.all(TAKE, **vars(lane), gpu_mb=worker.gpu_mb, joining=joining, most=most)]
    return [Claim.of(job) for job in transitions.start(tx, ids, worker.id, worker.lease_seconds)] if ids else []
