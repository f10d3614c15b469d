"""Finds the farm that a command should talk to. What a local farm needs is imported late: the client runs anywhere."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, Concatenate, ParamSpec

import click

from farm.cli.terminal import say
from farm.client import Client
from farm.spec.errors import SetupError

if TYPE_CHECKING:
    from farm.cli.local.folder import Folder

P = ParamSpec("P")
ACCOUNT = "farm.account"
"""Where `--account` is kept in click's context."""
API_SETTINGS = ("FARM_URL", "FARM_API_KEY")
EXTRAS = {"client": [], "server": ["celery", "flask_openapi"], "worker": ["celery", "diffusers"]}
"""For each pip extra, packages that show it is installed."""


@dataclass(frozen=True)
class Connection:
    client: Client
    temporary: bool
    """The farm stops when this command ends."""

    @property
    def idle_note(self) -> str | None:
        """What to tell the user of a command that leaves jobs in a temporary farm."""
        if self.temporary:
            return "The local farm stops now. What is queued will render at the next `farm up`."
        return None


def require_local(extra: str) -> None:
    """Raise unless this machine can run the part of a farm that a pip extra names."""
    otherwise = "or set FARM_URL and FARM_API_KEY to use a farm elsewhere."
    if sys.platform.startswith("win"):
        raise SetupError(f"A farm doesn't run on Windows itself. Use WSL 2 or docker-compose.yml, {otherwise}")
    if not all(map(find_spec, EXTRAS[extra])):
        raise SetupError(f"This needs more than the client. Run `pip install '.[{extra}]'` in a checkout, {otherwise}")


def running_locally(folder: "Folder", port: int | None, workers: int) -> AbstractContextManager[dict[str, str]]:
    require_local("worker" if workers else "server")
    from farm.cli.local.farm import local_farm
    from farm.cli.local.signals import interrupt_on_signals

    interrupt_on_signals(say)
    return local_farm(folder, port, workers, say)


def _keep_account(context: click.Context, option: click.Parameter, name: str | None) -> None:
    context.meta[ACCOUNT] = name


account_option = click.option(
    "--account", expose_value=False, callback=_keep_account, metavar="NAME", help="For an admin: act for this account."
)


def _chosen_account() -> str | None:
    context = click.get_current_context(silent=True)
    return context.meta.get(ACCOUNT) if context else None


def _client(local: dict[str, str], **options: float) -> Client:
    """Make a client. The local farm's admin key serves only where the user has given none."""
    key = os.environ.get("FARM_API_KEY") or local.get("FARM_API_KEY")
    return Client(local.get("FARM_URL"), key, account=_chosen_account(), **options)


@contextmanager
def connect(workers: int = 0) -> Iterator[Connection]:
    """Connect to FARM_URL, or else to the local farm. If that isn't up, run it with this many workers."""
    if os.environ.get("FARM_URL"):
        with Client(account=_chosen_account()) as client:
            yield Connection(client, temporary=False)
        return
    require_local("client")
    from farm.cli.local.folder import Folder
    from farm.cli.local.sharing import join_or_run

    folder = Folder.at(None)

    def run() -> AbstractContextManager[dict[str, str]]:
        farm = running_locally(folder, None, workers)
        say(f"Starting a local farm in {folder.path}. `farm up` keeps one running.")
        return farm

    # A render that joined a farm with no worker would wait for ever.
    with (
        join_or_run(folder, run, shareable=workers > 0) as joined,
        _client(joined.settings) as client,
    ):
        yield Connection(client, temporary=joined.temporary)


def connected(command: Callable[Concatenate[Client, P], None]) -> Callable[P, None]:
    """Passes a client to a command that needs no worker."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        with connect() as farm:
            command(farm.client, *args, **kwargs)

    return run


def local_settings() -> dict[str, str]:
    """The local farm's settings, if it is up and FARM_URL names no other. This starts nothing."""
    if os.environ.get("FARM_URL") or sys.platform.startswith("win"):
        return {}
    from farm.cli.local.folder import Folder

    return Folder.at(None).read_env() or {}


def join_local_servers() -> None:
    """For a worker or the doctor: take the local farm's settings, unless the environment names a database."""
    if not os.environ.get("FARM_DATABASE_URL"):
        os.environ.update({name: value for name, value in local_settings().items() if name not in API_SETTINGS})


def running_farm() -> Client:
    """A client that doesn't retry, for commands that have no use for a farm which they would have to start."""
    settings = local_settings()
    if not (settings or os.environ.get("FARM_URL")):
        raise SetupError("No farm is running here. Start one with `farm up`, or set FARM_URL and FARM_API_KEY.")
    return _client(settings, retry_seconds=0)
