"""/v1/sign-in-links"""

from flask import Response

from farm.server.accounts import sessions
from farm.spec.values import Value
from farm_api.auth import keyed
from farm_api.context import caller, farm, public_url, reply

routes = keyed("sign-in")


class SignInLink(Value):
    url: str
    expires_in: int


@routes.post("/sign-in-links", responses={201: SignInLink})
def create_sign_in_link() -> Response:
    """Make an address that opens the dashboard, once, as this key"""
    with farm().db.begin() as tx:
        token = sessions.issue(tx, "link", caller().key_id)
    # A browser never sends a fragment, so no log holds the token and no link preview spends it.
    url = f"{public_url()}/sign-in#{token}"
    return reply(SignInLink(url=url, expires_in=int(sessions.LIFETIMES["link"].total_seconds())), 201)
