"""The steps that every route which makes jobs takes: honour the idempotency key, commit, wake the workers."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import structlog
from flask import request

from farm.server.db import Tx
from farm.server.jobs import batches, input_formats
from farm.server.jobs.idempotency import Idempotency, Submitted
from farm.server.jobs.inline_files import InlineFiles
from farm.server.jobs.submit import Intake, NewJob, blaming
from farm.spec.request import JobRequest
from farm_api import request_ids
from farm_api.context import caller, farm
from farm_api.pacing import paced

log = structlog.get_logger()


def intake() -> Intake:
    """The farm's intake, which gives this request's id to the jobs that it makes."""
    return replace(farm().intake, request_id=request_ids.current())


def once(key: str | None, requests: Sequence[JobRequest] = ()) -> Idempotency | None:
    if key is None:
        return None
    return Idempotency.of_requests(caller().account_id, key, request.path, paced(requests))


def commit(
    idempotency: Idempotency | None,
    make: Callable[[Tx], list[NewJob]],
    batch_id: str | None = None,
) -> Submitted:
    """Make jobs unless the idempotency key has already."""
    with farm().db.begin() as tx:
        if idempotency and (earlier := idempotency.earlier(tx)):
            return earlier
        jobs = make(tx)
        if idempotency:
            idempotency.remember(tx, jobs[0].id)
    made = {"batch": batch_id, "jobs": len(jobs)} if batch_id else {"job": jobs[0].id}
    log.info("accepted", request_id=request_ids.current(), **made)
    farm().bus.jobs_queued((job.model, job.id) for job in jobs)
    if any(job.priority > 0 for job in jobs):  # a busy worker consumes no queue, but may make way for these
        farm().bus.look_for_work()
    return Submitted(jobs[0].id, batch_id)


def submit(
    requests: Sequence[JobRequest],
    key: str | None,
    batch_id: str | None = None,
    url: str | None = None,
) -> Submitted:
    """Make a job of each request. `url` is told when the batch has ended."""
    context = farm()
    idempotency = once(key, requests)
    if idempotency and any(job.sources for job in requests):
        with context.db.begin() as tx:  # so that a repeat doesn't store its data URLs again
            if earlier := idempotency.earlier(tx):
                return earlier

    with closing(InlineFiles(context.db, context.bucket)) as inline_files:
        with_file_ids = []
        for index, job in enumerate(paced(requests)):
            with blaming(index, in_batch=batch_id is not None):
                with_file_ids.append(inline_files.extract(index, job))

        def make(tx: Tx) -> list[NewJob]:
            if batch_id and url:
                batches.watch(tx, caller().account_id, batch_id, url)
            inline_files.add(tx, caller().account_id, context.intake.retention)
            jobs = intake().submit(tx, caller(), with_file_ids, batch_id)
            input_formats.check(tx, jobs, in_batch=batch_id is not None)
            inline_files.tie_to(tx, [job.id for job in jobs])
            return jobs

        return commit(idempotency, make, batch_id)
