"""Finds the farm that a command should talk to. What a local farm needs is imported late: the client runs anywhere."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from farm.cli.terminal import say
from farm.client import Client
from farm.spec.errors import SetupError

if TYPE_CHECKING:
    from farm.cli.local.folder import Folder

P = ParamSpec("P")
API_SETTINGS = ("FARM_URL", "FARM_API_KEY")
EXTRAS = {"client": [], "server": ["celery", "flask_openapi"], "worker": ["celery", "diffusers"]}


@dataclass(frozen=True)
class Connection:
    client: Client
    temporary: bool
    """The farm stops when this command ends."""

    @property
    def idle_note(self) -> str | None:
        """For a command that leaves jobs behind."""
        return "The local farm stops now. What is queued will render at the next `farm up`." if self.temporary else None


def require_local(extra: str) -> None:
    """That part of a farm can run on this machine."""
    otherwise = "or set FARM_URL and FARM_API_KEY to use a farm elsewhere."
    if sys.platform.startswith("win"):
        raise SetupError(f"A farm doesn't run on Windows itself. Use WSL 2 or docker-compose.yml, {otherwise}")
    if not all(map(find_spec, EXTRAS[extra])):
        raise SetupError(f"This needs more than the client. Run `pip install '.[{extra}]'` in a checkout, {otherwise}")


def running_locally(folder: "Folder", port: int | None, workers: int) -> AbstractContextManager[dict[str, str]]:
    require_local("worker" if workers else "server")
    from farm.cli.local.farm import local_farm
    from farm.cli.local.session import interrupt_on_signals

    interrupt_on_signals(say)
    return local_farm(folder, port, workers, say)


def _client(local: dict[str, str], **options: float) -> Client:
    """The local farm's admin key serves only where the user has given none."""
    return Client(local.get("FARM_URL"), os.environ.get("FARM_API_KEY") or local.get("FARM_API_KEY"), **options)


@contextmanager
def connect(workers: int = 0) -> Iterator[Connection]:
    if os.environ.get("FARM_URL"):
        with Client() as client:
            yield Connection(client, temporary=False)
        return
    require_local("client")
    from farm.cli.local.folder import Folder
    from farm.cli.local.session import join_or_run

    folder = Folder.at(None)

    def run() -> AbstractContextManager[dict[str, str]]:
        farm = running_locally(folder, None, workers)
        say(f"Starting a local farm in {folder.path}. `farm up` keeps one running.")
        return farm

    # A render that joined a farm with no worker would wait for ever.
    with (
        join_or_run(folder, run, shareable=workers > 0) as (settings, temporary),
        _client(settings) as client,
    ):
        yield Connection(client, temporary)


def connected(command: Callable[Concatenate[Client, P], None]) -> Callable[P, None]:
    """Passes a client to a command that needs no worker."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        with connect() as farm:
            command(farm.client, *args, **kwargs)

    return run


def local_settings() -> dict[str, str]:
    """Those of the local farm, if it is up and FARM_URL names no other. This starts nothing."""
    if os.environ.get("FARM_URL") or sys.platform.startswith("win"):
        return {}
    from farm.cli.local.folder import Folder

    return Folder.at(None).read_env() or {}


def join_local_servers() -> None:
    """For a worker or the doctor: take the local farm's settings, unless the environment names a database."""
    if not os.environ.get("FARM_DATABASE_URL"):
        os.environ.update({name: value for name, value in local_settings().items() if name not in API_SETTINGS})


def running_farm() -> Client:
    """For commands that have no use for a farm which they would have to start. It doesn't retry."""
    settings = local_settings()
    if not (settings or os.environ.get("FARM_URL")):
        raise SetupError("No farm is running here. Start one with `farm up`, or set FARM_URL and FARM_API_KEY.")
    return _client(settings, retry_seconds=0)
