"""Plays a schedule against a new farm."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from bench.chaos.bad_account import BadAccount
from bench.chaos.faults import Faults, Missed
from bench.chaos.good_account import GoodAccount
from bench.chaos.report import make_report
from bench.chaos.testbed import Testbed
from farm import Unavailable
from tests.support.harness import until

THREADS = 256
"""More than can be held up by one outage, so that nothing starts late."""
SETTLE_SECONDS = 180
UNFINISHED_GOOD_JOBS = "SELECT 1 FROM jobs WHERE finished_at IS NULL AND request->>'webhook' IS NOT NULL"
UNFINISHED_WORK = """
    SELECT 1 FROM jobs WHERE finished_at IS NULL
    UNION SELECT 1 FROM deliveries WHERE due_at IS NOT NULL
    UNION SELECT 1 FROM objects WHERE sweep_at <= now()"""


def run(folder, schedule, *, with_bad_account, long_videos):
    """Returns the run's `Report`."""
    with ExitStack() as stack:
        testbed = Testbed(folder, stack)
        good = GoodAccount(testbed)
        bad = BadAccount(testbed, stack, long_videos=long_videos) if with_bad_account else None
        good.render_undisturbed(order for _, order in schedule.arrivals)
        faults = _play(testbed, schedule, good, bad)
        _wait_for_no_rows(testbed.site, UNFINISHED_WORK)
        return make_report(testbed, good, faults=faults, bad_jobs=bad.endings() if bad else {})


def _play(testbed, schedule, good, bad):
    """Submit the jobs and cause the faults, and wait for both to end. Returns how often each fault struck."""
    jobs_done = threading.Event()
    faults = Faults(testbed, jobs_done)

    def cause(strike):
        try:
            getattr(faults, strike.fault)(strike)
        except Missed as reason:
            return f"{strike.fault} (skipped: {reason})"
        return strike.fault

    events = [(moment, good.submit, order) for moment, order in schedule.arrivals]
    events += [(moment, cause, strike) for moment, strike in schedule.strikes]
    submissions = []
    strikes = []
    with ThreadPoolExecutor(THREADS) as threads:
        bad_traffic = threads.submit(bad.send_until, jobs_done) if bad else None
        try:
            began = time.monotonic()
            for moment, action, argument in sorted(events, key=lambda event: event[0]):
                time.sleep(max(0, began + moment - time.monotonic()))
                started = strikes if action is cause else submissions
                started.append(threads.submit(action, argument))
            for submission in submissions:
                submission.result()
            _wait_for_no_rows(testbed.site, UNFINISHED_GOOD_JOBS)
        finally:
            jobs_done.set()
    if bad_traffic:
        bad_traffic.result()
    return dict(Counter(strike.result() for strike in strikes))


def _wait_for_no_rows(site, query):
    """If that takes too long, the report shows what was left."""

    def is_empty():
        try:
            return not site.sql(query)
        except Unavailable:
            return False

    with suppress(TimeoutError):
        until(is_empty, SETTLE_SECONDS, every=0.5)
