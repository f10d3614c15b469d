"""`farm doctor`: what stands between this machine and a render, each with its remedy. It starts and changes nothing."""

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import click

from farm.cli.checks import api, machine
from farm.cli.checks.finding import Finding, KnownModels
from farm.cli.completion import model_names
from farm.cli.connect import join_local_servers, local_settings, running_farm
from farm.cli.terminal import json_option, plain, print_json, say

MARKS = {True: ("ok  ", "green"), False: ("FAIL", "red"), None: ("skip", "yellow")}


def _findings(models: Sequence[str], *, gpu: bool) -> Iterator[Finding]:
    join_local_servers()
    known = KnownModels()
    if os.environ.get("FARM_URL") or local_settings():
        yield from api.check(running_farm, known)
    else:
        yield Finding.skipped("API", "No farm is running here.", "`farm up` starts one; FARM_URL names one elsewhere.")

    if not os.environ.get("FARM_DATABASE_URL"):
        yield Finding.skipped(
            "Servers", "FARM_DATABASE_URL is not set, so the database, Redis and bucket are not tried."
        )
    elif not find_spec("celery"):
        yield Finding.skipped("Servers", "Only the client is installed.", "To try them: pip install '.[server]'")
    else:
        from farm.cli.checks import servers

        yield from servers.check(known)

    if not find_spec("diffusers"):
        yield Finding.skipped("GPU", "No worker is installed here.", "To render here: pip install '.[worker]'")
        return
    if gpu:
        yield from machine.gpu()
    if not models:
        models = [known.default_model or os.environ.get("FARM_DEFAULT_MODEL") or machine.usual_model()]
    for name in models:
        yield from machine.model(name, known)


def _print(finding: Finding) -> None:
    word, colour = MARKS[finding.ok]
    click.echo(f"{click.style(word, colour, bold=True)}  {plain(finding.check):18} {plain(finding.detail)}")
    if finding.remedy:
        click.echo(f"{'':25}{plain(finding.remedy)}")


@click.command()
@click.option("-m", "--model", "models", multiple=True, shell_complete=model_names, help="In place of the default one.")
@click.option("--gpu/--no-gpu", default=True, help="Trying the GPU and its kernels takes some seconds.")
@json_option
def doctor(models: Sequence[str], gpu: bool, as_json: bool) -> None:
    """Check the farm, its servers, the GPU and access to a model."""
    found = []
    for finding in _findings(models, gpu=gpu):
        found.append(finding)
        if not as_json:
            _print(finding)
    if as_json:
        print_json(found)
    if failed := sum(finding.ok is False for finding in found):
        say(f"{failed} of {len(found)} checks failed.")
        raise SystemExit(1)
