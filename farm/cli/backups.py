"""`farm backup`, `farm restore` and `farm reconcile`"""

import shlex
from pathlib import Path

import click

from farm.cli.connect import join_local_servers, require_local
from farm.cli.terminal import json_option, plain, print_list, say, say_plainly, size

FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--dir", "path", type=FOLDER, help="The farm's folder, as for `farm up`.")
def backup(file: Path, path: Path | None) -> None:
    """Save the local farm to a new FILE, whether it is running or stopped.

    The file holds the database, the bucket and the farm's secrets. For your own servers, see docs/backups.md.
    """
    require_local("server")
    from farm.cli.local.backup import back_up
    from farm.cli.local.folder import Folder
    from farm.cli.local.signals import interrupt_on_signals

    interrupt_on_signals(say)
    folder = Folder.at(path)
    back_up(folder, file, say)
    click.echo(plain(f"Saved the farm in {folder.path} to {file} ({size(file.stat().st_size)})."))
    say("It holds the farm's secrets, and is not encrypted.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--dir", "path", type=FOLDER, help="A new or empty folder. By default, that of `farm up`.")
def restore(file: Path, path: Path | None) -> None:
    """Make a local farm from the FILE that `farm backup` wrote. It replaces nothing."""
    require_local("server")
    from farm.cli.local.folder import Folder
    from farm.cli.local.restore import restore as restore_farm
    from farm.cli.local.signals import interrupt_on_signals

    interrupt_on_signals(say)
    folder = Folder.at(path)
    restored = restore_farm(file, folder, say)
    click.echo(f"Restored the farm as it was at {restored.taken_at.astimezone():%Y-%m-%d %H:%M:%S %Z}.")
    click.echo(plain(f"To start it: farm up --dir {shlex.quote(str(folder.path))}"))
    for name in restored.ended_invites:
        say_plainly(f"The invite for {name} has ended. `farm workers invite` makes a new one.")


@click.command()
@click.option("--apply", is_flag=True, help="Remove the records of what is gone. Without this, nothing changes.")
@json_option
def reconcile(apply: bool, as_json: bool) -> None:
    """List what the database refers to and the bucket no longer has, as after restoring an older dump."""
    require_local("server")
    from farm.server import reconcile as reconciling
    from farm.server.db.migrate import require_migrated
    from farm.server.services import Services
    from farm.server.settings import Settings, load

    join_local_servers()
    services = Services.connect(load(Settings))
    require_migrated(services.db)
    services.bucket.check()  # A bucket that doesn't exist would seem to have lost everything.
    found = reconciling.survey(services)
    if apply:
        reconciling.apply(services, found)
    rows = [{"kind": loss.kind, "name": loss.name, "note": reconciling.REMEDIES[loss.kind]} for loss in found.losses]
    columns = {
        "KIND": lambda row: row["kind"],
        "NAME": lambda row: row["name"],
        "NOTE": lambda row: row["note"],
    }
    print_list(rows, as_json, columns, "The bucket has everything that the database promises.")
    if rows and apply:
        say("Applied.")
    elif rows:
        say("Nothing was changed. If this is the right bucket, and its copy is complete, run this again with --apply.")
