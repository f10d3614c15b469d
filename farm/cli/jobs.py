"""`farm jobs`"""

import time
from pathlib import Path
from typing import Any, get_args

import click

from farm.cli.completion import job_ids, model_names
from farm.cli.connect import connect, connected
from farm.cli.follow import changes, describe, follow
from farm.cli.output import checked_format, output_option, save
from farm.cli.terminal import (
    ago,
    duration,
    json_option,
    plain,
    print_facts,
    print_json,
    print_line,
    print_list,
    print_table,
    report,
    say,
    size,
)
from farm.client import Client
from farm.client.client import succeeded
from farm.spec.job import Attempt, Job, Output, Status
from farm.spec.timeline import MEANINGS, Timeline

job_argument = click.argument("job_id", metavar="JOB", shell_complete=job_ids)


def _prompt(job: Job) -> str:
    scene_prompts = [scene["prompt"] for scene in job.request.get("scenes", [])]
    return str(job.request.get("prompt") or " / ".join(scene_prompts))


def _caption(job: Job) -> str:
    """Its name and the start of its prompt, or else why it failed."""
    text = job.error.message if job.error else _prompt(job)[:200]
    return f"{name}: {text}" if (name := job.request.get("name")) else text


def print_jobs(found: list[Job], as_json: bool) -> None:
    columns = {
        "JOB": lambda job: job.id,
        "STATUS": lambda job: f"running {job.progress.fraction:.0%}" if job.status == "running" else job.status,
        "MODEL": lambda job: job.model,
        "SUBMITTED": lambda job: ago(job.created_at),
        "PROMPT OR ERROR": _caption,
    }
    print_list(found, as_json, columns, "There are no such jobs.")


def _output(output: Output) -> str:
    facts = [output.content_type]
    if output.width:
        facts.append(f"{output.width}x{output.height}")
    if output.seconds:
        facts.append(f"{output.seconds:g} s")
    return ", ".join([*facts, size(output.bytes)])


def _attempt(attempt: Attempt) -> str:
    text = f"{attempt.worker}: {attempt.outcome or 'running'}"
    if attempt.part is not None:
        text = f"part {attempt.part} on {text}"
    return f"{text} ({attempt.cause})" if attempt.cause else text


def _other_fields(job: Job) -> str:
    """The fields of its request that have no line of their own."""
    return " ".join(
        f"{name}={value}"
        for name, value in job.request.items()
        if name not in ("model", "prompt", "scenes") and value not in ({}, [])
    )


def _facts(job: Job) -> dict[str, object]:
    stages = job.metrics.stage_seconds if job.metrics else {}
    return {
        "Job": job.id,
        "Status": describe(job),
        "Error": f"{job.error.message} ({job.error.code})" if job.error else None,
        "Model": job.model,
        "Prompt": _prompt(job),
        "Request": _other_fields(job),
        "Batch": job.batch,
        "Retry of": job.retry_of,
        "Request id": job.request_id,
        "Submitted": ago(job.created_at),
        "Attempts": [_attempt(attempt) for attempt in (*job.finished_parts, *job.attempts)],
        "Time": ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in stages.items() if seconds >= 0.05),
        "GPU time": duration(job.gpu_seconds or None),
        "Stream": job.stream_url,
        "Preview": job.preview_url,
        "Outputs": [line for output in job.outputs for line in (_output(output), output.url)],
    }


@click.group()
def jobs() -> None:
    """Look at and manage jobs."""


@jobs.command("list")
@click.option("--status", type=click.Choice(get_args(Status)))
@click.option("--model", shell_complete=model_names)
@click.option("--batch")
@click.option("--search", "q", metavar="WORDS", help="In their names and prompts.")
@click.option("--after", metavar="JOB", help="Only those older than this one.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@json_option
@connected
def list_jobs(client: Client, /, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    print_jobs(list(client.jobs(**filters)), as_json)


@jobs.command()
@job_argument
@json_option
@connected
def get(client: Client, job_id: str, as_json: bool) -> None:
    """Show a job."""
    job = client.get(job_id)
    if as_json:
        print_json(job)
    else:
        print_facts(_facts(job))


@jobs.command()
@job_argument
@click.option("--spans", is_flag=True, help="List each stretch of time in order, in place of the totals.")
@json_option
@connected
def timeline(client: Client, job_id: str, spans: bool, as_json: bool) -> None:
    """Show where a job's time went."""
    found = client.timeline(job_id)
    if as_json:
        print_json(found)
        return
    if spans:
        _print_spans(found)
    else:
        _print_totals(found)
    if found.retry_of:
        say(f"It is a retry. `farm jobs timeline {found.retry_of}` shows the time before it.")


def _print_totals(found: Timeline) -> None:
    rows = [
        [phase, f"{seconds:,.2f}", f"{seconds / found.seconds:.0%}", MEANINGS[phase]]
        for phase, seconds in found.totals.items()
        if seconds
    ]
    print_table(["PHASE", "SECONDS", "SHARE", "MEANING"], [*rows, ["in all", f"{found.seconds:,.2f}", "", ""]])


def _print_spans(found: Timeline) -> None:
    rows = [
        [
            f"{span.started_at.astimezone():%F %T}",
            span.phase,
            f"{span.seconds:,.2f}",
            " ".join(span.workers),
            span.cause,
        ]
        for span in found.spans
    ]
    print_table(["FROM", "PHASE", "SECONDS", "WORKERS", "AFTER"], rows)


@jobs.command()
@click.argument("job_id", metavar="[JOB]", required=False, shell_complete=job_ids)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON at each change.")
def watch(job_id: str | None, as_json: bool) -> None:
    """Follow a job until it ends; or all of yours, until none is left.

    Ctrl-C stops the watching, not the job. With JOB, the exit code says whether it succeeded.
    """
    with connect(workers=1) as farm:
        if job_id is None:
            _watch_all(farm.client, as_json)
        elif as_json:
            for job in farm.client.stream(job_id):
                print_line(job)
            succeeded(job)
        else:
            succeeded(follow(farm.client, farm.client.get(job_id)))


def _watch_all(client: Client, as_json: bool) -> None:
    for job in changes(client):
        if as_json:
            print_line(job)
            continue
        state = f"{time.strftime('%X')}  {job.id}  {job.progress.fraction:4.0%}  {describe(job):32}"
        detail = job.error.message if job.error else _prompt(job)[:60]
        click.echo(plain(f"{state}  {detail}"))
    say("No job is queued or running.")


@jobs.command()
@job_argument
@output_option
@json_option
def download(job_id: str, output: Path | None, as_json: bool) -> None:
    """Wait for a job, then save its outputs."""
    with connect(workers=1) as farm:
        job = farm.client.get(job_id)
        checked_format(output, job.request.get("format"))
        if not job.done:
            job = follow(farm.client, job)
            checked_format(output, job.request.get("format"))  # With no card yet, a worker chose it only now.
        paths = save(farm.client, succeeded(job), output)
    if as_json:
        print_json(paths)
    else:
        click.echo("\n".join(map(str, paths)))


@jobs.command()
@job_argument
@json_option
@connected
def cancel(client: Client, job_id: str, as_json: bool) -> None:
    """Cancel a job."""
    job = client.cancel(job_id)
    outcome = "is canceled" if job.status == "canceled" else f"had {job.status} already"
    report(job, as_json, f"{job.id} {outcome}.")


@jobs.command()
@job_argument
@json_option
@connected
def retry(client: Client, job_id: str, as_json: bool) -> None:
    """Make a new job from a failed or canceled one, and print its id."""
    job = client.retry(job_id)
    report(job, as_json, job.id)


@jobs.command(context_settings={"ignore_unknown_options": True})  # so that -5 is a number
@job_argument
@click.argument("priority", type=int)
@json_option
@connected
def priority(client: Client, job_id: str, priority: int, as_json: bool) -> None:
    """Change a queued job's priority. Higher goes first."""
    job = client.set_priority(job_id, priority)
    report(job, as_json, f"{job.id} has priority {priority}, and is {describe(job).rstrip('.')}.")


@jobs.command()
@job_argument
@connected
def delete(client: Client, job_id: str) -> None:
    """Delete a job and its outputs."""
    client.delete(job_id)


@jobs.command()
@job_argument
@json_option
@connected
def deliveries(client: Client, job_id: str, as_json: bool) -> None:
    """Show a job's webhook deliveries. Given a batch's id, show those of the batch itself."""
    columns = {
        "DELIVERY": lambda delivery: delivery.id,
        "EVENT": lambda delivery: delivery.type,
        "STATUS": lambda delivery: delivery.status,
        "TRIES": lambda delivery: len(delivery.tries),
        "LAST ERROR": lambda delivery: delivery.tries[-1].error if delivery.tries else "",
    }
    print_list(client.deliveries(job_id), as_json, columns, "It has had no webhook.")
