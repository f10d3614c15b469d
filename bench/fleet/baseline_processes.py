"""Starts and drives the textbook job queue of `baseline.py`."""

import subprocess
import sys
from contextlib import suppress

import httpx2
from celery import Celery
from kombu import Connection

from farm.cli.local import identity
from farm.cli.local.children import Program
from tests.support.harness import until

MODULE = "bench.fleet.baseline"
CREATE_TABLES = f"from {MODULE} import Base, engine; Base.metadata.create_all(engine)"


class BaselineProcesses:
    def __init__(self, site):
        self._site = site
        self._control = Celery(broker=site.env["FARM_REDIS_URL"]).control
        self.port = identity.free_port()
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=300)

    def start_api(self, processes=1):
        subprocess.run([sys.executable, "-c", CREATE_TABLES], env=self._site.environment(), check=True)
        command = [
            "gunicorn",
            f"--bind=127.0.0.1:{self.port}",
            f"--workers={processes}",
            "--threads=8",
            "--no-control-socket",
            "--keep-alive=75",
            f"{MODULE}:app",
        ]
        self._launch("baseline-api", command, {})
        until(self._api_answers)

    def start_workers(self, *names, queue="celery", **environment):
        command = ["celery", "-A", f"{MODULE}:celery", "worker"]
        flags = ["--pool=solo", "--without-gossip", "--without-mingle", "--loglevel=INFO", f"--queues={queue}"]
        for name in names:
            self._launch(name, [*command, f"--hostname={name}", *flags], environment)

    def wait_for(self, *names):
        until(lambda: all(" ready." in self._site.log(name) for name in names), 300)

    def wake(self, name):
        """Give the jobs' queue to a worker that was started on another."""
        self._control.add_consumer("celery", destination=[f"celery@{name}"])

    def redeliver(self):
        """Put a dead worker's task back at once, where Celery would wait out its visibility timeout of an hour."""
        url = self._site.env["FARM_REDIS_URL"]
        with Connection(url, transport_options={"visibility_timeout": 0}) as connection:
            channel = connection.default_channel
            for tag in channel.client.zrange(channel.qos.unacked_index_key, 0, -1):
                channel.qos.restore_by_tag(tag, leftmost=False)

    def submit(self, calls):
        return self.http.post("/jobs", json=calls).raise_for_status().json()

    def _api_answers(self):
        with suppress(httpx2.TransportError):
            return self.http.get("/queue").is_success
        return False

    def _launch(self, name, module_command, environment):
        options = {"env": self._site.environment(**environment, C_FORCE_ROOT=1)}
        self._site.launch(Program(name, [sys.executable, "-m", *module_command], options=options))
