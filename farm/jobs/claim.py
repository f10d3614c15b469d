"""Which queued job goes next: the highest priority, then the oldest."""

from collections.abc import Collection
from dataclasses import dataclass

from farm.db import Row, Tx
from farm.jobs import transitions
from farm.jobs.lease import Lease
from farm.spec.thrift import Thrift

READY = "status = 'queued' AND not_before <= now()"
ORDER = "ORDER BY -priority, seq LIMIT 1"


@dataclass(frozen=True)
class Waiting:
    model: str
    shape: str
    priority: int
    thrift: int


@dataclass(frozen=True)
class Claim:
    lease: Lease
    model: str
    request: Row
    shape: str
    thrift: Thrift
    priority: int


def peek(tx: Tx, unfit: Collection[str]) -> Waiting | None:
    row = tx.first(
        f"SELECT model, shape, priority, thrift FROM jobs WHERE {READY} AND model <> ALL(%(unfit)s) {ORDER}",
        unfit=list(unfit),
    )
    return Waiting(**row) if row else None


def claim(tx: Tx, worker: str, lease_seconds: float, model: str, joining: str | None, floor: int) -> Claim | None:
    """The best job for a model, of at least priority `floor`. `joining` is the shape that is already rendering."""
    fits = "AND shape = %(shape)s AND thrift = 0" if joining else ""
    row = tx.first(
        f"""SELECT id FROM jobs WHERE {READY} AND model = %(model)s AND -priority <= %(bound)s {fits}
            {ORDER} FOR NO KEY UPDATE SKIP LOCKED""",
        model=model,
        shape=joining,
        bound=-floor,
    )
    if row is None:
        return None
    job = transitions.start(tx, row["id"], worker, lease_seconds)
    lease = Lease(job["id"], job["attempt"])
    return Claim(lease, model, job["request"], job["shape"], Thrift(job["thrift"]), job["priority"])
