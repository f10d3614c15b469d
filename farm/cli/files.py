"""`farm files`"""

import click

from farm.cli.connect import connected
from farm.cli.terminal import json_option, local_time, print_list, size
from farm.client import Client


@click.group()
def files() -> None:
    """List and delete the files that were uploaded as inputs."""


@files.command("list")
@json_option
@connected
def list_files(client: Client, as_json: bool) -> None:
    """List uploads, newest first."""
    columns = {
        "FILE": lambda file: file.id,
        "SIZE": lambda file: size(file.bytes),
        "EXPIRES AT": lambda file: local_time(file.expires_at),
    }
    print_list(client.files(), as_json, columns, "There are no uploads.")


@files.command()
@click.argument("file_id", metavar="FILE")
@connected
def delete(client: Client, file_id: str) -> None:
    """Delete an upload. Jobs that were submitted with it keep their copy."""
    client.delete_file(file_id)
