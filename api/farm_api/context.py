"""What a route can reach: the process's services, and the account that is calling."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlsplit

from flask import Response, current_app, g, request
from pydantic_core import to_json

from farm.server.accounts.keys import Caller
from farm.server.db import Row
from farm.server.jobs import artifacts
from farm.server.jobs.present import Presenter
from farm.server.jobs.submit import Intake
from farm.server.services import Services
from farm.spec.errors import Conflict, NotFound, Unavailable
from farm.spec.job import Job, Output
from farm_api.reader import Reader
from farm_api.watch import Watcher


@dataclass(frozen=True)
class Context(Services):
    intake: Intake
    reader: Reader
    watcher: Watcher


def farm() -> Context:
    return cast(Context, current_app.extensions["farm"])


def caller() -> Caller:
    return cast(Caller, g.caller)


def public_url() -> str:
    return (farm().settings.public_url or request.url_root).rstrip("/")


def root() -> str:
    """The path at which a proxy has put the farm."""
    return urlsplit(public_url()).path


def presenter() -> Presenter:
    return Presenter(farm().bucket, farm().settings.link_seconds, public_url(), caller().link_secret)


def following(job_id: str, seconds: float) -> Iterator[Row]:
    """One of the caller's jobs as it changes, for as long as the caller's key holds."""
    for record in farm().watcher.follow(caller().account_id, job_id, seconds):
        g.identify()
        yield record


def job_of(job_id: str, wait: float = 0) -> Job:
    """One of the caller's jobs, once it has ended or the wait is over.

    A wait sits out the database's absence, since a 503 would invite the client to submit its job again.
    """
    deadline = time.monotonic() + wait
    while (left := deadline - time.monotonic()) > 0:
        with suppress(Unavailable):
            return presenter().job(deque(following(job_id, left), maxlen=1).pop())
        time.sleep(min(left, 0.5))
    return presenter().job(farm().reader.get(caller().account_id, job_id))


def output_of(job: Job, index: int) -> Output:
    if not job.outputs:
        raise Conflict(f"The job has no output: its status is {job.status}.", code="no_output")
    if index >= len(job.outputs):
        raise NotFound(f"The job has {len(job.outputs)} outputs, counted from 0.", "index")
    return job.outputs[index]


def reply(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, content_type="application/json")


def published(job_id: str, role: artifacts.Role, index: int, content_type: str) -> Response:
    """The bytes of one of a job's files, passed through as they come."""
    with farm().db.read() as tx:
        found = artifacts.of(tx, job_id, [role], index)
    if not found:
        raise NotFound("The job has no such file.")
    length, content = farm().bucket.read(found[0].key)
    return Response(content, content_type=content_type, headers={"Content-Length": str(length)})
