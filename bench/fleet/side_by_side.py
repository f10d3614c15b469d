"""What the fleet's benchmarks share: a farm and the baseline on one set of servers, and each one's table of jobs."""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.fleet.baseline_processes import BaselineProcesses
from bench.timing import say
from tests.support.harness import Servers, Site, until


@dataclass(frozen=True)
class Finished:
    count: int
    seconds: float
    """From the first job's start to the last one's end."""

    @property
    def per_second(self):
        return self.count / self.seconds


class JobsTable:
    def __init__(self, site, name):
        self._site = site
        self._name = name

    def finished(self):
        [row] = self._site.sql(
            f"""SELECT count(*) FILTER (WHERE status = 'succeeded') AS count,
                       extract(epoch FROM max(finished_at) - min(started_at))::float AS seconds
                FROM {self._name}"""
        )
        return Finished(**row)

    def wait_for(self, count, seconds=600, every=0.5):
        """Wait until this many jobs have succeeded."""
        until(lambda: self.finished().count == count, seconds, every)
        return self.finished()

    def clear(self):
        self._site.sql(f"DELETE FROM {self._name} RETURNING 1")


class SideBySide:
    def __init__(self, site, scratch):
        self.site = site
        self.scratch = scratch
        self.baseline = BaselineProcesses(site)
        self.farm_jobs = JobsTable(site, "jobs")
        self.baseline_jobs = JobsTable(site, "baseline_jobs")

    def command(self, worker, action, **body):
        """Give one of the farm's workers a command, and wait until it is carried out."""
        path = f"/v1/workers/{self.site.worker(worker)['id']}/{action}"
        command = self.site.http.post(path, json=body, headers={"Prefer": "wait=110"}).raise_for_status().json()
        if command["status"] != "done":
            raise SystemExit(f"{action}: {command}")


@contextmanager
def side_by_side(**settings):
    """The farm's API and keeper are running. If the benchmark fails, the ends of the logs are printed."""
    say(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Servers(Path(scratch)) as servers,
        Site(servers, **settings) as site,
    ):
        try:
            site.start("api", "keeper")
            yield SideBySide(site, Path(scratch))
        except BaseException:
            for name in list(site.programs)[:6]:
                print(f"--- {name}\n{site.log(name)[-2000:]}")
            raise
