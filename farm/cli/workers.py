"""`farm workers`"""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import click

from farm.cli.completion import model_names, worker_ids
from farm.cli.connect import connected
from farm.cli.terminal import ago, json_option, print_json, print_list, report, say, size
from farm.client import Client
from farm.spec.admin import Worker
from farm.spec.fleet import Command

worker_argument = click.argument("worker", shell_complete=worker_ids)
model_argument = click.argument("model", shell_complete=model_names)


def _notes(worker: Worker) -> str:
    notes = [*worker.notes, *(f"Unfit for {model}: {cause}" for model, cause in worker.unfit.items())]
    if got := worker.download:
        notes.append(f"Downloading {got.model}: {size(got.done_bytes)} of {size(got.total_bytes)}.")
    return " ".join([*notes, *["Profiling."] * worker.profiling])


def _held(worker: Worker) -> str | None:
    return (
        ", ".join(name + " (parked)" * (held.place == "host") for name, held in worker.models.items()) or worker.model
    )


def _memory(worker: Worker) -> str:
    return f"{worker.memory_mb / 1024:.0f}/{worker.gpu_memory_mb / 1024:.0f} GiB" if worker.gpu_memory_mb else ""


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
        "STATE": lambda worker: worker.state,
        "DEVICE": lambda worker: worker.device,
        "MEMORY": _memory,
        "JOBS": lambda worker: len(worker.jobs),
        "MODELS": _held,
        "NOTES": _notes,
    }
    print_list(client.workers(), as_json, columns, "No worker is alive. `farm up` or `farm worker` starts one.")


def _order(give: Callable[..., Command], summary: str, outcome: str) -> click.Command:
    @workers.command(give.__name__, help=summary)
    @worker_argument
    @click.option("--no-wait", is_flag=True, help="Only give the order.")
    @json_option
    @connected
    def order(client: Client, /, worker: str, no_wait: bool, as_json: bool, **subject: str) -> None:
        try:
            command = give(client, worker, wait=0 if no_wait else math.inf, **subject)
        except KeyboardInterrupt:
            say("The order stands. `farm workers list` shows how far it has got.")
            raise
        state = outcome.format(**subject) if command.status == "done" else "has been told"
        report(command, as_json, f"{command.worker} {state}.")

    return order


_order(Client.drain, "Have a worker finish its jobs and take no more.", "takes no more jobs")
_order(Client.sleep, "Have a worker hand its jobs back and free its GPU.", "is asleep")
_order(Client.wake, "Undo `drain` or `sleep`.", "takes jobs again")
model_argument(_order(Client.preload, "Have a worker load a model before a job asks for it.", "has loaded {model}"))
model_argument(_order(Client.unload, "Have a worker drop a model.", "has dropped {model}"))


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
        return print_json(issued) if as_json else click.echo(issued.env, nl=False)
    # The file comes first, since the credentials are shown only once. An earlier invite's file is never replaced.
    with open(output, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        try:
            file.write((issued := client.invite(name, **given)).env)
        except BaseException:
            Path(output).unlink()
            raise
    advice = f"Copy it to the other machine, and run `farm worker --env-file {Path(output).name}` there."
    return report(issued.model_dump(exclude={"env"}), as_json, f"Wrote {issued.id} to {output}. {advice}")


@workers.command()
@json_option
@connected
def invites(client: Client, as_json: bool) -> None:
    """List the invites."""
    columns = {"INVITE": lambda it: it.id, "MADE": lambda it: ago(it.created_at), "FOR": lambda it: it.name}
    print_list(client.invites(), as_json, columns, "There are no invites.")


@workers.command()
@click.argument("invite_id", metavar="INVITE")
@connected
def revoke(client: Client, invite_id: str) -> None:
    """Revoke an invite, and so shut its workers out."""
    client.revoke_invite(invite_id)
