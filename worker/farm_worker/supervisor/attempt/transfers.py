"""An attempt's calls to Postgres and S3, each repeated for as long as the service is away."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from farm.server.db import Tx
from farm.server.jobs.artifacts import Artifact, Role
from farm.server.jobs.lease import Lease
from farm.server.services import Services
from farm.server.storage import ledger, objects
from farm.server.storage.bucket import BINARY, Check
from farm.server.storage.ledger import StoredObject
from farm.spec.errors import LeaseLost, Unavailable

OUTAGE_SECONDS = 600
"""After this long the job is handed back, in case the trouble is this worker's alone."""
LONGEST_PAUSE_SECONDS = 3
CHECK_SECONDS = 0.1

Result = TypeVar("Result")
Rest = ParamSpec("Rest")


class Transfers:
    def __init__(self, services: Services, lease: Lease, check: Check) -> None:
        """`check` raises `LeaseLost` once these transfers are no longer wanted."""
        self.check = check
        self._db = services.db
        self._bucket = services.bucket
        self._lease = lease
        self._uncommitted: list[StoredObject] = []

    def write(
        self,
        change: Callable[Concatenate[Tx, Lease, Rest], Result],
        /,
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> Result:
        """Run one fenced transaction, which takes over the objects uploaded since the last."""

        def transact() -> Result:
            with self._db.begin() as tx:
                return change(tx, self._lease, *args, **kwargs)

        result = self._repeat(transact)
        self._uncommitted.clear()
        return result

    def look_up(self, artifacts: Iterable[Artifact]) -> dict[str, StoredObject]:
        """The recorded sizes and hashes of some artifacts, by key."""
        keys = [artifact.key for artifact in artifacts]

        def read() -> dict[str, StoredObject]:
            with self._db.read() as tx:
                return ledger.look_up(tx, keys)

        return self._repeat(read) if keys else {}

    def upload(
        self,
        path: Path,
        role: Role,
        part: int,
        facts: dict[str, Any],
        content_type: str = BINARY,
        position: int = 0,
    ) -> Artifact:
        # Attempt numbers repeat after a database is restored, so the token keeps a key from being written twice.
        token = secrets.token_hex(4)
        key = self._bucket.key("jobs", self._lease.job_id, self._lease.attempt, token, f"{role}s", path.name)
        with path.open("rb") as file:
            stored = StoredObject.of(key, file)

        def put() -> None:
            self._record(stored)
            with path.open("rb") as file:
                self._bucket.upload(key, file, content_type, self.check)
            try:
                self.check()
            except LeaseLost:
                # Nobody waited for this upload, so the keeper may have swept its key already.
                self._record(stored)
                raise

        self._uncommitted.append(stored)
        self.call_bucket(put)
        return Artifact(role, part, key, facts, position)

    def download(self, stored: StoredObject, path: Path) -> None:
        """Raises `NotFound` if the object is missing or damaged."""
        self.call_bucket(lambda: objects.download(self._bucket, stored, path, self.check))

    def find_damaged(self, stored: list[StoredObject]) -> set[str]:
        """The keys of those that are missing or have the wrong size."""
        return self.call_bucket(lambda: objects.find_damaged(self._bucket, stored, read_whole=False))

    def call_bucket(self, action: Callable[[], Result]) -> Result:
        """Run an action that uses the bucket. Once it isn't wanted, don't wait even for a call that hangs."""
        return self._repeat(lambda: _run_in_thread(action, self.check))

    def abandon(self) -> None:
        """Offer the keeper again what was uploaded in vain. A frozen worker may write a key after it was swept."""
        with suppress(Unavailable):
            while self._uncommitted:
                self._record(self._uncommitted.pop())

    def _record(self, stored: StoredObject) -> None:
        with self._db.begin() as tx:
            ledger.record_content(tx, stored, self._lease.job_id, self._lease.attempt)

    def _repeat(self, action: Callable[[], Result]) -> Result:
        started = time.monotonic()
        while True:
            self.check()
            try:
                return action()
            except Unavailable:
                waited = time.monotonic() - started
                if waited > OUTAGE_SECONDS:
                    raise
            self._pause(min(0.2 + waited / 4, LONGEST_PAUSE_SECONDS))

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.check()
            time.sleep(CHECK_SECONDS)


def _run_in_thread(action: Callable[[], Result], check: Check) -> Result:
    """Wait for an action until `check` raises. It is then left to end by itself, at its deadline at the latest."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:  # noqa: BLE001 - it is raised again on the caller's thread
            future.set_exception(error)

    threading.Thread(target=run, name="transfer", daemon=True).start()
    while not wait([future], CHECK_SECONDS).done:
        check()
    return future.result()
