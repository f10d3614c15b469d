"""What a route can reach: the process's services, and the account that is calling."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import cast
from urllib.parse import urlsplit

from flask import Response, current_app, g, request
from pydantic_core import to_json
from werkzeug.sansio.utils import get_current_url

from farm.server.accounts.keys import Caller
from farm.server.jobs import artifacts
from farm.server.jobs.submit import Intake
from farm.server.services import Services
from farm.server.storage import objects
from farm.spec.errors import NotFound
from farm_api import slots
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


@lru_cache(64)
def _url_root(scheme: str, host: str, root_path: str) -> str:
    """`request.url_root`, without decoding the same host for every request."""
    return get_current_url(scheme, host, root_path)


def public_url() -> str:
    return (farm().settings.public_url or _url_root(request.scheme, request.host, request.root_path)).rstrip("/")


def root() -> str:
    """The path at which a proxy has put the farm."""
    return urlsplit(public_url()).path


def reply(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, content_type="application/json", direct_passthrough=True)


def read_published(job_id: str, role: artifacts.Role, index: int) -> tuple[int, Iterable[bytes]]:
    """The length and the bytes of one of a job's files."""
    slots.take(slots.DOWNLOADS)
    with farm().db.read() as tx:
        found = artifacts.of(tx, job_id, [role], index)
    if not found:
        raise NotFound("The job has no such file.")
    return objects.read(farm().db, farm().bucket, found[0].key)


def published(job_id: str, role: artifacts.Role, index: int, content_type: str) -> Response:
    """One of a job's files, passed through as it comes."""
    length, content = read_published(job_id, role, index)
    return Response(content, content_type=content_type, headers={"Content-Length": str(length)})
