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
        yield _LogLines().show
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    words = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
    columns = BarColumn(24), TaskProgressColumn(), TimeElapsedColumn(), words
    with Progress(*columns, console=Console(stderr=True, soft_wrap=True), redirect_stdout=False) as progress:
        task = progress.add_task("", total=1)
        yield lambda fraction, text: progress.update(task, completed=fraction, description=plain(text))


class _LogLines:
    """Progress for a log. A stage gets a line when it first comes, not in each window of a long video."""

    def __init__(self) -> None:
        self._last_text = ""
        self._last_time = 0.0
        self._topics: set[str] = set()

    def show(self, fraction: float, text: str) -> None:
        if text == self._last_text:
            return
        topic = "count" if text[:1].isdigit() else text.partition(" ")[0].rstrip(",")
        due = time.monotonic() - self._last_time >= LOG_EVERY_SECONDS
        if topic in self._topics and fraction != 1 and not due:
            return
        say(f"{fraction:4.0%} {plain(text)}")
        self._topics.add(topic)
        self._last_text = text
        self._last_time = time.monotonic()


@contextmanager
def upload_meter() -> Iterator[Meter]:
    with bar() as show:
        yield lambda done, total: show(done / total, f"uploading {size(done)} of {size(total)}")


def describe(job: Job) -> str:
    """What a job is doing, in a few words."""
    progress = job.progress
    if job.done:
        return job.status
    if job.waiting:
        return f"waiting: {job.waiting}"
    if progress.stage == "loading":
        return f"loading {job.model}"
    if job.status == "queued":
        text = f"queued at number {job.queue_position}" if job.queue_position else "queued"
    elif progress.total_steps:
        text = f"{progress.stage} {progress.step}/{progress.total_steps}"
    else:
        text = progress.stage
    seconds_left = round(progress.eta_seconds or 0)
    return f"{text}, {duration(seconds_left)} left" if seconds_left else text


def follow(client: Client, job: Job) -> Job:
    """Show a job's progress, and return it once it has ended."""
    stream_shown = False
    preview_shown = None
    with bar() as show:
        for now in client.stream(job):
            if now.stream_url and not now.done and not stream_shown:
                say(f"Watch it while it renders: {now.stream_url}")
                stream_shown = True
            # A link is signed anew at each reading. Its path says whether the picture is new.
            preview = (now.preview_url or "").partition("?")[0]
            if preview and not now.done and preview != preview_shown:
                say(f"Preview: {now.preview_url}")
                preview_shown = preview
            show(now.progress.fraction, describe(now))
    return now


def changes(client: Client) -> Iterator[Job]:
    """Yield the account's newest unfinished jobs, at each change of status or tenth of progress, until none is left."""
    shown: dict[str, object] = {}
    while True:
        # Queued first: a job that starts between the two calls is then in one list or both.
        active = {job.id: job for status in UNFINISHED for job in client.jobs(status=status, limit=WATCHED)}
        for job_id in shown.keys() - active:
            with suppress(NotFound):
                yield client.get(job_id)
        if not active:
            return
        for job in reversed(active.values()):
            if shown.get(job.id) != _coarse_state(job):
                yield job
        shown = {job.id: _coarse_state(job) for job in active.values()}
        time.sleep(1)


def _coarse_state(job: Job) -> tuple[object, ...]:
    return job.status, int(job.progress.fraction * 10), job.waiting
