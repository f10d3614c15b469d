"""The one error family. Each has a stable code, an HTTP status, and a message that names the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class FarmError(Exception):
    code = "error"
    status = 500
    retry_after: int | None = None
    """Seconds after which the same call may succeed; None where trying again can't help."""
    request_id: str | None = None
    """In the client, the id by which the API's log knows the call."""

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code


class InvalidRequest(FarmError):
    code = "invalid_request"
    status = 422


class TooLarge(FarmError):
    code = "too_large"
    status = 413


class Unauthorized(FarmError):
    code = "unauthorized"
    status = 401


class OverBudget(FarmError):
    code = "over_budget"
    status = 402


class Forbidden(FarmError):
    code = "forbidden"
    status = 403


class NotFound(FarmError):
    code = "not_found"
    status = 404


class Conflict(FarmError):
    code = "conflict"
    status = 409


class OverLimit(FarmError):
    code = "over_limit"
    status = 429
    retry_after = 1


class Unavailable(FarmError):
    """A service that the farm needs can't be reached for now."""

    code = "unavailable"
    status = 503
    retry_after = 2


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
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names)}."
