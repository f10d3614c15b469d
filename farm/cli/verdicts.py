"""Prints the verdicts on a model's speed-ups."""

from collections.abc import Sequence
from itertools import groupby

import click

from farm.cli.terminal import plain, print_table
from farm.spec.verdicts import Verdict, latest, percent

COLUMNS = ["QUALITY", "PART", "SPEED-UP", "ERROR", "TOLERANCE", "VERDICT"]


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    """Print a table for each kind of GPU and set of libraries."""
    shown = latest(verdicts)
    if not shown:
        click.echo("\nNo speed-up has been verified. A worker does that in the first job that uses one.")
        return
    for (gpu, libraries), on_machine in groupby(shown, key=lambda verdict: (verdict.gpu, verdict.libraries)):
        click.echo(f"\nSpeed-ups against the stock model, on {plain(gpu)} with {plain(libraries)}:")
        rows = [
            [verdict.quality, verdict.part, check.title, percent(check.error), percent(check.tolerance), check.outcome]
            for verdict in on_machine
            for check in verdict.checks
        ]
        print_table(COLUMNS, rows)
    click.echo("Speed-ups that share compiled code are measured together, so they may show the same error.")
