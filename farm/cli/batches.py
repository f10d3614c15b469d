"""`farm batches`"""

import click

from farm.cli.connect import connected
from farm.cli.terminal import ago, duration, json_option, print_facts, print_json, print_list, report, tally
from farm.client import Client

batch_argument = click.argument("batch_id", metavar="BATCH")


@click.group()
def batches() -> None:
    """Look at, download, cancel and retry many jobs as one."""


@batches.command("list")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@json_option
@connected
def list_batches(client: Client, limit: int, as_json: bool) -> None:
    """List batches, newest first."""
    columns = {
        "BATCH": lambda batch: batch.id,
        "SUBMITTED": lambda batch: ago(batch.created_at),
        "DONE": lambda batch: f"{batch.fraction:.0%}",
        "JOBS": lambda batch: tally(batch.counts),
    }
    print_list(list(client.batches(limit=limit)), as_json, columns, "There are no batches.")


@batches.command()
@batch_argument
@click.option("-o", "path", type=click.Path(), default=".", help="A file or a folder. By default, BATCH.zip.")
@connected
def download(client: Client, batch_id: str, path: str) -> None:
    """Save the outputs that a batch has so far, as one zip."""
    click.echo(client.download_batch(batch_id, path))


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
