"""Runs a whole farm from one folder, restarting any process of it that dies."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import httpx2

from farm.cli.local.children import Children, Program
from farm.cli.local.folder import Folder
from farm.cli.local.identity import Identity, free_port, is_free, load
from farm.cli.local.programs import Say, ensure_programs
from farm.cli.local.servers import start_servers
from farm.server.accounts import keys
from farm.server.db import Database
from farm.server.prepare import prepare_database
from farm.spec.errors import SetupError

READY_SECONDS = 600
FARM_WIDE = ("FARM_S3_PREFIX", "FARM_LEASE_SECONDS", "FARM_OUTBOUND_ALLOW", "FARM_SPLIT_SECONDS")
"""The settings, beside the servers' addresses, that a worker which joins later must share."""


@contextmanager
def local_farm(folder: Folder, port: int | None, workers: int, say: Say) -> Iterator[dict[str, str]]:
    """Run the farm, and yield the settings by which to join it.

    The caller must own the folder. With no port, any free one serves.
    """
    programs = ensure_programs(say)
    with closing(Children(folder)) as children:  # This ends a killed farm's processes, which frees their ports.
        if port and not is_free(port):
            remedy = f"Stop what is using it, or choose another: farm up --port {port + 1}"
            raise SetupError(f"Port {port} is in use. {remedy}")
        identity = load(folder, port)
        port = port or free_port(identity.ports.values())
        url = f"http://127.0.0.1:{port}"
        given = {name: os.environ[name] for name in FARM_WIDE if os.environ.get(name)}
        shared = given | identity.settings() | {"FARM_PUBLIC_URL": url}
        roles = _roles(shared | {"FARM_HOST": "127.0.0.1", "FARM_PORT": str(port)}, workers)
        try:
            start_servers(programs, folder, identity, children)
            key = _migrate_and_get_key(folder, identity)
            _start_roles(children, roles, url, key)
            joining = {"FARM_URL": url, "FARM_API_KEY": key, **shared}
            folder.write_env(joining)
            with _restarting_the_dead(children, folder, say):
                yield joining
        finally:
            folder.env_file.unlink(missing_ok=True)
            children.stop([role.name for role in roles])  # Before the servers, to which workers hand their jobs back.


def _start_roles(children: Children, roles: list[Program], url: str, key: str) -> None:
    for role in roles:
        children.start(role)
    worker_pids = [children.process(role.name).pid for role in roles if role.name.startswith("worker")]
    with _api(url, key) as api:
        children.wait_until(lambda: _is_ready(api, worker_pids), "The farm", READY_SECONDS)


@contextmanager
def _restarting_the_dead(children: Children, folder: Folder, say: Say) -> Iterator[None]:
    stopping = threading.Event()

    def watch() -> None:
        while not stopping.wait(1):
            for program in children.exited():
                say(f"{program.name} stopped, and is being restarted. See {folder.log(program.name)}.")
                children.start(program)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stopping.set()
        watcher.join()


def sign_in_link(joining: dict[str, str]) -> str:
    """An address that opens the dashboard, once, as the folder's admin."""
    with _api(joining["FARM_URL"], joining["FARM_API_KEY"]) as api:
        return str(api.post("/v1/sign-in-links").raise_for_status().json()["url"])


def _api(url: str, key: str) -> httpx2.Client:
    return httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=30)


def _roles(settings: dict[str, str], workers: int) -> list[Program]:
    options = {"env": {"FARM_API_PROCESSES": "1", **os.environ, **settings}}
    arguments = {f"worker-{index}": ["worker", "--gpu", str(index)] for index in range(workers)}
    arguments |= {"api": ["api"], "keeper": ["keeper"]}
    farm = [sys.executable, "-P", "-m", "farm"]
    return [Program(name, farm + words, options=options) for name, words in arguments.items()]


def _migrate_and_get_key(folder: Folder, identity: Identity) -> str:
    """Migrate, and return a working admin key: a new one, if the folder's has been revoked."""
    with closing(Database(identity.database_url)) as db:
        prepare_database(db, identity.admin_key)
        with db.begin() as tx:
            if keys.authenticate(tx, identity.admin_key):
                return identity.admin_key
            key = keys.issue(tx, "admin", admin=True).key
    identity.model_copy(update={"admin_key": key}).save(folder)
    return key


def _is_ready(api: httpx2.Client, worker_pids: list[int]) -> bool:
    """Whether the API answers and every worker has reported its GPU, on which the default model depends."""
    try:
        workers = api.get("/v1/workers").raise_for_status().json()["data"]
    except httpx2.HTTPError:
        return False
    started = [worker["id"] for worker in workers if worker["state"] != "starting"]
    return all(any(f"-{pid}-" in name for name in started) for pid in worker_pids)
