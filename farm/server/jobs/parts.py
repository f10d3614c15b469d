"""The rows of a split job's parts, which any workers render at once.

`Plan.part` says which windows a part has. It waits, is held by an open attempt, or is done. A job of
one part has no rows here: its own row holds its lease. Only `renew` may be called without the job's row locked.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import bindparam, delete, func, insert, select, update

from farm.server.db import ByIndex, Tx, as_json, planned_once
from farm.server.db.schema import parts
from farm.server.jobs.lease import Lease
from farm.spec.job import Metrics, Progress

OF_JOB = select(parts).where(parts.c.job_id == bindparam("job_id")).order_by(parts.c.number)
RENEW = ByIndex(f"""
UPDATE parts p SET lease_until = now() + make_interval(secs => %(lease)s),
                   progress = coalesce(c.progress, p.progress), metrics = coalesce(c.metrics, p.metrics)
FROM json_to_recordset(%(changes)s) AS c (id text, part int, attempt int, progress jsonb, metrics jsonb),
LATERAL (SELECT FROM parts WHERE (job_id, number, attempt) = (c.id, c.part, c.attempt)
         FOR NO KEY UPDATE SKIP LOCKED) locked
WHERE (p.job_id, p.number) = (c.id, c.part) AND p.job_id = ANY({planned_once("ids")})""")
LOCK_LAPSED = (
    select(parts.c.job_id, parts.c.attempt, parts.c.number.label("part"))
    .where(parts.c.job_id == bindparam("job_id"), parts.c.lease_until < func.now())
    .with_for_update(key_share=True, skip_locked=True)
)


@dataclass(frozen=True)
class Part:
    """The fields are columns of `schema.parts`, which says what each means."""

    number: int
    done: bool = False
    attempt: int | None = None
    worker: str | None = None
    lease_until: datetime | None = None
    checkpoint: int = 0
    share: float | None = None
    progress: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None

    @property
    def is_held(self) -> bool:
        return self.attempt is not None

    @property
    def waits(self) -> bool:
        return not (self.done or self.is_held)


def of(tx: Tx, job_id: str) -> list[Part]:
    return tx.all(Part, OF_JOB, job_id=job_id)


def create(tx: Tx, job_id: str, count: int) -> list[Part]:
    """Make a job's parts. That is left to its first claim, so that submitting costs nothing more."""
    tx.run(insert(parts).values([{"job_id": job_id, "number": number} for number in range(count)]))
    return [Part(number) for number in range(count)]


def even_share(found: Sequence[Part], worker: str) -> int:
    """How many more a worker may take, so that those on the job end together."""
    holders = [part.worker for part in found if part.is_held]
    unfinished = sum(not part.done for part in found)
    return max(0, math.ceil(unfinished / len({worker, *holders})) - holders.count(worker))


def give(tx: Tx, lease: Lease, worker: str, lease_seconds: float) -> None:
    """Let an attempt hold its part."""
    until = func.now() + timedelta(seconds=lease_seconds)
    change(tx, lease.job_id, lease.part, attempt=lease.attempt, worker=worker, lease_until=until, metrics=None)


def change(tx: Tx, job_id: str, number: int | None, **values: object) -> None:
    tx.run(update(parts).where(parts.c.job_id == job_id, parts.c.number == number).values(**values))


def release(tx: Tx, job_id: str, number: int | None = None) -> float:
    """Take a part, or all that are held, from their attempts. Returns the GPU-seconds that those used."""
    held = update(parts).where(parts.c.job_id == job_id, parts.c.attempt.is_not(None))
    if number is not None:
        held = held.where(parts.c.number == number)
    used = func.coalesce(parts.c.metrics["gpu_seconds"].as_float(), 0)
    return sum(tx.all(float, held.values(attempt=None, worker=None, lease_until=None).returning(used)))


def forget(tx: Tx, job_id: str) -> None:
    tx.run(delete(parts).where(parts.c.job_id == job_id))


def renew(tx: Tx, reports: Collection[tuple[Lease, Progress | None, Metrics | None]], lease_seconds: float) -> None:
    """Extend leases. This needs no lock on a job's row, so a frozen worker that has one costs the others nothing."""
    changes = [
        {"id": lease.job_id, "part": lease.part, "attempt": lease.attempt, "progress": progress, "metrics": metrics}
        for lease, progress, metrics in reports
    ]
    job_ids = [lease.job_id for lease, _, _ in reports]
    tx.run(RENEW, changes=as_json(changes), ids=job_ids, lease=lease_seconds)


def lapsed(tx: Tx, job_id: str) -> list[Lease]:
    """Lock the parts whose leases have run out, less any that is being renewed."""
    return tx.all(Lease, LOCK_LAPSED, job_id=job_id)
