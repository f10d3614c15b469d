"""Who is calling, and whether they may."""

from collections.abc import Callable

from flask import g, request
from flask_openapi import APIBlueprint

from farm.server.accounts import keys
from farm.spec.admin import ACCOUNT_PATHS
from farm.spec.errors import Forbidden, Unauthorized
from farm.spec.values import refused
from farm_api import cookie, rate_limit, slots
from farm_api.context import caller, farm
from farm_api.errors import RESPONSES

SESSION_PATHS = ("/v1/jobs", "/v1/batches", "/v1/files", "/v1/deliveries", "/v1/workers", "/v1/accounts")
"""What the dashboard's buttons need. Nothing here gives a secret that would outlast the session."""


def keyed(tag: str, *, admin: bool = False, name: str | None = None) -> APIBlueprint:
    """A group of /v1 routes that need a key. A second group under one tag needs a `name`."""
    routes = APIBlueprint(
        name or (f"{tag}_admin" if admin else tag),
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
    found = farm().callers.find(secret.strip())
    if found is None:
        raise Unauthorized("This key is unknown or revoked. An admin can make one with `farm keys create NAME`.")
    return found


def by_cookie() -> keys.Caller:
    with farm().db.read() as tx:
        found = cookie.holder(tx)
    if found is None:
        raise Unauthorized("You are signed out. Sign in again.")
    return found


def admit(identify: Callable[[], keys.Caller]) -> None:
    """Let the caller in, within the account's limits. A request that stays open calls `identify` again."""
    found = identify()
    g.caller = found
    g.identify = identify
    rate_limit.spend(found)
    slots.admit(found.account_id)


def _authenticate() -> None:
    """Admit the caller by key or, for the dashboard's buttons, by its cookie together with its CSRF token."""
    if cookie.CSRF_HEADER in request.headers:
        admit(by_cookie)
        cookie.require_own_page()
        if not request.path.startswith(SESSION_PATHS):
            raise Forbidden("This needs the key itself, not a dashboard session.")
    else:
        admit(by_key)
    if request.query_string and "account" in request.args:
        if not request.path.startswith(ACCOUNT_PATHS):
            raise refused("account", "This route acts only for your own account. Leave it out.")
        act_for(request.args["account"])


def act_for(name: str) -> None:
    """Serve the rest of an admin's request as if that account had sent it."""
    if not caller().admin:
        raise Forbidden("Only an admin may name an account.", "account")
    if "\x00" in name:
        raise refused("account", "Text can't hold a NUL character.")
    with farm().db.read() as tx:
        g.caller = keys.acting_for(tx, caller(), name)


def require_admin() -> None:
    if not caller().admin:
        raise Forbidden("This needs an admin key.")
