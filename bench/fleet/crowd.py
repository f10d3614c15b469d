"""Simulated workers on the real claim, lease and publishing code, to see what each costs Postgres.

./run python -m bench.fleet.crowd

Each sends a heartbeat and polls the queue once a second, and renders nothing. They share a few connections, as behind
a pooler.
"""

import heapq
import multiprocessing
import random
import statistics
import time
from collections import defaultdict

from bench.command_line import read_options
from bench.fleet.claiming import claim_next
from bench.fleet.side_by_side import side_by_side
from bench.timing import say, seconds_of
from farm.server.db import Database
from farm.server.fleet import commands, workers
from farm.server.jobs import checkpoints, renewals, transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.queue import lanes
from farm.server.storage import ledger
from farm.spec.admin import Worker
from farm.spec.job import Metrics, Progress
from farm.spec.request import JobRequest

LEASE_SECONDS = 15
PROCESSES = 4
OUTPUT_FACTS = {"content_type": "video/mp4", "bytes": 4, "sha256": "0" * 64}
RENDERING = {"state": "rendering", "device": "cpu", "gpu_memory_mb": 0, "model": "demo", "notes": [], "unfit": {}}
WAL_MB_SINCE = "SELECT (pg_current_wal_lsn() - %(start)s::pg_lsn)::float / 1e6 AS mb"


class SimulatedWorker:
    def __init__(self, db, name, job_seconds, times):
        self._db = db
        self._name = name
        self._job_seconds = job_seconds
        self._times = times
        self._lease = None
        self._job_ends_at = 0
        # The first job is cut short at random, so that the workers don't all finish at once.
        self._next_job_seconds = job_seconds * random.Random(name).random()

    def tick(self):
        """What a worker does in one second."""
        if self._lease and time.monotonic() >= self._job_ends_at:
            self._time(self.publish)
        self._time(self.poll if self._lease else self.claim)
        self._time(self.heartbeat)

    def claim(self):
        taken = claim_next(self._db, self._name, LEASE_SECONDS)
        with self._db.begin() as tx:
            checkpoints.begin(tx, taken.lease, JobRequest.read(taken.request), "fingerprint")
        self._lease = taken.lease
        self._job_ends_at = time.monotonic() + self._next_job_seconds
        self._next_job_seconds = self._job_seconds

    def poll(self):
        with self._db.read() as tx:
            lanes.any_above(tx, priority=0)

    def heartbeat(self):
        share_left = (self._job_ends_at - time.monotonic()) / self._job_seconds
        progress = Progress(fraction=min(1, max(0, 1 - share_left)), stage="denoising")
        with self._db.begin() as tx:
            tx.run("SET LOCAL synchronous_commit = off")
            lost = renewals.renew(tx, [renewals.Renewal(self._lease, progress, Metrics())], LEASE_SECONDS)
            assert not lost, "a lease lapsed"
            workers.report(tx, Worker(id=self._name, **RENDERING), {}, LEASE_SECONDS)
            commands.pending(tx, self._name)

    def publish(self):
        lease = self._lease
        key = lease.job_id
        with self._db.begin() as tx:
            ledger.record(tx, key, lease.job_id, lease.attempt)
        with self._db.begin() as tx:
            output = Artifact("output", 0, key, OUTPUT_FACTS)
            transitions.succeed(tx, lease, [output], Metrics(gpu_seconds=self._job_seconds))
        self._lease = None

    def _time(self, action):
        self._times[action.__name__].append(seconds_of(action))


def simulate(database_url, names, job_seconds, seconds):
    """Run some workers on one connection, their ticks spread over each second. Returns each action's times."""
    db = Database(database_url, connections=1)
    times = defaultdict(list)
    simulated = [SimulatedWorker(db, name, job_seconds, times) for name in names]
    started = time.monotonic()
    due = [(started + number / len(names), number) for number in range(len(names))]
    while time.monotonic() < started + seconds:
        due_at, number = due[0]
        time.sleep(max(0, due_at - time.monotonic()))
        simulated[number].tick()
        heapq.heapreplace(due, (max(due_at + 1, time.monotonic()), number))
    return times


def cpu_seconds(process):
    """Of a process and all its children, living or ended."""
    own = process.cpu_times()
    living = [child.cpu_times() for child in process.children()]
    ended = own.children_user + own.children_system
    return own.user + own.system + ended + sum(child.user + child.system for child in living)


def report_action(name, times, seconds):
    percentiles = statistics.quantiles(times, n=100)
    say(
        f"{name}: {len(times) / seconds:.0f}/s; median {1000 * percentiles[49]:.1f} ms, "
        f"99th percentile {1000 * percentiles[98]:.1f} ms"
    )


def main():
    options = read_options(__doc__, workers=1000, job_seconds=60.0, seconds=60.0)
    names = [f"worker-{number}" for number in range(options.workers)]
    with side_by_side() as bench:
        site = bench.site
        for _ in range(2):
            site.client.submit_batch([{"prompt": "red"}] * 10_000)
        postgres = site.servers.process("postgres")
        shares = [
            (site.env["FARM_DATABASE_URL"], names[number::PROCESSES], options.job_seconds, options.seconds)
            for number in range(PROCESSES)
        ]
        with multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
            [wal_position] = site.sql("SELECT pg_current_wal_lsn() AS start")
            cpu_before = cpu_seconds(postgres)
            results = pool.starmap(simulate, shares)
            cores = (cpu_seconds(postgres) - cpu_before) / options.seconds
        [wal] = site.sql(WAL_MB_SINCE, **wal_position)
        for action in ("claim", "poll", "heartbeat", "publish"):
            report_action(action, [seconds for times in results for seconds in times[action]], options.seconds)
        lost = site.sql("SELECT 1 FROM attempts WHERE outcome = 'lost'")
        say(
            f"Postgres used {cores:.2f} cores and wrote {wal['mb'] / options.seconds:.1f} MB/s of log; "
            f"{len(lost)} leases lapsed"
        )


if __name__ == "__main__":
    main()
