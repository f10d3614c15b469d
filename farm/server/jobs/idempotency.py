"""`Idempotency-Key`: the same key and body give the same job or batch, for as long as any of it exists."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sqlalchemy import bindparam, func, select, union_all
from sqlalchemy.dialects.postgresql import aggregate_order_by, insert

from farm.server.db import Tx
from farm.server.db.schema import batch_keys, idempotency_keys, jobs
from farm.spec.errors import Conflict
from farm.spec.request import JobRequest

EARLIER_JOB = (
    select(idempotency_keys.c.digest, jobs.c.id, jobs.c.batch_id)
    .join_from(idempotency_keys, jobs)
    .where(idempotency_keys.c.account_id == bindparam("account_id"), idempotency_keys.c.key == bindparam("key"))
)
EARLIER_BATCH = (
    select(batch_keys.c.digest, jobs.c.id, jobs.c.batch_id)
    .join_from(batch_keys, jobs, jobs.c.batch_id == batch_keys.c.batch_id)
    .where(batch_keys.c.account_id == bindparam("account_id"), batch_keys.c.key == bindparam("key"))
)
EARLIER = union_all(EARLIER_JOB, EARLIER_BATCH).limit(1)
BATCH_OF_JOB = select(jobs.c.batch_id).where(jobs.c.id == bindparam("job_id"))


def digest_of(path: str, requests: Iterable[JobRequest]) -> str:
    """The hash of `[path, requests]` as JSON, made a request at a time. Digests are stored, so it can't change."""
    digest = hashlib.sha256(f"[{json.dumps(path)}, [".encode())
    for index, request in enumerate(requests):
        if index:
            digest.update(b", ")
        digest.update(json.dumps(request.model_dump(mode="json", exclude_defaults=True), sort_keys=True).encode())
    digest.update(b"]]")
    return digest.hexdigest()


@dataclass(frozen=True)
class Submitted:
    """The first job that a submission made."""

    id: str
    batch_id: str | None


@dataclass(frozen=True)
class KeyUse(Submitted):
    digest: str


@dataclass(frozen=True)
class Idempotency:
    account_id: int
    key: str
    digest: str

    @classmethod
    def of_requests(cls, account_id: int, key: str, path: str, requests: Iterable[JobRequest]) -> Self:
        return cls(account_id, key, digest_of(path, requests))

    def earlier(self, tx: Tx) -> Submitted | None:
        """A job that this key has already made.

        A second use of the key waits here until the first has committed.
        """
        tx.lock(self.key, self.account_id)
        use = tx.first(KeyUse, EARLIER, account_id=self.account_id, key=self.key)
        if use and use.digest != self.digest:
            message = "This Idempotency-Key was used for another request. Use a new key."
            raise Conflict(message, "Idempotency-Key", code="idempotency_conflict")
        return use

    def remember(self, tx: Tx, job_id: str) -> None:
        """Tie the key to the job, and to its batch if it has one."""
        tx.run(insert(idempotency_keys), **vars(self), job_id=job_id)
        if batch_id := tx.one(str, BATCH_OF_JOB, job_id=job_id):
            self._remember_batch(tx, batch_id)

    def _remember_batch(self, tx: Tx, batch_id: str) -> None:
        in_order = func.array_agg(aggregate_order_by(jobs.c.id, jobs.c.seq))
        job_ids = select(in_order).where(jobs.c.batch_id == batch_id).scalar_subquery()
        new = insert(batch_keys).values(**vars(self), batch_id=batch_id, job_ids=job_ids)
        replaced = {name: new.excluded[name] for name in ("digest", "batch_id", "job_ids")}
        tx.run(new.on_conflict_do_update(index_elements=["account_id", "key"], set_=replaced))


def submitted_job_ids(tx: Tx, batch_id: str) -> list[str] | None:
    """The jobs that a batch with a key began with, in order, those since deleted too."""
    return tx.first(list, select(batch_keys.c.job_ids).where(batch_keys.c.batch_id == batch_id))
