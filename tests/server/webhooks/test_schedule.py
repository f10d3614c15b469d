"""When a failed delivery is tried again."""

import time
from email.utils import formatdate

import pytest

from farm.server.webhooks.schedule import next_wait


def test_retries_spread_over_about_three_days():
    waits = []
    while (wait := next_wait(len(waits) + 1, sum(waits), None)) is not None:
        waits.append(wait)
    assert 3 <= sum(waits) / 86400 < 3.25
    assert waits[0] < 2
    assert len(set(waits)) == len(waits)


def test_retry_after_is_honoured_up_to_a_day():
    assert next_wait(1, 0, formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=5)
    for junk in ("soon", "-5", ""):
        assert next_wait(1, 0, junk) < 2
    assert next_wait(1, 0, "9" * 400) == 86400
