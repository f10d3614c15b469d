"""Which of pytest's processes runs which test file, and in what order.

There are three processes for two cores, because many tests wait for a lease to lapse or a connection to time out.
One process takes those, while the other two keep the cores busy.
"""

from xdist.scheduler import LoadFileScheduling

WAITING = (
    "tests/scenarios/test_chaos.py",
    "tests/scenarios/test_faults.py",
    "tests/scenarios/test_neighbours.py",
    "tests/scenarios/test_outages.py",
    "tests/scenarios/test_troubled_worker.py",
    "tests/server/bus/",
    "tests/server/db/test_connection.py",
    "tests/server/storage/test_bucket.py",
    "tests/server/storage/test_ledger.py",
)
"""Files that spend much of their time waiting. None uses `farm`, so their process never starts one."""
LONGEST = ("tests/scenarios/", "tests/cli/local/", "tests/api/test_bad_input.py")
"""Were one of these to start last, the other processes would be idle until it ended."""


class Scheduling(LoadFileScheduling):
    """Hands out whole files, in order, and all those that wait to one process."""

    def _split_scope(self, nodeid):
        return "waiting" if nodeid.startswith(WAITING) else super()._split_scope(nodeid)


def uses_farm(item):
    return "farm" in item.fixturenames


def put_in_order(items):
    """The files that wait come first. Those that use `farm` come next, so that it can be stopped early."""
    files_with_farm = {item.path for item in items if uses_farm(item)}

    def turn(item):
        return (
            not item.nodeid.startswith(WAITING),
            item.path not in files_with_farm,
            not item.nodeid.startswith(LONGEST),
        )

    items.sort(key=turn)


def is_farm_still_needed(item):
    """Whether this test or a later one uses `farm`."""
    items = item.session.items
    return any(map(uses_farm, items[items.index(item) :]))
