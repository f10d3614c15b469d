"""Which failures a client tries again, how soon, and for how long."""

import math
import time

import httpx2

from farm.spec.errors import FarmError, Unavailable

Failure = FarmError | httpx2.TransportError
FAILURES = (FarmError, httpx2.TransportError)
NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout)
NOTHING_DONE = ("unavailable", "rate_limited")
"""The codes by which the farm itself says that a request had no effect."""
OUTAGE_SECONDS = 600
"""How long `wait` and `stream` sit out a farm that is away. The job is safe meanwhile."""


class Retries:
    """Allows more tries for `seconds` after the first failure, and none past `deadline` on the monotonic clock.

    A request that isn't `repeatable` is tried again only if it surely had no effect.
    """

    def __init__(self, seconds: float, *, repeatable: bool = True, deadline: float = math.inf) -> None:
        self._seconds = seconds
        self._repeatable = repeatable
        self._deadline = deadline
        self._failing_since: float | None = None

    def reset(self) -> None:
        """Note that a try has worked."""
        self._failing_since = None

    def delay_after(self, failure: Failure) -> float:
        """How long to sleep before the next try. Raises the failure as a FarmError if there should be none."""
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        waited = now - self._failing_since
        safe = self._repeatable or _had_no_effect(failure)
        error = _as_farm_error(failure, safe_to_repeat=safe)
        if not safe or error.retry_after is None:
            raise error from None
        if error.code == "queue_full":  # It lasts until jobs start, which may take hours.
            raise error from None
        if waited >= self._seconds or now >= self._deadline:
            raise error from None
        return min(0.1 + waited / 2, error.retry_after)


def _had_no_effect(failure: Failure) -> bool:
    if isinstance(failure, FarmError):
        return failure.code in NOTHING_DONE
    return isinstance(failure, NEVER_SENT)


def _as_farm_error(failure: Failure, *, safe_to_repeat: bool) -> FarmError:
    if isinstance(failure, FarmError):
        return failure
    host = failure.request.url.netloc.decode()
    cause = type(failure).__name__
    if safe_to_repeat:
        return Unavailable(f"Could not reach {host} ({cause}). Is the farm up, and FARM_URL right?")
    return Unavailable(f"{host} did not answer ({cause}). Look whether the request took effect before you repeat it.")
