"""A retry is a new job with the same request, which goes on from the old one's segments."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from sqlalchemy import bindparam, select

from farm.server.accounts.keys import Caller
from farm.server.db import ByIndex, Tx
from farm.server.db.schema import jobs
from farm.server.jobs import artifacts, batches
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact
from farm.server.jobs.inputs import Binder
from farm.server.jobs.submit import Intake, NewJob, check_room
from farm.server.models import registry
from farm.server.storage import files
from farm.spec.errors import Conflict, InvalidRequest, NotFound
from farm.spec.request import JobRequest
from farm.spec.sources import split_output
from farm.spec.values import new_id

RETRIABLE = ("failed", "canceled")
PAGE_JOBS = 500
"""How many requests of a batch are read and parsed at once."""


@dataclass(frozen=True)
class _OldJob:
    id: str
    status: str
    model: str
    request: dict[str, Any]
    model_fingerprint: str | None


OLD_JOBS = select(jobs.c.id, jobs.c.status, jobs.c.model, jobs.c.request, jobs.c.edition.label("model_fingerprint"))
LATEST_RETRY = select(jobs.c.id).where(jobs.c.retry_of == bindparam("id")).order_by(jobs.c.seq.desc()).limit(1)
# `+ 0` keeps the planner off the account's index, and `OFFSET 0` has it look each job's retry up by itself.
LOCK_UNRETRIED = ByIndex("""
SELECT id FROM jobs j WHERE account_id + 0 = %(account)s AND batch_id = %(batch)s AND status = ANY(%(retriable)s)
AND NOT EXISTS (SELECT FROM jobs WHERE retry_of = j.id OFFSET 0) ORDER BY seq FOR KEY SHARE""")


def job(tx: Tx, intake: Intake, caller: Caller, job_id: str) -> list[NewJob]:
    """Retry one job."""
    statement = OLD_JOBS.where(jobs.c.id == job_id, jobs.c.account_id + 0 == caller.account_id)
    old = tx.first(_OldJob, statement.with_for_update(read=True, key_share=True))
    if old is None:
        raise NotFound("There is no such job.")
    if old.status not in RETRIABLE:
        raise Conflict(f"Only a failed or canceled job can be retried. This one is {old.status}.")
    return _submit_again(tx, intake, caller, [old.id], batch_id=None)


def batch(tx: Tx, intake: Intake, caller: Caller, batch_id: str, new_batch_id: str) -> list[NewJob]:
    """Retry a batch's jobs, less those that have been retried, so that asking twice doesn't render twice."""
    batches.summary(tx, caller.account_id, batch_id)  # raises unless the batch is this account's
    tx.lock(batch_id)
    old_ids = tx.all(str, LOCK_UNRETRIED, batch=batch_id, account=caller.account_id, retriable=list(RETRIABLE))
    if not old_ids:
        raise Conflict("The batch has no failed or canceled job that hasn't been retried already.")
    if url := batches.webhook_of(tx, batch_id):
        batches.watch(tx, caller.account_id, new_batch_id, url)
    return _submit_again(tx, intake, caller, old_ids, new_batch_id)


def retried_as(tx: Tx, job_id: str) -> str | None:
    """Find the id of a job's latest retry."""
    return tx.first(str, LATEST_RETRY, id=job_id)


def _submit_again(tx: Tx, intake: Intake, caller: Caller, old_ids: list[str], batch_id: str | None) -> list[NewJob]:
    check_room(tx, caller, len(old_ids))
    model_named = cache(partial(registry.get, tx, caller=caller))
    latest_retry = cache(partial(_last_of_retries, tx))
    retried_now: dict[str, str] = {}

    def source_now(source: str) -> str:
        if not source.startswith("job_"):
            return source
        job_id, _ = split_output(source)
        latest = latest_retry(job_id)
        return retried_now.get(latest, latest) + source.removeprefix(job_id)

    binder = Binder(tx, caller.account_id)
    new_jobs = []
    for old, kept in tx.paced(_with_artifacts(tx, old_ids)):
        request = JobRequest.read(old.request)
        held = {artifact.facts["name"] for artifact in kept if artifact.role == "input"}
        sources = {name: source_now(source) for name, source in request.sources.items() if name not in held}
        with _naming(old.id, in_batch=batch_id is not None):
            intake.screen(request, caller)
            config = model_named(old.model)
            bound = binder.bind(request.with_sources(sources), config.card, held)
        bound = replace(bound, artifacts=bound.artifacts + kept)
        retried_now[old.id] = new_id("job")
        binder.add_new(retried_now[old.id], bound.request)
        new_jobs.append(NewJob(retried_now[old.id], bound, config, old.id, old.model_fingerprint))
    intake.insert(tx, caller, new_jobs, batch_id)
    files.share_with_retries(tx, [new.id for new in new_jobs])
    return new_jobs


@contextmanager
def _naming(job_id: str, *, in_batch: bool) -> Iterator[None]:
    """Say which job of a batch a refusal is about."""
    try:
        yield
    except (InvalidRequest, NotFound) as error:
        if not in_batch:
            raise
        message = f"{error.message} This is about {job_id}; delete that job to retry the others."
        raise type(error)(message, error.param) from None


def _with_artifacts(tx: Tx, job_ids: list[str]) -> Iterator[tuple[_OldJob, list[Artifact]]]:
    """Each job, with the objects that its retry takes over."""
    for start in range(0, len(job_ids), PAGE_JOBS):
        page = job_ids[start : start + PAGE_JOBS]
        kept = artifacts.of_jobs(tx, page, ["input", "lora", *SEGMENT_ROLES])
        for old in tx.all(_OldJob, OLD_JOBS.where(jobs.c.id.in_(page)).order_by(jobs.c.seq)):
            yield old, kept[old.id]


def _last_of_retries(tx: Tx, source: str) -> str:
    """Follow a job's retries to the last. A job that waited for a failed one waits for that in its place."""
    while newer := retried_as(tx, source):
        source = newer
    return source
