"""The commands that run a farm, or one process of it."""

import itertools
import os
import re
import shlex
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from farm.cli.connect import join_local_servers, require_local, running_locally
from farm.cli.terminal import say
from farm.server.startup import importing
from farm.spec.errors import SetupError

if TYPE_CHECKING:
    from farm.server.services import Services

OPEN_FILES = 10_000


def _allow_many_files() -> None:
    """Raise the limit on open files. Event streams and webhooks in flight each hold one, and 1,024 is usual."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


def _services(role: str) -> "Services":
    require_local("server")
    with importing():
        from farm.server.logs import configure_logs
        from farm.server.services import Services
        from farm.server.settings import Settings, load

    configure_logs(role)
    _allow_many_files()
    services = Services.connect(load(Settings))
    services.check()
    return services


def _lock_free_gpu(folder: Path) -> int:
    """Lock the first GPU number that no other worker has. The lock passes to the process that this one becomes."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        descriptor = os.open(folder / str(number), os.O_CREAT | os.O_RDWR)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.set_inheritable(descriptor, True)
            break
        os.close(descriptor)
    return number


def _become(package: str, *arguments: str) -> NoReturn:
    """Replace this process with the API or the worker, neither of which this package may import."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", package, *arguments])


@click.command()
@click.option("--dir", "path", type=click.Path(file_okay=False, path_type=Path), help="Where it keeps its data.")
@click.option("--port", type=click.IntRange(1, 65535), default=8700, show_default=True)
@click.option("--workers", type=click.IntRange(0), default=1, show_default=True, help="They take GPUs in turn.")
def up(path: Path | None, port: int, workers: int) -> None:
    """Run a whole farm on this machine, until Ctrl-C."""
    require_local("server")
    from farm.cli.local.farm import sign_in_link
    from farm.cli.local.folder import Folder

    folder = Folder.at(path)
    with folder.own() as owned:
        if not owned:
            raise SetupError(f"A farm is already running in {folder.path}. Stop it, or choose another with --dir.")
        try:
            with running_locally(folder, port, workers) as settings:
                click.echo(f"The farm is up at {settings['FARM_URL']}; the API's reference is at /docs.")
                click.echo(f"Open the dashboard (the link works once): {sign_in_link(settings)}")
                click.echo(f"To use it from another shell: set -a; . {shlex.quote(str(folder.env_file))}")
                while True:
                    signal.pause()
        except KeyboardInterrupt:
            say("The farm has stopped. Its jobs and outputs are kept.")


@click.command()
def api() -> None:
    """Serve the HTTP API."""
    settings = _services("api").settings
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        raise SetupError(f"Can't listen: {error.strerror}. Set FARM_HOST or FARM_PORT.") from None
    _become("farm_api")


@click.command()
@click.option("--gpu", type=click.IntRange(0), help="Which of the visible GPUs to use, counting round.")
@click.option("--gpus", metavar="all|0,1,…", help="Run one worker on each of these.")
@click.option("--models", metavar="A,B,…", help="Take only these models' jobs, as FARM_MODELS does.")
@click.option(
    "--env-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Settings, as `farm workers invite` writes them. They override the environment.",
)
@click.option(
    "--gpu-locks",
    type=click.Path(file_okay=False, path_type=Path),
    help="Take the first GPU that no worker sharing this folder has.",
)
def worker(
    gpu: int | None, gpus: str | None, models: str | None, env_file: Path | None, gpu_locks: Path | None
) -> None:
    """Render jobs on one GPU, or on the CPU if there is none. With no settings, it joins the local farm."""
    if sum(choice is not None for choice in (gpu, gpus, gpu_locks)) > 1:
        raise click.UsageError("Give only one of --gpu, --gpus and --gpu-locks.")
    if gpus is not None and not re.fullmatch(r"all|[0-9]+(,[0-9]+)*", gpus):
        raise click.BadParameter("Give `all`, or numbers such as 0,1.", param_hint="--gpus")
    require_local("worker")
    if env_file:
        from dotenv import dotenv_values

        given = dotenv_values(env_file, interpolate=False, encoding="utf-8-sig")
        os.environ.update({name: value for name, value in given.items() if value is not None})
    join_local_servers()
    if models:
        os.environ["FARM_MODELS"] = models
    if gpus:
        _become("farm_worker.multi_gpu", gpus)
    if gpu_locks:
        gpu = _lock_free_gpu(gpu_locks)
    _become("farm_worker", str(gpu or 0))


@click.command()
def keeper() -> None:
    """Deliver webhooks, recover lost jobs and sweep the bucket."""
    services = _services("keeper")
    from farm.server.keeper.run import run

    run(services)


@click.command()
def migrate() -> None:
    """Create or update the database's tables, presets and first admin key."""
    require_local("server")
    from farm.server.db import Database
    from farm.server.prepare import prepare_database
    from farm.server.settings import DatabaseSettings, load

    settings = load(DatabaseSettings)
    given = settings.admin_key.get_secret_value() if settings.admin_key else None
    db = Database(settings.database_url.get_secret_value())
    if made := prepare_database(db, given):
        say("This admin key is shown only now:")
        click.echo(f"FARM_API_KEY={made}")
    say("The database is up to date.")


@click.command("provision-garage", hidden=True)
@click.argument("admin_url")
@click.option("--token", envvar="GARAGE_ADMIN_TOKEN", required=True)
@click.option("--bucket", envvar="FARM_S3_BUCKET", required=True)
@click.option("--access-key", envvar="FARM_S3_ACCESS_KEY", required=True)
@click.option("--secret-key", envvar="FARM_S3_SECRET_KEY", required=True)
def provision_garage(**given: str) -> None:
    """Give the Garage of docker-compose.yml its layout, key and bucket."""
    from farm.cli.local.garage import provision

    deadline = time.monotonic() + 60
    while not provision(**given):
        if time.monotonic() > deadline:
            raise SetupError("Garage would not be set up. Check its log, and that .env is the one that it began with.")
        time.sleep(0.2)
