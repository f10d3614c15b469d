"""/v1/batches"""

from collections import Counter
from itertools import islice

from flask import Response

from farm.server.jobs import batches, records, retry, transitions
from farm.spec.batch import NewBatch
from farm.spec.errors import Conflict
from farm.spec.job import Batch, BatchSummary
from farm.spec.values import new_id
from farm_api import accept
from farm_api.auth import keyed
from farm_api.context import caller, farm, presenter, reply
from farm_api.params import ById, Once
from farm_api.routes.jobs import announce_cancel

routes = keyed("batches")


def _batch(batch_id: str) -> Batch:
    with farm().db.read() as tx:
        summary = batches.summary(tx, caller().account_id, batch_id)
        found = records.of_batch(tx, caller().account_id, batch_id)
    jobs = list(map(presenter().job, found))
    return Batch(**dict(summary) | {"counts": Counter(job.status for job in jobs)}, jobs=jobs)


@routes.post("/batches", responses={202: Batch})
def submit_batch(body: NewBatch, header: Once) -> Response:
    """Submit many jobs: all are accepted, or none"""
    if body.webhook:
        farm().intake.screen_url("webhook.url", str(body.webhook.url))
    url = str(body.webhook.url) if body.webhook and "batch.finished" in body.webhook.events else None
    batch_id = accept.submit(body.requests(), header.idempotency_key, new_id("batch"), url)["batch_id"]
    with farm().db.read() as tx:
        if batches.webhook_of(tx, batch_id) != url:  # the key's digest is of the jobs alone
            message = "This Idempotency-Key was used for a batch with another webhook. Use a new key."
            raise Conflict(message, "Idempotency-Key", code="idempotency_conflict")
    return reply(_batch(batch_id), 202)


@routes.get("/batches/<id>", responses={200: Batch})
def get_batch(path: ById) -> Response:
    """Read a batch"""
    return reply(_batch(path.id))


@routes.get("/batches/<id>/summary", responses={200: BatchSummary})
def get_batch_summary(path: ById) -> Response:
    """Read a batch's progress and cost, without its jobs"""
    with farm().db.read() as tx:
        return reply(batches.summary(tx, caller().account_id, path.id))


@routes.post("/batches/<id>/retry", responses={202: Batch})
def retry_batch(path: ById, header: Once) -> Response:
    """Make a new batch from the failed and canceled jobs of one"""
    batch_id, once = new_id("batch"), accept.once(header.idempotency_key)
    made = accept.commit(once, lambda tx: retry.batch(tx, farm().intake, caller(), path.id, batch_id), batch_id)
    return reply(_batch(made["batch_id"]), 202)


@routes.post("/batches/<id>/cancel", responses={200: Batch})
def cancel_batch(path: ById) -> Response:
    """Cancel every job of a batch that hasn't ended"""
    with farm().db.begin() as tx:
        found = batches.unfinished(tx, caller().account_id, path.id)
    # From the back, or workers would start each next job just before its turn to be cancelled.
    unfinished = reversed(found)
    while some := list(islice(unfinished, transitions.SWEEP_ROWS)):
        with farm().db.begin() as tx:
            transitions.cancel_many(tx, some)
    announce_cancel()
    return reply(_batch(path.id))
