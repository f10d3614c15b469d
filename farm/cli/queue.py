"""`farm queue` and `farm usage`"""

from collections import defaultdict
from datetime import datetime

import click

from farm.cli.connect import connected
from farm.cli.terminal import duration, json_option, print_json, print_table, say
from farm.client import Client
from farm.spec.fleet import Demand, Usage

DATE = click.DateTime(["%Y-%m-%d"])


def _row(name: str, demand: Demand, note: str | None = None) -> list[object]:
    waits = [
        duration(seconds) if seconds else "" for seconds in (demand.backlog_gpu_seconds, demand.oldest_wait_seconds)
    ]
    return [name, demand.running, demand.queued, demand.blocked, *waits, demand.workers, demand.wanted_workers, note]


@click.command()
@json_option
@connected
def queue(client: Client, as_json: bool) -> None:
    """Show each model's backlog, and the workers that it needs."""
    found = client.queue()
    if as_json:
        return print_json(found)
    busy = [model for model in found.models if model.queued or model.blocked or model.running or model.paused]
    rows = [
        _row(m.model, m, m.waiting or ("Paused." if m.paused else "" if m.measured else "Not timed yet.")) for m in busy
    ]
    columns = ["MODEL", "RUNNING", "QUEUED", "BLOCKED", "BACKLOG", "OLDEST", "WORKERS", "WANTED", "NOTE"]
    return print_table(columns, [*rows, _row("(all)", found)])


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
        return print_json(found)
    if not found:
        return say("Nothing was rendered in that time.")
    groups: dict[tuple[str, ...], list[Usage]] = defaultdict(list)
    for entry in found:
        groups[*[str(entry.day)] * daily, entry.account, entry.model].append(entry)
    rows = [
        [*key, sum(entry.succeeded for entry in entries), duration(sum(entry.gpu_seconds for entry in entries))]
        for key, entries in sorted(groups.items())
    ]
    return print_table([*["DAY"] * daily, "ACCOUNT", "MODEL", "SUCCEEDED", "GPU TIME"], rows)
