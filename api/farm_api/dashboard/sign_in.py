"""Signing in and out."""

from flask import Blueprint, Response, request

from farm.server.accounts import sessions
from farm.spec.errors import Unauthorized
from farm_api import auth, cookie
from farm_api.context import farm
from farm_api.dashboard.layout import page

routes = Blueprint("sign_in", __name__)
LINK_HEADER = "X-Sign-In-Link"


@routes.get("/sign-in")
def form() -> Response:
    return page("sign_in.html")


@routes.post("/sign-in")
def sign_in() -> Response:
    """Trade a key or a link's token for a cookie. Either comes in a header, which no other origin's page can send."""
    link = request.headers.get(LINK_HEADER)
    caller = None if link else auth.by_key()
    with farm().db.begin() as tx:
        if link:
            caller = sessions.spend(tx, "link", link)
        if caller is None and cookie.holder(tx):  # the link was opened again, in the browser that it signed in
            return Response(status=204)
        if caller is None:
            raise Unauthorized("This link has been used, or has expired. Sign in with your key.")
        sessions.spend(tx, "cookie", cookie.token())
        token = sessions.issue(tx, "cookie", caller.key_id)
    return cookie.give(Response(status=204), token)


@routes.post("/sign-out")
def sign_out() -> Response:
    cookie.require_own_page()
    with farm().db.begin() as tx:
        sessions.spend(tx, "cookie", cookie.token())
    return cookie.give(Response(status=204), None)
