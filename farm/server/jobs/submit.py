"""Accepting jobs: all of a submission is judged and recorded in one transaction, or none of it."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial

from farm.server.accounts.keys import Caller
from farm.server.db import Row, Tx, as_json
from farm.server.jobs import artifacts, records, stages
from farm.server.jobs.inputs import Binder, Bound
from farm.server.jobs.stored import stored
from farm.server.models import loras, registry
from farm.server.outbound.policy import Policy, Refused
from farm.server.queue import queue_counts
from farm.server.queue.lanes import NEVER
from farm.server.queue.timings import work_of
from farm.spec.card import Card
from farm.spec.errors import Conflict, InvalidRequest, NotFound, OverLimit
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve, shape_of
from farm.spec.values import new_id

INSERT = f"""
INSERT INTO jobs (id, model, shape, work, needs_mb, request, priority, deadline_at, not_before, retry_of, edition,
                  account_id, batch_id, retention)
SELECT id, model, shape, work, needs_mb, request::json, priority, now() + make_interval(secs => deadline),
       CASE WHEN blocked THEN {NEVER} ELSE now() END, retry_of, edition, %(account)s, %(batch_id)s, %(retention)s
FROM json_to_recordset(%(jobs)s) AS new (id text, model text, shape text, work float, needs_mb int, request text,
                                         priority int, deadline float, blocked bool, retry_of text, edition text)"""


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
        check_room(tx, caller, len(requests))
        entry_of, binder = cache(partial(registry.get, tx)), Binder(tx, caller.account_id)
        default = cache(partial(registry.default_name, tx, self.default_model))
        jobs = []
        for index, request in enumerate(tx.paced(requests)):
            with blaming(index, batch_id is not None):
                self.screen(request, caller)
                entry = entry_of(request.model or default())
                seed = secrets.randbits(32) if request.seed is None else request.seed
                bound = binder.bind(request.model_copy(update={"model": entry.name, "seed": seed}))
                request = resolve(bound.request, entry.card) if entry.card else bound.request
                bound = Bound(request, bound.artifacts + loras.bind(tx, request, entry.card), bound.waits)
            jobs.append((new_row(bound, entry.card), bound))
        return self.insert(tx, caller, jobs, batch_id)

    def screen(self, request: JobRequest, caller: Caller) -> None:
        check_priority(request.priority, caller)
        for name, source in request.inputs.items():
            if source.startswith("http"):
                self.screen_url(f"inputs.{name}", source)
        if request.webhook:
            self.screen_url("webhook.url", str(request.webhook.url))

    def screen_url(self, param: str, url: str) -> None:
        try:
            self.policy.screen(url)
        except Refused as error:
            raise Refused(f"{param}: {error.message}", param) from None

    def insert(self, tx: Tx, caller: Caller, jobs: Sequence[tuple[Row, Bound]], batch_id: str | None) -> list[Row]:
        rows = [row for row, _ in jobs]
        tx.run(INSERT, jobs=as_json(rows), account=caller.account_id, batch_id=batch_id, retention=self.retention)
        artifacts.add_many(tx, [(row["id"], artifact) for row, bound in jobs for artifact in bound.artifacts])
        stages.add(tx, [(row["id"], wait) for row, bound in jobs for wait in bound.waits])
        return rows


def new_row(bound: Bound, card: Card | None) -> Row:
    request = bound.request
    return {
        "id": new_id("job"),
        "model": request.model,
        "shape": _shape(request, card),
        "work": work_of(request, card),
        "needs_mb": int(request.generator_device == "cuda"),
        "request": stored(request),
        "priority": request.priority,
        "deadline": request.deadline_seconds,
        "blocked": bool(bound.waits),
    }


def _shape(request: JobRequest, card: Card | None) -> str:
    """Jobs with other LoRAs or another quality can't share a call, however alike their sizes."""
    shape = shape_of(request, card) + f" {request.quality}" * (request.quality != "lossless")
    return f"{shape} {hashlib.sha256(repr(request.loras).encode()).hexdigest()[:12]}" if request.loras else shape


def reprioritise(tx: Tx, caller: Caller, job_id: str, priority: int) -> None:
    check_priority(priority, caller)
    if (job := records.lock(tx, caller.account_id, job_id))["status"] != "queued":
        raise Conflict(f"Only a queued job's priority can be changed. This one is {job['status']}.")
    tx.run(
        "UPDATE jobs SET priority = %(priority)s, request = %(request)s WHERE id = %(id)s",
        id=job_id,
        priority=priority,
        request=as_json(job["request"] | {"priority": priority}),
    )
    records.notify(tx, job_id)


def check_priority(priority: int, caller: Caller) -> None:
    if priority > caller.max_priority:
        raise InvalidRequest(f"priority: This account's ceiling is {caller.max_priority}.", "priority")


def check_room(tx: Tx, caller: Caller, more: int) -> None:
    if queue_counts.queued_for(tx, caller.account_id) + more > caller.max_queued:
        message = f"This account may have {caller.max_queued} jobs queued. Wait for some to start, or cancel some."
        raise OverLimit(message, code="queue_full")
