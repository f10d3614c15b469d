"""A real Prometheus and its promtool: those on PATH, or else Debian's. conda-forge's package has no promtool."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx2

from farm.cli.local.identity import free_port
from tests.support import debian
from tests.support.harness import until


def find(program):
    return shutil.which(program) or debian.unpacked("prometheus") / "usr/bin" / program


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, route, **params):
        reply = self._http.get(f"/api/v1/{route}", params=params)
        assert reply.is_success, f"{params}: {reply.text}"
        return reply.json()["data"]

    def values(self, query):
        """The present value of each series that a query gives."""
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def is_ready(self):
        with suppress(httpx2.TransportError):
            return self._http.get("/-/ready").is_success
        return False


@contextmanager
def running(config):
    """Its data and its log go beside its configuration file."""
    address = f"127.0.0.1:{free_port()}"
    options = [
        f"--config.file={config}",
        f"--web.listen-address={address}",
        f"--storage.tsdb.path={config.parent}/data",
    ]
    log = config.with_name("prometheus.log")
    with (
        log.open("w") as output,
        subprocess.Popen([find("prometheus"), *options], stderr=output) as process,
        httpx2.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        try:
            prometheus = Prometheus(http)
            until(lambda: prometheus.is_ready() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield prometheus
        finally:
            process.kill()
