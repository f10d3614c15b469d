"""Runs a whole farm from one folder, restarting any process of it that dies."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx2

from farm.cli.local import identity as identities
from farm.cli.local import servers
from farm.cli.local.children import Children, Program
from farm.cli.local.folder import Folder
from farm.cli.local.programs import ensure_programs
from farm.server.accounts import keys
from farm.server.db import Database
from farm.server.prepare import prepare_database
from farm.spec.errors import SetupError

Say = Callable[[str], None]
FARM_WIDE = ("FARM_S3_PREFIX", "FARM_LEASE_SECONDS", "FARM_OUTBOUND_ALLOW")
"""The settings, beside the servers' addresses, that a worker which joins later must share."""


@contextmanager
def local_farm(folder: Folder, port: int | None, workers: int, say: Say) -> Iterator[dict[str, str]]:
    """Yields the settings by which to join. The caller must own the folder. With no port, any free one serves."""
    programs = ensure_programs(say)
    children = Children(folder)
    if port and not identities.is_free(port):
        raise SetupError(f"Port {port} is in use. Stop what is using it, or choose another: farm up --port {port + 1}")
    identity = identities.load(folder)
    port = port or identities.free_port(identity.ports.values())
    url = f"http://127.0.0.1:{port}"
    given = {name: os.environ[name] for name in FARM_WIDE if os.environ.get(name)}
    shared = given | identity.settings() | {"FARM_PUBLIC_URL": url}
    roles = list(_roles(shared | {"FARM_HOST": "127.0.0.1", "FARM_PORT": str(port)}, workers))
    stopping, busy = threading.Event(), threading.Lock()

    def restart_the_dead() -> None:
        while not stopping.wait(1):
            with busy:
                for program in [] if stopping.is_set() else children.exited():
                    say(f"{program.name} stopped, and is being restarted. See {folder.log(program.name)}.")
                    children.start(program)

    try:
        servers.start_servers(programs, folder, identity, children)
        key = _admit_owner(folder, identity)
        for role in roles:
            children.start(role)
        with _api(url, key) as api:
            pids = [children.process(role.name).pid for role in roles if role.name.startswith("worker")]
            children.wait_until(lambda: _is_ready(api, pids), "The farm", 600)
        joining = {"FARM_URL": url, "FARM_API_KEY": key, **shared}
        folder.write_env(joining)
        threading.Thread(target=restart_the_dead, daemon=True).start()
        yield joining
    finally:
        with busy:
            stopping.set()
        folder.env_file.unlink(missing_ok=True)
        children.stop([role.name for role in roles])
        children.close()


def sign_in_link(joining: dict[str, str]) -> str:
    """An address that opens the dashboard, once, as the folder's admin."""
    with _api(joining["FARM_URL"], joining["FARM_API_KEY"]) as api:
        return str(api.post("/v1/sign-in-links").raise_for_status().json()["url"])


def _api(url: str, key: str) -> httpx2.Client:
    return httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=30)


def _roles(settings: dict[str, str], workers: int) -> Iterator[Program]:
    env = {"FARM_API_PROCESSES": "1", **os.environ, **settings}
    command = [sys.executable, "-P", "-m", "farm"]
    for index in range(workers):
        yield Program(f"worker-{index}", [*command, "worker", "--gpu", str(index)], options={"env": env})
    for role in ("api", "keeper"):
        yield Program(role, [*command, role], options={"env": env})


def _admit_owner(folder: Folder, identity: identities.Identity) -> str:
    """Migrate, and return a working admin key: a new one, if the folder's has been revoked."""
    db = Database(identity.settings()["FARM_DATABASE_URL"])
    try:
        prepare_database(db, identity.admin_key)
        with db.begin() as tx:
            if keys.authenticate(tx, identity.admin_key):
                return identity.admin_key
            key = keys.issue(tx, "admin", admin=True).key
    finally:
        db.engine.dispose()
    identity.model_copy(update={"admin_key": key}).save(folder)
    return key


def _is_ready(api: httpx2.Client, worker_pids: list[int]) -> bool:
    """The default model depends on the workers' GPUs, so the farm isn't ready until they have reported."""
    try:
        workers = api.get("/v1/workers").raise_for_status().json()["data"]
    except httpx2.HTTPError:
        return False
    started = [worker["id"] for worker in workers if worker["state"] != "starting"]
    return all(any(f"-{pid}-" in name for name in started) for pid in worker_pids)
