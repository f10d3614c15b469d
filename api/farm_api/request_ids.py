"""Each request's id, which its reply, its jobs, their logs and their webhooks all carry."""

from wsgiref.types import WSGIEnvironment

from flask import request

from farm.spec.request_id import SANE_REQUEST_ID
from farm.spec.values import new_id

ENVIRON_KEY = "farm.request_id"


def assign(environ: WSGIEnvironment) -> str:
    """Take the caller's own id if it is sane, or else make one."""
    given = environ.get("HTTP_X_REQUEST_ID")
    request_id: str = given if given and SANE_REQUEST_ID.fullmatch(given) else new_id("req")
    environ[ENVIRON_KEY] = request_id
    return request_id


def current() -> str:
    return str(request.environ[ENVIRON_KEY])
