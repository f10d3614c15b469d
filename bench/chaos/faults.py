"""The faults. Each breaks something, leaves it broken for a while, and mends what a person would."""

import signal
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import redis

from bench.chaos.testbed import LEASE_SECONDS, WORKERS
from farm import FarmError
from farm.server.storage.bucket import Bucket
from tests.support.attempts import damage

OUTAGE_SECONDS = LEASE_SECONDS + 1
FREEZE_SECONDS = LEASE_SECONDS + 2
MODEL_ABSENT_SECONDS = 10
SEARCH_SECONDS = 0.1
RUNNING_GOOD_JOBS = """
    SELECT jobs.id, work, worker FROM jobs JOIN attempts ON job_id = jobs.id
    WHERE attempts.finished_at IS NULL AND request->>'webhook' IS NOT NULL"""
LARGEST_GOOD_JOB = f"{RUNNING_GOOD_JOBS} ORDER BY work DESC LIMIT 1"
NEWEST_STORED_OBJECT = f"""
    SELECT key, worker FROM artifacts JOIN ({RUNNING_GOOD_JOBS}) AS running ON running.id = job_id
    WHERE role = %(role)s ORDER BY part DESC, position LIMIT 1"""


@dataclass(frozen=True)
class Strike:
    fault: str
    worker: str
    """The one to hit, if none is rendering a good job."""
    manner: str
    """How to damage an object."""


class Missed(Exception):
    """A fault could not be caused. The report says so."""


class Faults:
    """Each public method is a fault. It runs on a thread of its own, so faults may overlap."""

    def __init__(self, testbed, jobs_done: threading.Event):
        self._testbed = testbed
        self._site = testbed.site
        self._bucket = Bucket(testbed.site.settings)
        self._jobs_done = jobs_done
        self._moving_model = threading.Lock()
        self._stopping_receiver = threading.Lock()

    def kill_worker(self, strike):
        self._site.send(self._victim(strike), signal.SIGKILL)

    def drain_worker(self, strike):
        self._site.send(self._victim(strike), signal.SIGTERM)

    def kill_engine(self, strike):
        while not self._jobs_done.is_set():
            with suppress(StopIteration, psutil.Error):  # its worker is restarting
                return self._site.engine(self._victim(strike)).kill()
            time.sleep(SEARCH_SECONDS)
        raise Missed("no engine was running")

    def freeze_worker(self, strike):
        with self._frozen(self._victim(strike)):
            time.sleep(FREEZE_SECONDS)

    def kill_api(self, strike):
        self._site.send("api", signal.SIGKILL)

    def kill_keeper(self, strike):
        self._site.send("keeper", signal.SIGKILL)

    def flush_redis(self, strike):
        # A Redis that is down comes back empty anyway.
        with suppress(redis.ConnectionError), redis.from_url(self._site.env["FARM_REDIS_URL"]) as connection:
            connection.flushall()

    def kill_redis(self, strike):
        self._outage("valkey")

    def kill_postgres(self, strike):
        self._outage("postgres")

    def kill_s3(self, strike):
        self._outage("garage")

    def stop_receiver(self, strike):
        with self._stopping_receiver:
            self._testbed.receiver.stop()
            time.sleep(OUTAGE_SECONDS)
            self._testbed.receiver.start()

    # These connections stay silent for good, so only a deadline gets a process past them.

    def hang_postgres(self, strike):
        self._testbed.relays["postgres"].silence_existing()

    def hang_redis(self, strike):
        self._testbed.relays["redis"].silence_existing()

    def hang_s3(self, strike):
        self._testbed.relays["s3"].silence_existing()

    def fill_disk(self, strike):
        if not self._testbed.disks:
            raise Missed("this user may not mount a tmpfs")
        disk = self._testbed.disks[self._victim(strike)]
        disk.fill()
        time.sleep(OUTAGE_SECONDS)
        disk.free()

    def damage_window(self, strike):
        self._damage("piece", strike.manner)

    def damage_carry(self, strike):
        self._damage("carry", strike.manner)

    def damage_journal(self, strike):
        self._damage("journal", strike.manner)

    def remove_model(self, strike):
        """Restart every worker while the model's folder is absent."""
        folder = self._testbed.model_folder
        with self._moving_model:
            moved = folder.rename(folder.with_name("elsewhere"))
            for name in WORKERS:
                self._site.send(name, signal.SIGKILL)
            time.sleep(MODEL_ABSENT_SECONDS)
            moved.rename(folder)

    def _outage(self, server):
        with self._testbed.server_down(server):
            time.sleep(OUTAGE_SECONDS)

    @contextmanager
    def _frozen(self, worker):
        self._site.send(worker, signal.SIGSTOP)
        try:
            yield
        finally:
            self._site.send(worker, signal.SIGCONT)

    def _victim(self, strike):
        """The worker that has the largest good job. The bad account's jobs never draw a fault away."""
        with suppress(FarmError):
            for job in self._site.sql(LARGEST_GOOD_JOB):
                return self._worker_named(job["worker"]) or strike.worker
        return strike.worker

    def _worker_named(self, worker_id):
        return next((name for name in WORKERS if f"-{self._site.process(name).pid}-" in worker_id), None)

    def _damage(self, role, manner):
        """Damage an object of a running job. Its worker is frozen past its lease, so another must read it back."""
        while not self._jobs_done.wait(SEARCH_SECONDS):
            with suppress(FarmError):  # another fault is in the way
                for stored in self._site.sql(NEWEST_STORED_OBJECT, role=role):
                    if worker := self._worker_named(stored["worker"]):
                        with self._frozen(worker):
                            damage(self._bucket, stored["key"], manner)
                            time.sleep(FREEZE_SECONDS)
                        return
        raise Missed(f"no running job was seen with a stored {role}")


FAULTS = [name for name in vars(Faults) if not name.startswith("_")]
NEED_A_LONG_JOB = {
    "kill_worker",
    "drain_worker",
    "kill_engine",
    "freeze_worker",
    "fill_disk",
    "damage_window",
    "damage_carry",
    "damage_journal",
}
