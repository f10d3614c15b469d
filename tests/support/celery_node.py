"""A process that holds a `Consumer` and no engine, and the `celery` command. Celery allows a process one consumer."""

import json
import os
import subprocess
import sys
import threading
from collections import defaultdict

import structlog

from farm.cli.local.children import Program
from farm.server.bus import Bus, Consumer
from farm.server.logs import configure_logs
from farm.server.settings import Settings, load
from tests.support.harness import until


def celery(site, *arguments):
    """Run `celery -A farm.celery`, as an operator would."""
    command = [sys.executable, "-m", "celery", "-A", "farm.celery", *arguments]
    return subprocess.run(command, env=site.environment(), capture_output=True, text=True, timeout=100)


class CeleryNode:
    """Starts that process, tells it what to do, and reads from its log what it did."""

    def __init__(self, site, name, **settings):
        self.site = site
        self.name = name
        self.hostname = f"farm@{name}"
        self._orders = site.folder.path / f"{name}.orders"
        os.mkfifo(self._orders)
        command = [sys.executable, "-m", __name__, name, str(self._orders)]
        site.launch(Program(name, command, options={"env": site.environment(**settings)}))
        until(lambda: self.logged("ready"))

    def tell(self, *order):
        self._orders.write_text(json.dumps(order) + "\n")

    def logged(self, event):
        return self.site.logged(self.name, event)

    def runs_of(self, job_id):
        return [run for run in self.logged("running") if run["job"] == job_id]


def main(name, orders_path):
    configure_logs("node")
    log = structlog.get_logger()
    bus = Bus(load(Settings))
    consumer = Consumer(bus, name, on_wake=lambda: log.info("woken"), on_recheck=lambda: log.info("rechecking"))
    may_end = defaultdict(threading.Event)

    def start(job_id):
        ending = may_end[job_id]

        def body():
            task = bus.app.current_worker_task
            log.info("running", job=job_id, task=task.name if task else None)
            ending.wait()
            return "rendered"

        consumer.run_attempt(job_id, 1, body)

    actions = {"listen": consumer.listen, "start": start, "end": lambda job_id: may_end[job_id].set()}
    with os.fdopen(os.open(orders_path, os.O_RDWR)) as orders:  # open for writing too, so that it never reaches its end
        log.info("ready")
        for line in orders:
            action, *arguments = json.loads(line)
            actions[action](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
