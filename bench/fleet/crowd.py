"""Simulated workers on the real claim, lease and publishing code, to see what each costs Postgres.

./run python -m bench.fleet.crowd

Each beats and looks at the queue once a second, and renders nothing. They share a few connections, as behind a pooler.
"""

import heapq
import multiprocessing
import random
import statistics
import time
from collections import defaultdict

from bench.fleet.stage import options, say, stage
from farm.server.db import Database
from farm.server.fleet import commands, workers
from farm.server.jobs import checkpoints, transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.queue import claim, lanes
from farm.server.storage import ledger
from farm.spec.admin import Worker
from farm.spec.job import Metrics, Progress
from farm.spec.request import JobRequest
from farm_worker.supervisor.dispatch import turn

LEASE, PROCESSES = 15, 4
FACTS = {"content_type": "video/mp4", "bytes": 4, "sha256": "0" * 64}


class Simulated:
    def __init__(self, db, name, job_seconds, times):
        self._db, self._me, self._job_seconds, self._times = db, claim.Claimant(name, 0, LEASE), job_seconds, times
        self._lease, self._ends = None, 0
        self._first_share = random.Random(name).random()

    def second(self):
        if self._lease and time.monotonic() >= self._ends:
            self._timed(self.publish)
        self._timed(self.look if self._lease else self.claim)
        self._timed(self.beat)

    def _timed(self, action):
        started = time.perf_counter()
        action()
        self._times[action.__name__].append(time.perf_counter() - started)

    def claim(self):
        with self._db.begin() as tx:
            [taken] = claim.take(tx, self._me, min(lanes.open_to(tx, 0), key=turn))
        with self._db.begin() as tx:
            checkpoints.begin(tx, taken.lease, JobRequest.read(taken.request), "edition")
        self._lease, self._ends = taken.lease, time.monotonic() + self._job_seconds * self._first_share
        self._first_share = 1

    def look(self):
        with self._db.read() as tx:
            lanes.any_above(tx, 0)

    def beat(self):
        done = Progress(fraction=max(0, 1 - (self._ends - time.monotonic()) / self._job_seconds), stage="denoising")
        me = Worker(id=self._me.id, state="rendering", device="cpu", gpu_memory_mb=0, model="demo", notes=[], unfit={})
        with self._db.begin() as tx:
            tx.run("SET LOCAL synchronous_commit = off")
            assert not checkpoints.renew(tx, [checkpoints.Renewal(self._lease, done, Metrics())], LEASE), (
                "a lease lapsed"
            )
            workers.report(tx, me, {}, LEASE)
            commands.pending(tx, me.id)

    def publish(self):
        lease, self._lease = self._lease, None
        with self._db.begin() as tx:
            ledger.record(tx, lease.job_id, lease.job_id, lease.attempt)
        with self._db.begin() as tx:
            transitions.succeed(
                tx, lease, [Artifact("output", 0, lease.job_id, FACTS)], Metrics(gpu_seconds=self._job_seconds)
            )


def simulate(url, names, job_seconds, seconds):
    db, times, started = Database(url, 1), defaultdict(list), time.monotonic()
    due = [(started + n / len(names), n, Simulated(db, name, job_seconds, times)) for n, name in enumerate(names)]
    while time.monotonic() < started + seconds:
        at, n, worker = due[0]
        time.sleep(max(0, at - time.monotonic()))
        worker.second()
        heapq.heapreplace(due, (max(at + 1, time.monotonic()), n, worker))
    return times


def cpu_seconds(process):
    """Its children that have ended are counted in its own figures."""
    return sum(process.cpu_times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in process.children())


def main():
    args = options(__doc__, workers=1000, job_seconds=60.0, seconds=60.0)
    with stage() as (site, _, _):
        site.start("api", "keeper")
        for _ in range(2):
            site.client.submit_batch([{"prompt": "red"}] * 10_000)
        names, postgres = [f"worker-{n}" for n in range(args.workers)], site.servers.process("postgres")
        shares = [
            (site.env["FARM_DATABASE_URL"], names[n::PROCESSES], args.job_seconds, args.seconds)
            for n in range(PROCESSES)
        ]
        with multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
            before, [wal] = cpu_seconds(postgres), site.sql("SELECT pg_current_wal_lsn() AS start")
            results = pool.starmap(simulate, shares)
            used = (cpu_seconds(postgres) - before) / args.seconds
        [written] = site.sql("SELECT (pg_current_wal_lsn() - %(start)s::pg_lsn)::float / 1e6 AS mb", **wal)
        for name in ("claim", "look", "beat", "publish"):
            times = [seconds for result in results for seconds in result[name]]
            cuts = statistics.quantiles(times, n=100)
            say(
                f"{name}: {len(times) / args.seconds:.0f}/s; median {1000 * cuts[49]:.1f} ms, "
                f"99th percentile {1000 * cuts[98]:.1f} ms"
            )
        lost = site.sql("SELECT 1 FROM attempts WHERE outcome = 'lost'")
        say(
            f"Postgres used {used:.2f} cores and wrote {written['mb'] / args.seconds:.1f} MB/s of log; "
            f"{len(lost)} leases lapsed"
        )


if __name__ == "__main__":
    main()
