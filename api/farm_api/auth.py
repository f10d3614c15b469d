"""Who is calling, whether they may, and how often."""

import time
from collections.abc import Callable

from flask import g, request
from flask_openapi import APIBlueprint

from farm.server.accounts import keys
from farm.spec.errors import Forbidden, OverLimit, Unauthorized
from farm_api import cookie, slots
from farm_api.context import caller, farm
from farm_api.errors import RESPONSES

BURST_SECONDS = 2
SESSION_REACH = ("/v1/jobs", "/v1/files", "/v1/deliveries", "/v1/workers")
"""What the dashboard's buttons need. Nothing here gives a secret that would outlast the session."""

_allowances: dict[int, tuple[float, float]] = {}
"""Each account's unspent requests in this process, and when they were counted. Redis may be away, so not there."""


def keyed(tag: str, *, admin: bool = False) -> APIBlueprint:
    """A group of /v1 routes that need a key."""
    routes = APIBlueprint(
        f"{tag}_admin" if admin else tag,
        __name__,
        url_prefix="/v1",
        abp_tags=[{"name": tag}],
        abp_security=[{"key": []}],
        abp_responses=RESPONSES,
    )
    routes.before_request(_authenticate)
    if admin:
        routes.before_request(require_admin)
    return routes


def by_key() -> keys.Caller:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthorized("Send your API key in a header: Authorization: Bearer KEY")
    who = farm().callers.find(secret.strip())
    if who is None:
        raise Unauthorized("This key is unknown or revoked. An admin can make one with `farm keys create NAME`.")
    return who


def by_cookie() -> keys.Caller:
    with farm().db.read() as tx:
        who = cookie.holder(tx)
    if who is None:
        raise Unauthorized("You are signed out. Sign in again.")
    return who


def admit(identify: Callable[[], keys.Caller]) -> None:
    """A request that stays open asks again who is calling."""
    g.identify, g.caller = identify, identify()
    _spend(caller())
    slots.admit(caller().account_id)


def _authenticate() -> None:
    """The dashboard's buttons call these routes too. Its cookie counts only together with its CSRF token."""
    if cookie.CSRF_HEADER in request.headers:
        admit(by_cookie)
        cookie.require_own_page()
        if not request.path.startswith(SESSION_REACH):
            raise Forbidden("This needs the key itself, not a dashboard session.")
    else:
        admit(by_key)


def require_admin() -> None:
    if not caller().admin:
        raise Forbidden("This needs an admin key.")


def _spend(who: keys.Caller) -> None:
    rate, now = who.requests_per_second, time.monotonic()
    left, then = _allowances.get(who.account_id, (rate * BURST_SECONDS, now))
    left = min(rate * BURST_SECONDS, left + (now - then) * rate)
    if left < 1:
        raise OverLimit(f"This account may make {rate} requests a second. Slow down.", code="rate_limited")
    _allowances[who.account_id] = (left - 1, now)
