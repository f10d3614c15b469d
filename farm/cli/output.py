"""Where a command saves one job: its `-o`, checked before there is anything to wait for."""

import os
from pathlib import Path

import click

from farm.cli.shots.names import FORMAT_OF_SUFFIX, format_of
from farm.client import Client
from farm.client.client import destination
from farm.spec.errors import SetupError
from farm.spec.job import Job


def _destination(context: click.Context, option: click.Parameter, given: str | None) -> Path | None:
    return destination(given) if given else None


output_option = click.option(
    "-o",
    "--output",
    type=click.Path(),
    callback=_destination,
    help="A file, whose suffix is that of the format, or a folder/.",
)


def checked_format(output: Path | None, asked: str | None) -> str | None:
    """Check that `output` can be written, and return the format that was asked for or that its suffix implies."""
    target = output or Path()
    folder = target if target.is_dir() else target.parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise click.BadParameter(f"'{folder}' is not a folder that you can write to.", param_hint="-o")
    if output is None or output.is_dir():
        return asked
    implied = format_of(output.name)
    if implied is None and asked is None:
        advice = f"End the name with one of {', '.join(FORMAT_OF_SUFFIX)}, or with / for a folder."
        raise click.BadParameter(advice, param_hint="-o")
    if implied and asked and implied != asked:
        raise click.BadParameter(f"A {output.suffix} file can't hold the format {asked}.", param_hint="-o")
    return asked or implied


def save(client: Client, job: Job, path: Path | None) -> list[Path]:
    try:
        return client.download_all(job, path or Path())
    except OSError as error:
        remedy = f"Try `farm jobs download {job.id} -o FILE`."
        raise SetupError(f"Can't write to {path or 'this folder'}: {error.strerror}. {remedy}") from None
