"""What every page shares: who may see it, its security headers, and how a failure looks."""

from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from flask import Blueprint, Response, g, render_template, request
from pydantic import ValidationError

from farm.server.jobs.records import JobRecord
from farm.server.storage.bucket import Bucket
from farm.spec.errors import NotFound, Unauthorized
from farm.spec.job import Job
from farm.spec.values import invalid
from farm_api import auth, cookie, errors
from farm_api.context import farm, root
from farm_api.dashboard.filters import CAPTION_CHARACTERS, CAPTION_SCENES
from farm_api.job_reads import presenter, with_requests
from farm_api.pacing import paced

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data: {store}; "
    "media-src 'self' {store}; base-uri 'self'; form-action 'self'; frame-ancestors 'none'"
)
READ_METHODS = ("GET", "HEAD", "OPTIONS")


def private(name: str) -> Blueprint:
    """A group of pages for those who have signed in."""
    routes = Blueprint(name, __name__)
    routes.before_request(_admit)
    return routes


def _admit() -> None:
    auth.admit(auth.by_cookie)
    if request.method not in READ_METHODS:
        cookie.require_own_page()


def shown(record: JobRecord) -> Job:
    """A job whose stream comes from the page's own origin, by whatever name the browser reached it."""
    return replace(presenter(), api_url=root()).job(record)


def listed(records: list[JobRecord]) -> list[Job]:
    """Jobs for a list, which shows only the start of their prompts."""
    return [shown(_with_few_scenes(record)) for record in paced(with_requests(records))]


def _with_few_scenes(record: JobRecord) -> JobRecord:
    request_fields = record.request or {}
    if not request_fields.get("scenes"):
        return record
    first_scenes = request_fields["scenes"][:CAPTION_SCENES]
    shortened = [scene | {"prompt": scene["prompt"][:CAPTION_CHARACTERS]} for scene in first_scenes]
    return replace(record, request=request_fields | {"scenes": shortened})


def page(template: str, **values: Any) -> Response:
    html = render_template(template, root=root(), visitor=g.get("caller"), csrf=cookie.csrf_token(), **values)
    return Response(html)


@cache
def _store_origin(bucket: Bucket) -> str:
    address = urlsplit(bucket.link("any", 1, "any"))
    return f"{address.scheme}://{address.netloc}"


def protect(response: Response) -> Response:
    """Add the security headers."""
    store = _store_origin(farm().bucket) if "caller" in g else ""
    response.headers["Content-Security-Policy"] = POLICY.format(store=store)
    response.headers["Referrer-Policy"] = "same-origin"
    response.headers["Cross-Origin-Opener-Policy"] = "same-origin"
    return response


def on_error(error: Exception) -> Response:
    """Show an error as a page. Only scripts make requests that change something, so those get the API's JSON."""
    as_json = errors.on_error(invalid(error) if isinstance(error, ValidationError) else error)
    if request.method not in READ_METHODS:
        return as_json
    if isinstance(error, Unauthorized):  # in place, so that signing in leads to the page that was asked for
        return page("sign_in.html")
    response = page("error.html", status=as_json.status_code, message=as_json.get_json()["error"]["message"])
    response.status_code = as_json.status_code
    return response


def on_unknown_address(error: Exception) -> Response:
    """A browser gets a page. A program, and anything under /v1, gets the API's error."""
    prefers_html = request.accept_mimetypes.best_match(["application/json", "text/html"]) == "text/html"
    if request.path.startswith("/v1/") or not prefers_html:
        return errors.on_error(error)
    return protect(on_error(NotFound("There is no such page.")))
