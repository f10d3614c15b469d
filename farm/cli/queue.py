"""`farm queue` and `farm usage`"""

from collections import defaultdict
from datetime import datetime

import click

from farm.cli.connect import connected
from farm.cli.terminal import duration, json_option, print_json, print_table, say
from farm.client import Client
from farm.spec.fleet import Demand, ModelDemand, Usage

DATE = click.DateTime(["%Y-%m-%d"])


def _row(name: str, demand: Demand, note: str | None = None) -> list[object]:
    return [
        name,
        demand.running,
        demand.queued,
        demand.blocked,
        duration(demand.backlog_gpu_seconds or None),
        duration(demand.oldest_wait_seconds or None),
        demand.workers,
        demand.wanted_workers,
        note,
    ]


def _note(model: ModelDemand) -> str:
    if model.waiting:
        return model.waiting
    if model.paused:
        return "Paused."
    return "" if model.measured else "Not timed yet."


@click.command()
@json_option
@connected
def queue(client: Client, as_json: bool) -> None:
    """Show each model's backlog, and the workers that it needs."""
    found = client.queue()
    if as_json:
        print_json(found)
        return
    busy = [model for model in found.models if model.queued or model.blocked or model.running or model.paused]
    rows = [_row(model.model, model, _note(model)) for model in busy]
    columns = ["MODEL", "RUNNING", "QUEUED", "BLOCKED", "BACKLOG", "OLDEST", "WORKERS", "WANTED", "NOTE"]
    print_table(columns, [*rows, _row("(all)", found)])


@click.command()
@click.option("--since", type=DATE, help="The first day, in UTC. By default, 30 days ago.")
@click.option("--until", type=DATE, help="The last day.")
@click.option("--daily", is_flag=True, help="A row for each day. --json always has one.")
@json_option
@connected
def usage(client: Client, since: datetime | None, until: datetime | None, daily: bool, as_json: bool) -> None:
    """Show GPU time by account and model."""
    found = client.usage(since.date() if since else None, until.date() if until else None)
    if as_json:
        print_json(found)
        return
    if not found:
        say("Nothing was rendered in that time.")
        return
    groups: dict[tuple[str, ...], list[Usage]] = defaultdict(list)
    for entry in found:
        if daily:
            groups[str(entry.day), entry.account, entry.model].append(entry)
        else:
            groups[entry.account, entry.model].append(entry)
    rows = []
    for key, entries in sorted(groups.items()):
        gpu_seconds = sum(entry.gpu_seconds for entry in entries)
        rows.append([*key, sum(entry.succeeded for entry in entries), duration(gpu_seconds)])
    columns = ["ACCOUNT", "MODEL", "SUCCEEDED", "GPU TIME"]
    print_table(["DAY", *columns] if daily else columns, rows)
