"""The one error family. Each has a stable code, an HTTP status, and a message that names the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class FarmError(Exception):
    code = "error"
    status = 500
    retry_after: int | None = None
    """Seconds after which the same call may succeed; None where trying again can't help."""

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code


class InvalidRequest(FarmError):
    code, status = "invalid_request", 422


class TooLarge(FarmError):
    code, status = "too_large", 413


class Unauthorized(FarmError):
    code, status = "unauthorized", 401


class Forbidden(FarmError):
    code, status = "forbidden", 403


class NotFound(FarmError):
    code, status = "not_found", 404


class Conflict(FarmError):
    code, status = "conflict", 409


class OverLimit(FarmError):
    code, status, retry_after = "over_limit", 429, 1


class Unavailable(FarmError):
    """A service that the farm needs can't be reached for now."""

    code, status, retry_after = "unavailable", 503, 2


class SetupError(FarmError):
    """This machine or its settings keep a process from doing its job."""

    code = "setup_error"


class RenderFailed(FarmError):
    """A job can't be rendered, through a fault of its own."""

    code = "render_failed"


class LeaseLost(FarmError):
    """The attempt is over: its job was cancelled, ran out of time or went to another worker."""

    code = "lease_lost"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or else all of them."""
    names = sorted(known)
    if nearest := get_close_matches(name[:100], names, 1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
