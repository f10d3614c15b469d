"""Taking jobs, or parts of them, from a lane."""

from dataclasses import dataclass
from typing import Any

from farm.server.db import ByIndex, Tx
from farm.server.jobs import job_row, parts, split, transitions
from farm.server.jobs.job_row import JobRow
from farm.server.jobs.lease import Lease
from farm.server.queue import lanes
from farm.server.queue.lanes import DUE, Lane
from farm.server.queue.rank import Rank
from farm.spec.memory_mode import MemoryMode

LOOKAHEAD = 256
"""How far down a lane a worker looks for jobs of the shape that it is rendering."""

TAKE = ByIndex(f"""
SELECT j.id, j.parts FROM (SELECT id, shape, thrift, priority FROM jobs
                  WHERE {DUE} AND model = %(model)s AND account_id = %(account_id)s AND priority >= %(priority)s
                  ORDER BY priority DESC, seq LIMIT {LOOKAHEAD}) q,
LATERAL (SELECT id, parts FROM jobs
         WHERE id = q.id AND {transitions.FREE} FOR NO KEY UPDATE SKIP LOCKED) j
WHERE %(joining)s::text IS NULL OR (q.shape = %(joining)s AND q.thrift = 0) LIMIT %(most)s""")


@dataclass(frozen=True)
class Claim:
    """A job, or a part of one, that a worker now holds."""

    lease: Lease
    model: str
    request: dict[str, Any]
    shape: str
    memory_mode: MemoryMode
    rank: Rank
    seq: int
    parts: int = 1
    """How many the job has."""
    request_id: str | None = None

    @property
    def account_id(self) -> int:
        return self.rank.account_id


@dataclass(frozen=True)
class Claimant:
    id: str
    gpu_mb: int
    lease_seconds: float


@dataclass(frozen=True)
class _Locked:
    id: str
    parts: int


def take(tx: Tx, worker: Claimant, lane: Lane, joining: str | None = None, most: int = 1) -> list[Claim]:
    """Claim a lane's first jobs or parts that nobody is taking. `joining` is a shape that they must have."""
    if lane.cap:
        if not tx.try_lock(f"cap {lane.account_id}"):
            return []
        most = max(0, min(most, lane.cap - lanes.running(tx, lane.account_id)))
    wants_first_job = most == 1 and joining is None and not lane.spare_parts
    if wants_first_job:  # which is usually still free, and then needs no search
        job = transitions.start_if_free(tx, lane.job_id, worker.id, worker.lease_seconds, worker.gpu_mb)
        if job:
            return [_claim(job, Lease(job.id, job.attempt), lane)]
    return _search(tx, worker, lane, joining, most)


def _search(tx: Tx, worker: Claimant, lane: Lane, joining: str | None, most: int) -> list[Claim]:
    claims: list[Claim] = []
    whole_ids: list[str] = []
    for locked in tx.all(_Locked, TAKE, **vars(lane), gpu_mb=worker.gpu_mb, joining=joining, most=most):
        room = most - len(claims) - len(whole_ids)
        if locked.parts > 1:
            claims += _take_parts(tx, worker, lane, locked.id, room, is_stacking=joining is not None)
        elif room:
            whole_ids.append(locked.id)
    if whole_ids:
        started = transitions.start(tx, whole_ids, worker.id, worker.lease_seconds)
        claims += [_claim(job, Lease(job.id, job.attempt), lane) for job in started]
    return sorted(claims, key=lambda claim: claim.seq)


def _take_parts(tx: Tx, worker: Claimant, lane: Lane, job_id: str, most: int, *, is_stacking: bool) -> list[Claim]:
    if is_stacking and (found := parts.of(tx, job_id)):
        most = min(most, parts.even_share(found, worker.id))
    if not most:
        return []
    job = tx.one(JobRow, job_row.LOCK, job_id=job_id)
    leases = split.start_parts(tx, job, worker.id, worker.lease_seconds, most)
    return [_claim(job, lease, lane) for lease in leases]


def _claim(job: JobRow, lease: Lease, lane: Lane) -> Claim:
    return Claim(
        lease=lease,
        model=job.model,
        request=job.request,
        shape=job.shape,
        memory_mode=MemoryMode(job.thrift),
        rank=Rank(job.account_id, job.priority, lane.ceiling),
        seq=job.seq,
        parts=job.parts,
        request_id=job.request_id,
    )
