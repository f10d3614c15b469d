"""Ties a request's inputs to objects, so that deleting their source can't break the job, or to the jobs making them."""

from collections.abc import Collection
from dataclasses import dataclass

from farm.server.db import Row, Tx
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.artifacts import of as artifacts_of
from farm.server.jobs.stages import Wait
from farm.spec.errors import InvalidRequest, NotFound
from farm.spec.request import JobRequest


@dataclass(frozen=True)
class Bound:
    request: JobRequest
    artifacts: list[Artifact]
    waits: list[Wait]


class Binder:
    """For one transaction, in which each source is looked up once."""

    def __init__(self, tx: Tx, account_id: int) -> None:
        self._tx, self._account_id = tx, account_id
        self._sources: dict[str, Row | None] = {}

    def bind(self, request: JobRequest, held: Collection[str] = ()) -> Bound:
        """A job that extends another has that job's size, unless it names one. Inputs in `held` are left out."""
        artifacts, waits = [], []
        for position, (name, source) in enumerate(request.inputs.items()):
            if name in held or not source.startswith(("file_", "job_")):
                continue
            found = self._find(f"inputs.{name}", source)
            if found["key"]:
                artifacts.append(Artifact("input", 0, found["key"], {"name": name}, position))
            else:
                waits.append(Wait(position, name, source))
            if found["model"] == request.model and not (request.width or request.height):
                request = request.model_copy(update={side: found["size"].get(side) for side in ("width", "height")})
        return Bound(request, artifacts, waits)

    def _find(self, param: str, source: str) -> Row:
        if source not in self._sources:
            self._sources[source] = self._file(source) if source.startswith("file_") else self._job(source)
        if (found := self._sources[source]) is None:
            raise NotFound(f"{param}: There is no such file or job.", param)
        if found.get("status") in ("failed", "canceled"):
            message = f"{param}: That job has no output: its status is {found['status']}. Retry it first."
            raise InvalidRequest(message, param)
        return found

    def _file(self, file_id: str) -> Row | None:
        return self._tx.first(
            "SELECT key, NULL AS model FROM files WHERE id = %(id)s AND account_id = %(account)s FOR KEY SHARE",
            id=file_id,
            account=self._account_id,
        )

    def _job(self, job_id: str) -> Row | None:
        """The lock keeps it from ending until the wait is recorded."""
        job = self._tx.first(
            "SELECT status, model, request FROM jobs WHERE id = %(id)s AND account_id = %(account)s FOR SHARE",
            id=job_id,
            account=self._account_id,
        )
        if job is None:
            return None
        # A second statement, so that it sees an output that was committed while the first waited for the lock.
        outputs = artifacts_of(self._tx, job_id, ["output"], 0)
        return job | {
            "key": outputs[0].key if outputs else None,
            "size": outputs[0].facts if outputs else job["request"],
        }
