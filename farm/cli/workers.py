"""`farm workers`"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

from farm.cli.completion import model_names, worker_ids
from farm.cli.connect import connect, connected
from farm.cli.terminal import ago, json_option, print_json, print_list, report, say, size
from farm.client import Client
from farm.spec.admin import Worker
from farm.spec.fleet import Command

worker_argument = click.argument("worker", shell_complete=worker_ids)
model_argument = click.argument("model", shell_complete=model_names)
no_wait_option = click.option("--no-wait", is_flag=True, help="Only give the order.")


def _state(worker: Worker) -> str:
    return "helping" if worker.helping and worker.state == "idle" else worker.state


def _notes(worker: Worker) -> str:
    notes = [*worker.notes, *(f"Unfit for {model}: {cause}" for model, cause in worker.unfit.items())]
    if download := worker.download:
        notes.append(f"Downloading {download.model}: {size(download.done_bytes)} of {size(download.total_bytes)}.")
    if worker.helping:
        notes.append(f"Helping with {worker.helping}.")
    if worker.profiling:
        notes.append("Profiling.")
    return " ".join(notes)


def _models(worker: Worker) -> str | None:
    names = [f"{name} (parked)" if held.place == "host" else name for name, held in worker.models.items()]
    return ", ".join(names) or worker.model


def _memory(worker: Worker) -> str:
    if not worker.gpu_memory_mb:
        return ""
    return f"{worker.memory_mb / 1024:.0f}/{worker.gpu_memory_mb / 1024:.0f} GiB"


@click.group()
def workers() -> None:
    """Look at, steer and invite workers."""


@workers.command("list")
@json_option
@connected
def list_workers(client: Client, as_json: bool) -> None:
    """List the live workers, with any fallback or trouble that they report."""
    columns = {
        "WORKER": lambda worker: worker.id,
        "STATE": _state,
        "DEVICE": lambda worker: worker.device,
        "MEMORY": _memory,
        "JOBS": lambda worker: len(worker.jobs),
        "MODELS": _models,
        "NOTES": _notes,
    }
    print_list(client.workers(), as_json, columns, "No worker is alive. `farm up` or `farm worker` starts one.")


@workers.command()
@worker_argument
@no_wait_option
@json_option
def drain(**options: Any) -> None:
    """Have a worker finish its jobs and take no more."""
    _give_command(Client.drain, "takes no more jobs", **options)


@workers.command()
@worker_argument
@no_wait_option
@json_option
def sleep(**options: Any) -> None:
    """Have a worker hand its jobs back and free its GPU."""
    _give_command(Client.sleep, "is asleep", **options)


@workers.command()
@worker_argument
@no_wait_option
@json_option
def wake(**options: Any) -> None:
    """Undo `drain` or `sleep`."""
    _give_command(Client.wake, "takes jobs again", **options)


@workers.command()
@worker_argument
@model_argument
@no_wait_option
@json_option
def preload(model: str, **options: Any) -> None:
    """Have a worker load a model before a job asks for it."""
    _give_command(partial(Client.preload, model=model), f"has loaded {model}", **options)


@workers.command()
@worker_argument
@model_argument
@no_wait_option
@json_option
def unload(model: str, **options: Any) -> None:
    """Have a worker drop a model."""
    _give_command(partial(Client.unload, model=model), f"has dropped {model}", **options)


def _give_command(method: Callable[..., Command], outcome: str, *, worker: str, no_wait: bool, as_json: bool) -> None:
    """Call one of the client's worker commands, and report the `outcome` once the worker has carried it out."""
    with connect() as farm:
        try:
            command = method(farm.client, worker, wait=0 if no_wait else math.inf)
        except KeyboardInterrupt:
            say("The order stands. `farm workers list` shows how far it has got.")
            raise
    state = outcome if command.status == "done" else "has been told"
    report(command, as_json, f"{command.worker} {state}.")


@workers.command()
@worker_argument
@click.option("--seconds", type=click.FloatRange(0, 3600), default=5, show_default=True, help="Ctrl-C ends it sooner.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="trace.json.gz", show_default=True
)
@json_option
@connected
def profile(client: Client, worker: str, seconds: float, output: Path, as_json: bool) -> None:
    """Record a worker with the torch profiler, and save a Chrome trace."""
    client.start_profile(worker)
    try:
        say(f"Recording for {seconds:g} s.")
        time.sleep(seconds)
    finally:
        report(client.stop_profile(worker, output), as_json, str(output))


@workers.command()
@click.argument("name")
@click.option("--host", help="The address by which that machine reaches Postgres, Redis and S3.")
@click.option("--s3-access-key", help="For a store in which the farm can't make keys.")
@click.option("--s3-secret-key")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, allow_dash=True), default="worker.env", show_default=True
)
@json_option
@connected
def invite(client: Client, /, name: str, output: str, as_json: bool, **given: str | None) -> None:
    """Write the file by which another machine's workers join. NAME says whom it is for."""
    if output == "-":
        issued = client.invite(name, **given)
        if as_json:
            print_json(issued)
        else:
            click.echo(issued.env, nl=False)
        return
    # The file comes first, since the credentials are shown only once. An earlier invite's file is never replaced.
    path = Path(output)
    path.touch(0o600, exist_ok=False)
    with ExitStack() as on_failure:
        on_failure.callback(path.unlink)
        issued = client.invite(name, **given)
        path.write_text(issued.env)
        on_failure.pop_all()
    advice = f"Copy it to the other machine, and run `farm worker --env-file {path.name}` there."
    report(issued.model_dump(exclude={"env"}), as_json, f"Wrote {issued.id} to {output}. {advice}")


@workers.command()
@json_option
@connected
def invites(client: Client, as_json: bool) -> None:
    """List the invites."""
    columns = {
        "INVITE": lambda invite: invite.id,
        "MADE": lambda invite: ago(invite.created_at),
        "FOR": lambda invite: invite.name,
    }
    print_list(client.invites(), as_json, columns, "There are no invites.")


@workers.command()
@click.argument("invite_id", metavar="INVITE")
@connected
def revoke(client: Client, invite_id: str) -> None:
    """Revoke an invite, and so shut its workers out."""
    client.revoke_invite(invite_id)
