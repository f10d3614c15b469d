"""Accepting jobs: all of a submission is judged and recorded in one transaction, or none of it."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial

from sqlalchemy import update

from farm.server.accounts.keys import Caller
from farm.server.db import Tx, as_json
from farm.server.db.schema import jobs
from farm.server.jobs import artifacts, budgets, job_row, reuse, stages
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.inputs import Binder, Bound
from farm.server.jobs.members import Members
from farm.server.jobs.stored import stored
from farm.server.models import loras, registry
from farm.server.outbound.policy import Policy, Refused
from farm.server.queue import queue_counts
from farm.server.queue.lanes import NEVER
from farm.server.queue.timings import work_of
from farm.spec.before_card import check_before_card
from farm.spec.card import Card
from farm.spec.errors import Conflict, InvalidRequest, NotFound, OverLimit
from farm.spec.model_config import ModelConfig
from farm.spec.plan import count_parts
from farm.spec.request import JobRequest, param_of
from farm.spec.resolve import shape_of
from farm.spec.source_fit import resolve_open
from farm.spec.values import new_id

INSERT = f"""
INSERT INTO jobs (id, model, shape, work, needs_mb, request, priority, deadline_at, not_before, retry_of, edition,
                  parts, spare_parts, account_id, batch_id, retention, request_id)
SELECT id, model, shape, work, needs_mb, request::json, priority, now() + make_interval(secs => deadline),
       CASE WHEN blocked THEN {NEVER} ELSE now() END, retry_of, edition, parts, parts - 1,
       %(account)s, %(batch_id)s, %(retention)s, %(request_id)s
FROM json_to_recordset(%(jobs)s) AS new (id text, model text, shape text, work float, needs_mb int, request text,
                                         priority int, deadline float, blocked bool, retry_of text, edition text,
                                         parts int)"""
PORTION_CHARACTERS = 500_000
"""Of requests in one statement. Indexing all the prompts of the largest batch would take it past its deadline."""
ANY_GPU_MB = 1


@dataclass(frozen=True)
class NewJob:
    id: str
    bound: Bound
    config: ModelConfig
    retry_of: str | None = None
    model_fingerprint: str | None = None
    """Of the stored work that a retry takes over."""
    share: float = 1
    """How much of its request's work it is expected to do. It takes the rest from the job that it reuses."""

    @property
    def model(self) -> str:
        return self.config.name

    @property
    def priority(self) -> int:
        return self.bound.request.priority


@dataclass(frozen=True)
class NewRow:
    """A new job as `INSERT` takes it."""

    id: str
    model: str
    shape: str
    work: float
    needs_mb: int
    request: str
    priority: int
    deadline: float | None
    """Seconds from now."""
    blocked: bool
    """Whether it waits for another job."""
    retry_of: str | None
    edition: str | None
    parts: int


@contextmanager
def blaming(index: int, *, in_batch: bool) -> Iterator[None]:
    """Say which job of a batch an error is about."""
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
    request_id: str | None = None
    """Of the call to the API that the jobs come from."""

    def submit(self, tx: Tx, caller: Caller, requests: Sequence[JobRequest], batch_id: str | None) -> list[NewJob]:
        check_room(tx, caller, len(requests))
        new_jobs = self.prepare(tx, caller, requests, in_batch=batch_id is not None)
        self.insert(tx, caller, new_jobs, batch_id)
        return new_jobs

    def prepare(self, tx: Tx, caller: Caller, requests: Sequence[JobRequest], *, in_batch: bool) -> list[NewJob]:
        """Judge requests and complete them. Nothing is written."""
        config_of = cache(partial(registry.get, tx, caller=caller))
        default_model = cache(partial(registry.default_name, tx, self.default_model))
        binder = Binder(tx, caller.account_id)
        members = Members(requests)
        new_jobs = []
        for index, request in enumerate(tx.paced(requests)):
            with blaming(index, in_batch=in_batch):
                self.screen(request, caller)
                config = config_of(request.model or default_model())
                bound = _complete(tx, caller, binder, members.complete(request), config)
            share = reuse.share_to_render(tx, bound.request, config.card, bound.artifacts)
            job = NewJob(new_id("job"), bound, config, share=share)
            if request.name:
                members.add(request.name, job.id)
                binder.add_new(job.id, job.bound.request)
            new_jobs.append(job)
        return new_jobs

    def screen(self, request: JobRequest, caller: Caller) -> None:
        """Refuse a priority that the account doesn't have, and addresses that the farm won't contact."""
        check_priority(request.priority, caller)
        for name, source in request.sources.items():
            if source.startswith("http"):
                self.screen_url(param_of(name), source)
        if request.webhook:
            self.screen_url("webhook.url", str(request.webhook.url))

    def screen_url(self, param: str, url: str) -> None:
        try:
            self.policy.screen(url)
        except Refused as error:
            raise Refused(f"{param}: {error.message}", param) from None

    def insert(self, tx: Tx, caller: Caller, new_jobs: Sequence[NewJob], batch_id: str | None) -> None:
        rows = [row_of(job) for job in tx.paced(new_jobs)]
        for some_rows in _in_portions(rows):
            tx.run(
                INSERT,
                jobs=as_json([vars(row) for row in some_rows]),
                account=caller.account_id,
                batch_id=batch_id,
                retention=self.retention,
                request_id=self.request_id,
            )
        artifacts.add_many(tx, [(job.id, artifact) for job in new_jobs for artifact in job.bound.artifacts])
        stages.add(tx, [(job.id, wait) for job in new_jobs for wait in job.bound.waits])
        budgets.check(tx, caller)


def reprioritise(tx: Tx, caller: Caller, job_id: str, priority: int) -> None:
    check_priority(priority, caller)
    job = job_row.lock(tx, caller.account_id, job_id)
    if job.status != "queued":
        raise Conflict(f"Only a queued job's priority can be changed. This one is {job.status}.")
    request = job.request | {"priority": priority}
    tx.run(update(jobs).where(jobs.c.id == job_id).values(priority=priority, request=request))
    job_row.notify(tx, job_id)


def check_priority(priority: int, caller: Caller) -> None:
    if priority > caller.max_priority:
        raise InvalidRequest(f"priority: This account's ceiling is {caller.max_priority}.", "priority")


def check_room(tx: Tx, caller: Caller, more: int) -> None:
    if queue_counts.queued_for(tx, caller.account_id) + more > caller.max_queued:
        message = f"This account may have {caller.max_queued} jobs queued. Wait for some to start, or cancel some."
        raise OverLimit(message, code="queue_full")


def _in_portions(rows: Sequence[NewRow]) -> Iterator[list[NewRow]]:
    portion = []
    characters = 0
    for row in rows:
        portion.append(row)
        characters += len(row.request)
        if characters >= PORTION_CHARACTERS:
            yield portion
            portion = []
            characters = 0
    if portion:
        yield portion


def _complete(tx: Tx, caller: Caller, binder: Binder, request: JobRequest, config: ModelConfig) -> Bound:
    """Give a request its seed and its model's defaults, and tie it to its inputs and LoRAs."""
    seed = _seed(binder, request)
    bound = binder.bind(request.model_copy(update={"model": config.name, "seed": seed}), config.card)
    if config.card is None:
        check_before_card(bound.request, config.options)
    resolved = resolve_open(bound.request, config.card) if config.card else bound.request
    lora_files = [
        Artifact("lora", 0, lora.key, lora.facts, position)
        for position, lora in enumerate(loras.bind(tx, caller, resolved, config.card))
    ]
    carries = reuse.rejoined_carries(tx, resolved, config.card)
    return Bound(resolved, bound.artifacts + lora_files + carries, bound.waits)


def _seed(binder: Binder, request: JobRequest) -> int:
    """Choose the request's own seed, or else the reused job's, so that windows can match, or else a random one."""
    reused_seed = binder.seed_of(request.reuse) if request.reuse else None
    if request.seed is not None:
        return request.seed
    return secrets.randbits(32) if reused_seed is None else reused_seed


def row_of(job: NewJob) -> NewRow:
    request = job.bound.request
    return NewRow(
        id=job.id,
        model=job.model,
        shape=_shape(request, job.config.card),
        work=job.share * work_of(request, job.config.card),
        needs_mb=ANY_GPU_MB if request.generator_device == "cuda" else 0,
        request=stored(request),
        priority=request.priority,
        deadline=request.deadline_seconds,
        blocked=bool(job.bound.waits),
        retry_of=job.retry_of,
        edition=job.model_fingerprint,
        parts=count_parts(request),
    )


def _shape(request: JobRequest, card: Card | None) -> str:
    """Name what jobs must have in common to share a denoiser call: their sizes, their quality and their LoRAs."""
    parts = [shape_of(request, card)]
    if request.quality != "lossless":
        parts.append(request.quality)
    if request.loras:
        parts.append(hashlib.sha256(repr(request.loras).encode()).hexdigest()[:12])
    return " ".join(parts)
