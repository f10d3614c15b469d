"""What a route can reach: the process's services, and the account that is calling."""

from collections import deque
from dataclasses import dataclass
from typing import cast

from flask import Response, current_app, g, request
from pydantic_core import to_json

from farm.accounts.keys import Caller
from farm.jobs import artifacts
from farm.jobs.present import Presenter
from farm.jobs.submit import Intake
from farm.services import Services
from farm.spec.errors import NotFound
from farm.spec.job import Job
from farm_api.watch import Watcher


@dataclass(frozen=True)
class Context(Services):
    intake: Intake
    watcher: Watcher


def farm() -> Context:
    return cast(Context, current_app.extensions["farm"])


def caller() -> Caller:
    return cast(Caller, g.caller)


def public_url() -> str:
    return (farm().settings.public_url or request.url_root).rstrip("/")


def presenter() -> Presenter:
    return Presenter(farm().bucket, farm().settings.link_seconds, public_url(), caller().link_secret)


def job_of(job_id: str, wait: float = 0) -> Job:
    """One of the caller's jobs, once it has ended or the wait is over."""
    return presenter().job(deque(farm().watcher.follow(caller().account_id, job_id, wait), maxlen=1).pop())


def reply(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, content_type="application/json")


def published(job: Job, role: artifacts.Role, index: int) -> Response:
    """The bytes of one of a job's files, passed through as they come."""
    with farm().db.begin() as tx:
        found = artifacts.of(tx, job.id, [role], index)
    if not found:
        raise NotFound("The job has no such file.")
    length, content = farm().bucket.read(found[0].key)
    return Response(content, content_type=found[0].facts.get("content_type"), headers={"Content-Length": str(length)})
