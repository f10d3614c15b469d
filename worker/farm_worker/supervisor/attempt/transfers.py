"""An attempt's dealings with Postgres and S3, each repeated for as long as the service is away."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from farm.server.db import Tx
from farm.server.jobs.artifacts import Artifact, Role
from farm.server.jobs.lease import Lease
from farm.server.services import Services
from farm.server.storage import ledger
from farm.spec.errors import LeaseLost, Unavailable

OUTAGE_SECONDS = 600
"""After this long the job is handed back, in case the trouble is this worker's alone."""

Result = TypeVar("Result")
Rest = ParamSpec("Rest")


class Transfers:
    def __init__(self, services: Services, lease: Lease, lost: threading.Event) -> None:
        self._db, self._bucket, self._lease, self._lost = services.db, services.bucket, lease, lost
        self._uncommitted: list[str] = []
        self._left_because: str | None = None

    def leave_bucket(self, cause: str) -> None:
        """From now on every transfer raises `Unavailable` with this cause. Postgres is still waited for."""
        self._left_because = cause

    def write(
        self, change: Callable[Concatenate[Tx, Lease, Rest], Result], /, *args: Rest.args, **kwargs: Rest.kwargs
    ) -> Result:
        """One fenced transaction, which takes over the objects uploaded since the last."""

        def transact() -> Result:
            with self._db.begin() as tx:
                return change(tx, self._lease, *args, **kwargs)

        result = self._repeat(transact, needs_bucket=False)
        self._uncommitted.clear()
        return result

    def upload(
        self, path: Path, role: Role, part: int, facts: dict[str, Any], content_type: str = "application/octet-stream"
    ) -> Artifact:
        key = self._bucket.key("jobs", self._lease.job_id, self._lease.attempt, f"{role}s", path.name)

        def put() -> None:
            self._record(key)
            with path.open("rb") as file:
                self._bucket.upload(key, file, content_type)

        self._uncommitted.append(key)
        self.persist(put)
        return Artifact(role, part, key, facts)

    def download(self, key: str, path: Path) -> None:
        self.persist(lambda: self._bucket.download(key, path))

    def abandon(self) -> None:
        """A worker that was frozen may have written an object after the keeper swept its key, so offer it again."""
        for key in self._uncommitted:
            self._record(key)

    def _record(self, key: str) -> None:
        with self._db.begin() as tx:
            ledger.record(tx, key, self._lease.job_id, self._lease.attempt)

    def persist(self, action: Callable[[], Result]) -> Result:
        return self._repeat(action, needs_bucket=True)

    def _repeat(self, action: Callable[[], Result], *, needs_bucket: bool) -> Result:
        started = time.monotonic()
        while not self._lost.is_set():
            if needs_bucket and self._left_because:
                raise Unavailable(self._left_because)
            try:
                return action()
            except Unavailable:
                if (waited := time.monotonic() - started) > OUTAGE_SECONDS:
                    raise
                self._lost.wait(min(0.2 + waited / 4, 3))
        raise LeaseLost("The lease is gone.")
