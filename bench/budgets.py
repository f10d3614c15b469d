"""Fifty submissions at once, against a budget with room for five, on a real worker.

./run python -m bench.budgets
"""

import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.command_line import read_options
from bench.timing import say
from farm import OverBudget
from tests.support.customers import customer
from tests.support.harness import Servers, Site

SUBMISSIONS = 50
ROOM = 5
REQUEST = {"prompt": "a red circle moving left", "model": "demo"}
ESTIMATES = {"right": 1, "half of the cost": 0.5, "a tenth of the cost": 0.1}
"""How much of a job's true cost the farm expects."""


def submit_together(client):
    """Returns the jobs that were accepted."""
    start = threading.Barrier(SUBMISSIONS)

    def submit(_):
        start.wait()
        try:
            return client.submit(**REQUEST)
        except OverBudget:
            return None

    with ThreadPoolExecutor(SUBMISSIONS) as pool:
        return [job for job in pool.map(submit, range(SUBMISSIONS)) if job]


def spend(site, budget, label):
    with customer(site, budget_gpu_seconds=budget) as client:
        ended = [client.wait(job) for job in submit_together(client)]
        used = sum(row.gpu_seconds for row in client.usage())
    outcomes = Counter(job.error.code if job.error else job.status for job in ended)
    say(f"Estimates are {label}: {len(ended)} accepted, {dict(outcomes)}, {used / budget:.1%} of {budget:.1f} s used.")


def main():
    options = read_options(__doc__, rounds=3)
    with (
        tempfile.TemporaryDirectory() as folder,
        Servers(Path(folder) / "servers") as servers,
        Site(servers, api_processes=2) as site,
    ):
        site.start("worker", "api", "keeper")
        site.client.generate(**REQUEST)
        for _ in range(options.rounds):
            for label, share in ESTIMATES.items():
                site.sql("DELETE FROM timings RETURNING model")
                cost = site.client.generate(**REQUEST).gpu_seconds
                site.sql("UPDATE timings SET rate = rate * %(share)s RETURNING model", share=share)
                spend(site, ROOM * cost, label)


if __name__ == "__main__":
    main()
