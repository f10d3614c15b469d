"""Ties a request's inputs to objects, so that deleting their source can't break the job, or to the jobs making them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from farm.server.db import Tx
from farm.server.db.schema import files, jobs
from farm.server.jobs import artifacts
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.stages import Wait, as_input
from farm.spec.card import Card
from farm.spec.errors import NotFound
from farm.spec.request import JobRequest, param_of
from farm.spec.sources import split_output
from farm.spec.values import refused

LOCK_FILE = (
    select(files.c.key)
    .where(files.c.id == bindparam("id"), files.c.account_id == bindparam("account"))
    .with_for_update(read=True, key_share=True)
)
# The lock keeps the job from ending until the wait for it is recorded. `+ 0` keeps the planner off the account's index.
LOCK_JOB = (
    select(jobs.c.status, jobs.c.model, jobs.c.request)
    .where(jobs.c.id == bindparam("id"), jobs.c.account_id + 0 == bindparam("account"))
    .with_for_update(read=True)
)
SEED_OF_JOB = select(jobs.c.request["seed"].label("seed")).where(
    jobs.c.id == bindparam("id"), jobs.c.account_id + 0 == bindparam("account")
)


@dataclass(frozen=True)
class Bound:
    """A request, with the objects that it holds and the jobs that it waits for."""

    request: JobRequest
    artifacts: list[Artifact]
    waits: list[Wait]


@dataclass(frozen=True)
class _Source:
    """A file or a job that an input names. A file is like a job of one output."""

    made: Mapping[int, Artifact]
    """By output. A job that hasn't succeeded has none."""
    outputs: int = 1
    status: str | None = None
    model: str | None = None
    width: int | None = None
    height: int | None = None


@dataclass(frozen=True)
class _SourceJob:
    status: str
    model: str
    request: dict[str, Any]


class Binder:
    """Binds the requests of one transaction, and looks each source up once."""

    def __init__(self, tx: Tx, account_id: int) -> None:
        self._tx = tx
        self._account_id = account_id
        self._sources: dict[str, _Source | None] = {}
        self._seeds: dict[str, int | None] = {}

    def bind(self, request: JobRequest, card: Card | None, held: Collection[str] = ()) -> Bound:
        """Tie a request to the files and jobs that it names, less the inputs in `held`.

        A job that extends another has that job's size, unless it names one.
        """
        bound = []
        waits = []
        keeps_size = not (card and card.filter)
        for position, (name, given) in enumerate(request.sources.items()):
            if name in held or not given.startswith(("file_", "job_")):
                continue
            source_id, output = split_output(given)
            source = self._find(param_of(name), source_id, output)
            if output in source.made:
                bound.append(as_input(source.made[output], name, position))
            else:
                waits.append(Wait(position, name, source_id, output))
            if keeps_size and source.model == request.model and not (request.width or request.height):
                request = request.model_copy(update={"width": source.width, "height": source.height})
        return Bound(request, bound, waits)

    def add_new(self, job_id: str, request: JobRequest) -> None:
        """Let later requests wait for a job that this transaction is about to make."""
        self._sources[job_id] = _Source({}, request.n, "queued", request.model, request.width, request.height)

    def seed_of(self, reused_id: str) -> int | None:
        """The seed of the job that a request reuses, which must be the account's own."""
        if reused_id not in self._seeds:
            job = self._tx.first(dict, SEED_OF_JOB, id=reused_id, account=self._account_id)
            if job is None:
                raise NotFound("reuse: There is no such job. Leave it out to render every window.", "reuse")
            self._seeds[reused_id] = job["seed"]
        return self._seeds[reused_id]

    def _find(self, param: str, source_id: str, output: int) -> _Source:
        if source_id not in self._sources:
            look_up = self._file if source_id.startswith("file_") else self._job
            self._sources[source_id] = look_up(source_id)
        source = self._sources[source_id]
        if source is None:
            raise NotFound(f"{param}: There is no such file or job.", param)
        if source.status in ("failed", "canceled"):
            raise refused(param, f"That job has no output: its status is {source.status}. Retry it first.")
        if output >= source.outputs:
            raise refused(param, f"There is no such output. Give a number from 0 to {source.outputs - 1}.")
        if source.status == "succeeded" and output not in source.made:
            raise NotFound(f"{param}: The bucket has lost that output. Render it again.", param)
        return source

    def _file(self, file_id: str) -> _Source | None:
        key = self._tx.first(str, LOCK_FILE, id=file_id, account=self._account_id)
        return _Source({0: Artifact("output", 0, key)}) if key else None

    def _job(self, job_id: str) -> _Source | None:
        job = self._tx.first(_SourceJob, LOCK_JOB, id=job_id, account=self._account_id)
        if job is None:
            return None
        # A second statement, so that it sees an output that was committed while the first waited for the lock.
        outputs = artifacts.of(self._tx, job_id, ["output"])
        made = {output.part: output for output in outputs}
        size = outputs[0].facts if outputs else job.request
        return _Source(made, job.request.get("n", 1), job.status, job.model, size.get("width"), size.get("height"))
