"""Accepting jobs: all of a submission is judged and recorded in one transaction, or none of it."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial

from farm.accounts.keys import Caller
from farm.db import Row, Tx, as_json
from farm.jobs import artifacts, inputs
from farm.models import loras, registry
from farm.models.resolve import resolve, shape_of
from farm.outbound.policy import Policy, Refused
from farm.spec.errors import Conflict, InvalidRequest, NotFound, OverLimit
from farm.spec.request import JobRequest
from farm.spec.values import new_id


@contextmanager
def blaming(index: int, in_batch: bool) -> Iterator[None]:
    """Says which job of a batch an error is about."""
    try:
        yield
    except (InvalidRequest, NotFound) as error:
        if not in_batch:
            raise
        raise type(error)(f"jobs.{index}.{error.message}", f"jobs.{index}.{error.param}") from None


@dataclass(frozen=True)
class Intake:
    policy: Policy
    default_model: str | None
    retention: timedelta | None

    def submit(self, tx: Tx, caller: Caller, requests: Sequence[JobRequest], batch_id: str | None) -> list[Row]:
        _check_room(tx, caller, len(requests))
        entry_of = cache(partial(registry.get, tx))
        default = cache(partial(registry.default_name, tx, self.default_model))
        jobs, held = [], {}
        for index, request in enumerate(requests):
            with blaming(index, batch_id is not None):
                self._screen(request, caller)
                entry = entry_of(request.model or default())
                seed = secrets.randbits(32) if request.seed is None else request.seed
                request = request.model_copy(update={"model": entry.name, "seed": seed})
                request, held[index] = inputs.bind(tx, caller.account_id, request)
                request = resolve(request, entry.card) if entry.card else request
                held[index] += loras.bind(tx, request, entry.card)
            jobs.append(_row(request, shape_of(request, entry.card)))
        self._insert(tx, caller, jobs, batch_id=batch_id)
        for index, job in enumerate(jobs):
            artifacts.add(tx, job["id"], held[index])
        return jobs

    def retry(self, tx: Tx, caller: Caller, job_id: str) -> Row:
        """A new job with the same request, which goes on from the old one's segments."""
        old = tx.first(
            "SELECT * FROM jobs WHERE id = %(id)s AND account_id = %(account)s FOR KEY SHARE",
            id=job_id,
            account=caller.account_id,
        )
        if old is None:
            raise NotFound("There is no such job.")
        if old["status"] not in ("failed", "canceled"):
            raise Conflict(f"Only a failed or canceled job can be retried. This one is {old['status']}.")
        request = JobRequest.read(old["request"])
        registry.get(tx, old["model"])
        self._screen(request, caller)
        _check_room(tx, caller, 1)
        job = _row(request, old["shape"])
        self._insert(tx, caller, [job], retry_of=job_id, edition=old["edition"])
        artifacts.add(tx, job["id"], artifacts.of(tx, job_id, ["input", "lora", *artifacts.SEGMENT_ROLES]))
        return job

    def _screen(self, request: JobRequest, caller: Caller) -> None:
        if request.priority > caller.max_priority:
            raise InvalidRequest(f"priority: This account's ceiling is {caller.max_priority}.", "priority")
        urls = {f"inputs.{name}": source for name, source in request.inputs.items() if source.startswith("http")}
        for param, url in (urls | ({"webhook.url": str(request.webhook.url)} if request.webhook else {})).items():
            try:
                self.policy.screen(url)
            except Refused as error:
                raise Refused(f"{param}: {error.message}", param) from None

    def _insert(
        self,
        tx: Tx,
        caller: Caller,
        jobs: list[Row],
        batch_id: str | None = None,
        retry_of: str | None = None,
        edition: str | None = None,
    ) -> None:
        tx.run(
            """INSERT INTO jobs (id, model, shape, request, priority, deadline_at,
                                 account_id, batch_id, retry_of, edition, retention)
               SELECT id, model, shape, request::json, priority, now() + make_interval(secs => deadline),
                      %(account)s, %(batch_id)s, %(retry_of)s, %(edition)s, %(retention)s
               FROM json_to_recordset(%(jobs)s)
                   AS new (id text, model text, shape text, request text, priority int, deadline float)""",
            jobs=as_json(jobs),
            account=caller.account_id,
            batch_id=batch_id,
            retry_of=retry_of,
            edition=edition,
            retention=self.retention,
        )


def _row(request: JobRequest, shape: str) -> Row:
    columns = {"model": request.model, "priority": request.priority, "deadline": request.deadline_seconds}
    return {"id": new_id("job"), "shape": shape, "request": request.model_dump_json(), **columns}


def _check_room(tx: Tx, caller: Caller, more: int) -> None:
    queued = "FROM jobs WHERE account_id = %(account_id)s AND status = 'queued'"
    # The span of sequence numbers bounds the count and costs two index lookups, so counting is rare.
    span = f"(SELECT seq {queued} ORDER BY seq DESC LIMIT 1) - (SELECT seq {queued} ORDER BY seq LIMIT 1) + 1"
    for measure in (f"SELECT coalesce({span}, 0) AS n", f"SELECT count(*) AS n {queued}"):
        if tx.one(measure, **vars(caller))["n"] + more <= caller.max_queued:
            return
    message = f"This account may have {caller.max_queued} jobs queued. Wait for some to start, or cancel some."
    raise OverLimit(message, code="queue_full")
