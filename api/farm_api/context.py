"""What a route can reach: the process's services, and the account that is calling."""

from dataclasses import dataclass
from functools import lru_cache
from typing import cast
from urllib.parse import urlsplit

from flask import Response, current_app, g, request
from pydantic_core import to_json
from werkzeug.sansio.utils import get_current_url

from farm.server.accounts.keys import Caller
from farm.server.jobs.submit import Intake
from farm.server.services import Services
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
