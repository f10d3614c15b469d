"""/v1/batches"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

from flask import Response
from pydantic import AfterValidator, Field

from farm.server.db import Tx
from farm.server.jobs import batches, idempotency, retry, transitions
from farm.server.jobs.records import Selection
from farm.server.jobs.submit import NewJob
from farm.spec import batch, limits
from farm.spec.errors import Conflict
from farm.spec.job import Batch, BatchSummary, Job, Status
from farm.spec.request import JobRequest
from farm.spec.values import new_id
from farm_api import accept, slots
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.ending import announce_cancel
from farm_api.job_reads import JobListing
from farm_api.pacing import paced_value
from farm_api.params import ById, Once
from farm_api.replies import json_listing, streamed

routes = keyed("batches")


class NewBatch(batch.NewBatch):
    # Validating the longest batch takes seconds, so other requests run between its jobs.
    jobs: list[Annotated[JobRequest, AfterValidator(paced_value)]] = Field(
        min_length=1, max_length=limits.BATCH_JOBS, fail_fast=True
    )


def _batch_reply(batch_id: str, status: int = 200, submitted: list[str] | None = None) -> Response:
    """The batch, whose `counts` are of the jobs as the reply shows them."""
    account_id = caller().account_id
    with farm().db.read() as tx:
        summary = batches.summary(tx, account_id, batch_id)
    counts: Counter[Status] = Counter()

    def jobs() -> Iterator[Job]:
        selection = Selection(account_id, batch_id=batch_id, oldest_first=True)
        for job in JobListing(selection, limits.BATCH_JOBS):
            counts[job.status] += 1
            yield job

    other_fields = dict(summary) | {"counts": counts, "submitted": submitted}
    return streamed(json_listing("jobs", jobs(), lambda: other_fields), status)


@routes.post("/batches", responses={202: Batch})
def submit_batch(body: NewBatch, header: Once) -> Response:
    """Submit many jobs: all are accepted, or none"""
    if body.webhook:
        farm().intake.screen_url("webhook.url", str(body.webhook.url))
    url = body.finished_url
    slots.take(slots.LARGE_REPLIES)  # now, so that a refusal leaves no batch made
    new_batch_id = new_id("batch")
    batch_id = accept.submit(body.requests(), header.idempotency_key, new_batch_id, url).batch_id or new_batch_id
    with farm().db.read() as tx:
        if batches.webhook_of(tx, batch_id) != url:  # the key's digest is of the jobs alone
            message = "This Idempotency-Key was used for a batch with another webhook. Use a new key."
            raise Conflict(message, "Idempotency-Key", code="idempotency_conflict")
        submitted = idempotency.submitted_job_ids(tx, batch_id)
    return _batch_reply(batch_id, 202, submitted)


@routes.get("/batches/<id>", responses={200: Batch})
def get_batch(path: ById) -> Response:
    """Read a batch"""
    return _batch_reply(path.id)


@routes.get("/batches/<id>/summary", responses={200: BatchSummary})
def get_batch_summary(path: ById) -> Response:
    """Read a batch's progress and cost, without its jobs"""
    with farm().db.read() as tx:
        return reply(batches.summary(tx, caller().account_id, path.id))


@routes.post("/batches/<id>/retry", responses={202: Batch})
def retry_batch(path: ById, header: Once) -> Response:
    """Make a new batch from the failed and canceled jobs of one"""
    slots.take(slots.LARGE_REPLIES)  # now, so that a refusal leaves no batch made
    new_batch_id = new_id("batch")

    def make(tx: Tx) -> list[NewJob]:
        return retry.batch(tx, accept.intake(), caller(), path.id, new_batch_id)

    made = accept.commit(accept.once(header.idempotency_key), make, new_batch_id)
    return _batch_reply(made.batch_id or new_batch_id, 202)


@routes.post("/batches/<id>/cancel", responses={200: Batch})
def cancel_batch(path: ById) -> Response:
    """Cancel every job of a batch that hasn't ended"""
    with farm().db.read() as tx:
        job_ids = batches.unfinished(tx, caller().account_id, path.id)
    # From the back, or workers would start each next job just before its turn to be cancelled.
    job_ids.reverse()
    for start in range(0, len(job_ids), transitions.SWEEP_ROWS):
        with farm().db.begin() as tx:
            transitions.cancel_many(tx, job_ids[start : start + transitions.SWEEP_ROWS])
    announce_cancel(was_running=True)
    return _batch_reply(path.id)
