"""What these benchmarks share: a farm and the baseline on one set of servers."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from celery import Celery
from kombu import Connection

from farm.cli.local import identity
from farm.cli.local.children import Program
from tests.support.harness import Servers, Site, until

STARTED = time.monotonic()
MODULE = "bench.fleet.baseline"


def say(text):
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def options(doc, **defaults):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in defaults.items():
        how = {"action": "store_true"} if default is False else {"type": type(default), "default": default}
        parser.add_argument(f"--{name.replace('_', '-')}", **how)
    return parser.parse_args()


def median_ms(action, times=41):
    samples = []
    for _ in range(times):
        started = time.perf_counter()
        action()
        samples.append(time.perf_counter() - started)
    return 1000 * statistics.median(samples)


class Baseline:
    def __init__(self, site):
        self._site, self.port = site, identity.free_port()
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=300)
        self._control = Celery(broker=site.env["FARM_REDIS_URL"]).control

    def start_api(self, processes=1):
        tables = f"from {MODULE} import Base, engine; Base.metadata.create_all(engine)"
        subprocess.run([sys.executable, "-c", tables], env=self._site.environment(), check=True)
        flags = [f"--bind=127.0.0.1:{self.port}", f"--workers={processes}", "--threads=8", "--no-control-socket"]
        self._launch("baseline-api", ["gunicorn", *flags, "--keep-alive=75", f"{MODULE}:app"], {})
        until(self._answers)

    def _answers(self):
        with suppress(httpx2.TransportError):
            return self.http.get("/queue").is_success

    def start_workers(self, *names, queue="celery", **environment):
        flags = ["--pool=solo", "--without-gossip", "--without-mingle", "--loglevel=INFO", f"--queues={queue}"]
        for name in names:
            self._launch(
                name, ["celery", "-A", f"{MODULE}:celery", "worker", f"--hostname={name}", *flags], environment
            )

    def wait_for(self, *names):
        for name in names:
            until(lambda name=name: " ready." in self._site.log(name), 300)

    def enlist(self, name):
        """A worker that was started on another queue."""
        self._control.add_consumer("celery", destination=[f"celery@{name}"])

    def redeliver(self):
        """At once, where Celery would wait out its visibility timeout of an hour."""
        with Connection(self._site.env["FARM_REDIS_URL"], transport_options={"visibility_timeout": 0}) as connection:
            qos = (channel := connection.default_channel).qos
            for tag in channel.client.zrange(qos.unacked_index_key, 0, -1):
                qos.restore_by_tag(tag, leftmost=False)

    def submit(self, calls):
        return self.http.post("/jobs", json=calls).raise_for_status().json()

    def finished(self):
        """How many, and the seconds from the first start to the last end."""
        return span(self._site, "baseline_jobs")

    def clear(self):
        self._site.sql("DELETE FROM baseline_jobs RETURNING 1")

    def _launch(self, name, module, environment):
        options = {"env": self._site.environment(**environment, C_FORCE_ROOT=1)}
        self._site.launch(Program(name, [sys.executable, "-m", *module], options=options))


def span(site, table="jobs"):
    [row] = site.sql(
        f"""SELECT count(*) FILTER (WHERE status = 'succeeded') AS done,
                   extract(epoch FROM max(finished_at) - min(started_at))::float AS seconds FROM {table}"""
    )
    return row["done"], row["seconds"]


@contextmanager
def stage(**settings):
    say(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch)) as servers, Site(servers, **settings) as site:
        try:
            yield site, Baseline(site), Path(scratch)
        except BaseException:
            print(*(f"--- {name}\n{site.log(name)[-2000:]}" for name in list(site.programs)[:6]), sep="\n")
            raise


def command(site, name, action, **body):
    """Give a worker a command, and wait until it is carried out."""
    path = f"/v1/workers/{site.worker(name)['id']}/{action}"
    done = site.http.post(path, json=body, headers={"Prefer": "wait=110"}).raise_for_status().json()
    if done["status"] != "done":
        raise SystemExit(f"{action}: {done}")
