"""Taking jobs from a lane."""

from dataclasses import dataclass
from typing import Any

from farm.server.db import ByIndex, Tx
from farm.server.jobs import transitions
from farm.server.jobs.lease import Lease
from farm.server.queue import lanes
from farm.server.queue.lanes import DUE, Lane
from farm.server.queue.rank import Rank
from farm.spec.memory_mode import MemoryMode

LOOKAHEAD = 256
"""How far down a lane a worker looks for jobs of the shape that it is rendering."""

# The inner test says "queued" in words that match no partial index. A planner that believed one of those
# to be empty would scan it, in place of looking the id up.
TAKE = ByIndex(f"""
SELECT j.id FROM (SELECT id, shape, thrift, priority FROM jobs
                  WHERE {DUE} AND model = %(model)s AND account_id = %(account_id)s AND priority >= %(priority)s
                  ORDER BY priority DESC, seq LIMIT {LOOKAHEAD}) q,
LATERAL (SELECT id FROM jobs WHERE id = q.id AND finished_at IS NULL AND lease_until IS NULL AND not_before <= now()
         FOR NO KEY UPDATE SKIP LOCKED) j
WHERE %(joining)s::text IS NULL OR (q.shape = %(joining)s AND q.thrift = 0) LIMIT %(most)s""")


@dataclass(frozen=True)
class Claim:
    """A job that a worker now holds."""

    lease: Lease
    model: str
    request: dict[str, Any]
    shape: str
    memory_mode: MemoryMode
    rank: Rank
    seq: int

    @property
    def account_id(self) -> int:
        return self.rank.account_id


@dataclass(frozen=True)
class Claimant:
    id: str
    gpu_mb: int
    lease_seconds: float


def take(tx: Tx, worker: Claimant, lane: Lane, joining: str | None = None, most: int = 1) -> list[Claim]:
    """Claim a lane's first jobs that nobody else is taking. `joining` is a shape that they must have."""
    if lane.cap:
        if not tx.try_lock(f"cap {lane.account_id}"):
            return []
        most = max(0, min(most, lane.cap - lanes.running(tx, lane.account_id)))
    job_ids = tx.all(str, TAKE, **vars(lane), gpu_mb=worker.gpu_mb, joining=joining, most=most)
    if not job_ids:
        return []
    return [
        Claim(
            lease=Lease(job.id, job.attempt),
            model=job.model,
            request=job.request,
            shape=job.shape,
            memory_mode=MemoryMode(job.thrift),
            rank=Rank(job.account_id, job.priority, lane.ceiling),
            seq=job.seq,
        )
        for job in transitions.start(tx, job_ids, worker.id, worker.lease_seconds)
    ]
