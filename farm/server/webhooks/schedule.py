"""When a failed delivery is tried again."""

import random
import time
from email.utils import mktime_tz, parsedate_tz

GIVE_UP_SECONDS = 3 * 86400
LONGEST_WAIT = 4 * 3600
LONGEST_RETRY_AFTER = 86400


def next_wait(failures: int, age: float, retry_after: str | None) -> float | None:
    """About 1 s after the first failure, doubling up to four hours; None once three days have passed."""
    if age >= GIVE_UP_SECONDS:
        return None
    backoff: float = min(2 ** (failures - 1), LONGEST_WAIT) * random.uniform(0.8, 1.2)
    return max(backoff, min(_retry_after_seconds(retry_after or ""), LONGEST_RETRY_AFTER))


def _retry_after_seconds(header: str) -> float:
    """Retry-After is a number of seconds or a date."""
    try:
        if date := parsedate_tz(header):
            return mktime_tz(date) - time.time()
        return int(header)
    except (ValueError, OverflowError):
        return 0
