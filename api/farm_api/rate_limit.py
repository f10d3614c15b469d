"""How often an account may call. Each process counts for itself, since Redis may be away."""

import time
from typing import NamedTuple

from farm.server.accounts.keys import Caller
from farm.spec.errors import OverLimit

BURST_SECONDS = 2


class TokenBucket(NamedTuple):
    tokens: float
    counted_at: float


_buckets: dict[int, TokenBucket] = {}


def spend(caller: Caller) -> None:
    """Count one request of the caller's account, or refuse it."""
    rate = caller.requests_per_second
    now = time.monotonic()
    tokens: float = rate * BURST_SECONDS
    if bucket := _buckets.get(caller.account_id):
        tokens = min(tokens, bucket.tokens + (now - bucket.counted_at) * rate)
    if tokens < 1:
        raise OverLimit(f"This account may make {rate} requests a second. Slow down.", code="rate_limited")
    _buckets[caller.account_id] = TokenBucket(tokens - 1, now)
