"""Shows progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from farm.cli.terminal import duration, plain, say, size
from farm.client import Client
from farm.client.weights import Meter
from farm.spec.errors import NotFound
from farm.spec.job import Job, Status

LOG_EVERY_SECONDS = 10
WATCHED = 20
UNFINISHED: list[Status] = ["queued", "running"]
Bar = Callable[[float, str], None]
"""Takes the fraction done, and what is going on."""


@contextmanager
def bar() -> Iterator[Bar]:
    if not sys.stderr.isatty():
        yield _log()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    words = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
    columns = BarColumn(24), TaskProgressColumn(), TimeElapsedColumn(), words
    with Progress(*columns, console=Console(stderr=True, soft_wrap=True), redirect_stdout=False) as progress:
        task = progress.add_task("", total=1)
        yield lambda fraction, text: progress.update(task, completed=fraction, description=plain(text))


def _log() -> Bar:
    """A stage gets a line when it first comes, not in each window of a long video."""
    last, when, topics = "", 0.0, set[str]()

    def show(fraction: float, text: str) -> None:
        nonlocal last, when
        topic = "count" if text[:1].isdigit() else text.partition(" ")[0].rstrip(",")
        if text != last and (topic not in topics or fraction == 1 or time.monotonic() - when >= LOG_EVERY_SECONDS):
            topics.add(topic)
            say(f"{fraction:4.0%} {plain(text)}")
            last, when = text, time.monotonic()

    return show


@contextmanager
def upload_meter() -> Iterator[Meter]:
    with bar() as show:
        yield lambda done, total: show(done / total, f"uploading {size(done)} of {size(total)}")


def describe(job: Job) -> str:
    progress = job.progress
    if job.done:
        return job.status
    if job.waiting:
        return f"waiting: {job.waiting}"
    if progress.stage == "loading":
        return f"loading {job.model}"
    eta = f", {duration(left)} left" if (left := round(progress.eta_seconds or 0)) else ""
    if job.status == "queued":
        return f"queued{f' at number {job.queue_position}' if job.queue_position else ''}{eta}"
    return f"{progress.stage}{f' {progress.step}/{progress.total_steps}' if progress.total_steps else ''}{eta}"


def follow(client: Client, job: Job) -> Job:
    """The job once it has ended."""
    stream_url = preview = None
    with bar() as show:
        for job in client.stream(job):  # noqa: B020
            if job.stream_url and not stream_url and not job.done:
                say(f"Watch it while it renders: {(stream_url := job.stream_url)}")
            # A link is signed anew at each reading; its path says whether the picture is new.
            if job.preview_url and job.preview_url.partition("?")[0] != preview and not job.done:
                preview = job.preview_url.partition("?")[0]
                say(f"Preview: {job.preview_url}")
            show(job.progress.fraction, describe(job))
    return job


def changes(client: Client) -> Iterator[Job]:
    """The account's newest unfinished jobs, at each change of status or tenth of progress, until none is left."""
    seen: dict[str, object] = {}
    while True:
        # Queued first: a job that starts between the two calls is then in one list or both.
        active = {job.id: job for status in UNFINISHED for job in client.jobs(status=status, limit=WATCHED)}
        for job_id in seen.keys() - active:
            with suppress(NotFound):
                yield client.get(job_id)
        states = {job.id: (job.status, int(job.progress.fraction * 10), job.waiting) for job in active.values()}
        yield from (job for job in reversed(active.values()) if seen.get(job.id) != states[job.id])
        if not (seen := dict(states)):
            return
        time.sleep(1)
