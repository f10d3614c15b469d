"""A farm that is built to be broken: its connections are relayed, its disks small, and what dies restarts."""

import shutil
import signal
import threading
from contextlib import ExitStack, contextmanager

from farm import Client
from farm.models import presets
from tests.support.disks import CannotMount, small_disk
from tests.support.harness import ADDRESS_SETTINGS, Receiver, Servers, Site

LEASE_SECONDS = 3
WORKERS = ["worker-1", "worker-2"]
MODEL = "toy"
"""A copy of `demo`, so that its folder can be taken away."""
SETTINGS = {
    "lease_seconds": LEASE_SECONDS,
    "journal_seconds": 0.3,
    "max_batch": 4,
    "preload": MODEL,
    "OMP_NUM_THREADS": 1,
}
DISK_BYTES = 128 * 2**20
RESTART_SECONDS = 0.2


class Testbed:
    """Everything that it starts is ended by `stack`."""

    def __init__(self, folder, stack: ExitStack):
        self._stack = stack
        self._kept_down = []
        self.servers = stack.enter_context(Servers(folder))
        self.disks = _mount_disks(folder, stack)
        self.site = stack.enter_context(Site(self.servers, **SETTINGS))
        self.receiver = stack.enter_context(Receiver())
        self.relays = {server: self.site.relay(server) for server in ADDRESS_SETTINGS}
        self.model_folder = shutil.copytree(presets.DEMO_FOLDER, folder.absolute() / MODEL)
        self._start_roles()
        self._start_restarting()

    def _start_roles(self):
        relayed = {ADDRESS_SETTINGS[server]: relay.url for server, relay in self.relays.items()}
        relayed["s3_public_endpoint"] = self.site.settings.s3_endpoint
        self.site.start("api", "keeper", **relayed)
        self.site.add_model(MODEL, self.model_folder, sizes=[[64, 64], [128, 128]])
        for name in WORKERS:
            scratch = {"TMPDIR": self.disks[name].path} if self.disks else {}
            self.site.start(name, wait=False, **relayed, **scratch)
        self.site.wait_for(*WORKERS)

    def _start_restarting(self):
        """Do what a service manager does."""
        closing = threading.Event()

        def restart_what_exits():
            while not closing.wait(RESTART_SECONDS):
                self.site.revive()
                for program in self.servers.children.exited():
                    if program.name not in self._kept_down:
                        self.servers.children.start(program)

        thread = threading.Thread(target=restart_what_exits)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(closing.set)

    @contextmanager
    def server_down(self, name):
        self._kept_down.append(name)
        try:
            self.servers.send(name, signal.SIGKILL)
            yield
        finally:
            self._kept_down.remove(name)

    def new_account(self, name):
        """A client of an ordinary account, which outwaits any outage here."""
        key = self.site.client.request("POST", "/v1/keys", json={"name": name})["key"]
        return self._stack.enter_context(Client(self.site.url, key, retry_seconds=120))


def _mount_disks(folder, stack):
    """A scratch disk for each worker, or none where mounting isn't allowed."""
    try:
        return {name: stack.enter_context(small_disk(folder.absolute() / name, DISK_BYTES)) for name in WORKERS}
    except CannotMount:
        return {}
