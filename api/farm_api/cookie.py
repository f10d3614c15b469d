"""The dashboard's session cookie, and the token which shows that a request came from one of its own pages."""

import hashlib
import hmac
from urllib.parse import urlsplit

from flask import Response, request

from farm.server.accounts import sessions
from farm.server.accounts.keys import Caller
from farm.server.db import Tx
from farm.spec.errors import Forbidden
from farm_api.context import public_url, root

CSRF_HEADER = "X-CSRF-Token"


def _name() -> str:
    """The cookie's name. It has the port, since a host's ports share cookies and may have other farms."""
    return f"farm_session_{urlsplit(public_url()).port or ''}".rstrip("_")


def token() -> str:
    return request.cookies.get(_name(), "")


def csrf_token() -> str:
    return hmac.new(token().encode(), b"csrf", hashlib.sha256).hexdigest()


def require_own_page() -> None:
    """Refuse a request that lacks this session's CSRF token.

    SameSite can't do this: another port or subdomain counts as the same site.
    """
    if not hmac.compare_digest(request.headers.get(CSRF_HEADER, "").encode(), csrf_token().encode()):
        raise Forbidden("This page is from another session. Reload it.", code="csrf")


def holder(tx: Tx) -> Caller | None:
    return sessions.resume(tx, token()) if token() else None


def give(response: Response, new: str | None) -> Response:
    """Set the cookie on a response. None takes it away."""
    # The page's own origin tells of TLS that ends at a proxy.
    secure = request.is_secure or request.headers.get("Origin", "").startswith("https://")
    lifetime = sessions.LIFETIMES["cookie"] if new else 0
    response.set_cookie(_name(), new or "", lifetime, path=root() or "/", secure=secure, httponly=True, samesite="Lax")
    return response
