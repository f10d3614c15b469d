"""`Idempotency-Key`: the same key and body give the same job, for as long as that job exists."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

from farm.server.db import Row, Tx
from farm.spec.errors import Conflict


@dataclass(frozen=True)
class Idempotency:
    account_id: int
    key: str
    digest: str

    @classmethod
    def of(cls, account_id: int, key: str, content: Any) -> Self:
        return cls(account_id, key, hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest())

    def earlier(self, tx: Tx) -> Row | None:
        """The first job that this key made. A second use of the key waits here until the first has committed."""
        tx.lock(self.key, self.account_id)
        row = tx.first(
            """SELECT i.digest, j.id, j.batch_id FROM idempotency_keys i JOIN jobs j ON j.id = i.job_id
               WHERE i.account_id = %(account_id)s AND i.key = %(key)s""",
            **vars(self),
        )
        if row and row["digest"] != self.digest:
            message = "This Idempotency-Key was used for another request. Use a new key."
            raise Conflict(message, "Idempotency-Key", code="idempotency_conflict")
        return row

    def remember(self, tx: Tx, job_id: str) -> None:
        tx.run(
            """INSERT INTO idempotency_keys (account_id, key, digest, job_id)
               VALUES (%(account_id)s, %(key)s, %(digest)s, %(job)s)""",
            **vars(self),
            job=job_id,
        )
