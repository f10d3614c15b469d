"""`farm batches`"""

import click

from farm.cli.connect import connected
from farm.cli.terminal import duration, json_option, print_facts, print_json, report, tally
from farm.client import Client

batch_argument = click.argument("batch_id", metavar="BATCH")


@click.group()
def batches() -> None:
    """Look at, cancel and retry many jobs as one."""


@batches.command()
@batch_argument
@json_option
@connected
def get(client: Client, batch_id: str, as_json: bool) -> None:
    """Show a batch's progress. `farm jobs list --batch` lists its jobs."""
    batch = client.batch_summary(batch_id)
    if as_json:
        print_json(batch)
        return
    gpu_time = duration(batch.gpu_seconds)
    if batch.estimated_gpu_hours is not None and batch.fraction < 1:
        gpu_time += f" of about {duration(batch.estimated_gpu_hours * 3600)}"
    print_facts({"Batch": batch.id, "Jobs": tally(batch.counts), "Done": f"{batch.fraction:.0%}", "GPU time": gpu_time})


@batches.command()
@batch_argument
@json_option
@connected
def cancel(client: Client, batch_id: str, as_json: bool) -> None:
    """Cancel every job of a batch that hasn't ended."""
    batch = client.cancel_batch(batch_id)
    report(batch, as_json, f"{tally(batch.counts)}.")


@batches.command()
@batch_argument
@json_option
@connected
def retry(client: Client, batch_id: str, as_json: bool) -> None:
    """Make a new batch of the failed and canceled jobs, and print its id."""
    batch = client.retry_batch(batch_id)
    report(batch, as_json, batch.id)
