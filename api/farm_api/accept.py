"""The steps that every route which makes jobs takes: honour the idempotency key, commit, wake the workers."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import IO

from flask import request

from farm.server.bus import model_queue
from farm.server.db import Row, Tx
from farm.server.jobs import batches, inputs
from farm.server.jobs.idempotency import Idempotency
from farm.server.jobs.submit import blaming
from farm.server.storage import files
from farm.spec.errors import Conflict, InvalidRequest, NotFound, OverLimit
from farm.spec.request import JobRequest
from farm_api.context import caller, farm

MOST_WAKES = 64
"""For each model in a submission. Workers look again whenever a job ends, so more would add nothing."""


def once(key: str | None, requests: Sequence[JobRequest] = ()) -> Idempotency | None:
    if key is None:
        return None
    content = [request.path, [job.model_dump(mode="json", exclude_defaults=True) for job in requests]]
    return Idempotency.of(caller().account_id, key, content)


def commit(idempotency: Idempotency | None, make: Callable[[Tx], list[Row]], batch_id: str | None = None) -> Row:
    """The first job's `id` and `batch_id`."""
    with farm().db.begin() as tx:
        if idempotency and (earlier := idempotency.earlier(tx)):
            return earlier
        jobs = make(tx)
        if idempotency:
            idempotency.remember(tx, jobs[0]["id"])
    for model, count in Counter(job["model"] for job in jobs).items():
        for _ in range(min(count, MOST_WAKES)):
            farm().bus.wake(model_queue(model))
    if any(job["priority"] > 0 for job in jobs):  # a busy worker consumes no queue, but may make way for these
        farm().bus.look_for_work()
    return {"id": jobs[0]["id"], "batch_id": batch_id}


def submit(requests: Sequence[JobRequest], key: str | None, batch_id: str | None = None, url: str | None = None) -> Row:
    """`url` is told when the batch has ended."""
    context, idempotency = farm(), once(key, requests)
    if idempotency and any(job.inputs for job in requests):
        with context.db.begin() as tx:  # so that a repeat doesn't store its data URLs again
            if earlier := idempotency.earlier(tx):
                return earlier

    made: list[str] = []
    stored: list[JobRequest] = []

    def store(content: IO[bytes]) -> str:
        made.append(files.store(context.db, context.bucket, caller().account_id, content, context.intake.retention).id)
        return made[-1]

    def make(tx: Tx) -> list[Row]:
        if batch_id and url:
            batches.watch(tx, caller().account_id, batch_id, url)
        return context.intake.submit(tx, caller(), stored, batch_id)

    try:
        for index, job in enumerate(requests):
            with blaming(index, batch_id is not None):
                stored.append(inputs.without_data_urls(job, store))
        return commit(idempotency, make, batch_id)
    except (Conflict, InvalidRequest, NotFound, OverLimit):
        for file_id in made:  # nobody has learnt their ids, so nobody else could delete them
            with context.db.begin() as tx:
                files.delete(tx, caller().account_id, file_id)
        raise
