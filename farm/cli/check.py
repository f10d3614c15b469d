"""`farm models check`: renders with a model at each quality, which has a worker verify its speed-ups."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import click

from farm.cli import check_report, measuring
from farm.cli.check_report import Report, Trial
from farm.cli.completion import model_names
from farm.cli.connect import connect
from farm.cli.follow import bar, describe
from farm.cli.terminal import json_option, pairs, print_json, say
from farm.client import Client
from farm.client.client import JobFailed, succeeded
from farm.models.presets import DEMO
from farm.spec.admin import Worker
from farm.spec.card import Card
from farm.spec.errors import FarmError, Forbidden, InvalidRequest, NotFound, Unavailable
from farm.spec.job import FILE_TYPES, Job
from farm.spec.request import Format, Quality

PROMPT = "A red fox trots through fresh snow, past a wooden sign that reads FARM. Morning light, sharp detail."
DEMO_PROMPT = "a red circle moving left"
EXACT_FORMATS: dict[str, Format] = {"image": "png", "video": "frames", "audio": "wav"}
PATIENCE_SECONDS = 90
"""How long a job may wait for a stated reason, such as that no worker can load its model."""


class NotStarted(FarmError):
    code = "not_started"


class _Check:
    """Renders with one model at each quality. Jobs go one at a time, so that each is timed alone."""

    def __init__(self, client: Client, name: str, prompt: str | None, fields: dict[str, Any], folder: Path) -> None:
        self._client = client
        self._name = name
        self._prompt = prompt
        self._fields = fields
        self._folder = folder
        self._card: Card | None = client.model(name).card
        self.pictures: dict[str, Path] = {}
        self.last_job: Job | None = None

    def run(self) -> list[Trial]:
        trials = []
        for quality in get_args(Quality):
            try:
                trials.append(self._try(quality))
            except (JobFailed, NotStarted) as error:
                trials.append(Trial(quality=quality, failure=error.message))
                if self._card is None or isinstance(error, NotStarted):
                    break
        return trials

    def _try(self, quality: Quality) -> Trial:
        """The first job loads, compiles and verifies. The second shows what later jobs take."""
        first = self._first_job(quality)
        second = self._render(quality, "again")
        return Trial(
            quality=quality,
            first_seconds=round(measuring.gpu_seconds(first), 3),
            seconds=round(measuring.gpu_seconds(second), 3),
            peak_memory_mb=max(measuring.metrics_of(job).peak_memory_mb for job in (first, second)),
            psnr_db=self._compare_with_exact(quality, second),
            setbacks=[attempt.cause for job in (first, second) for attempt in job.attempts if attempt.cause],
        )

    def _first_job(self, quality: Quality) -> Job:
        """Render a quality's first job. One that was made with no card may not suit the model, and is made again."""
        if self._card:
            return self._render(quality, "first job")
        try:
            return self._render(quality, "first job")
        except JobFailed as failure:
            if failure.code != InvalidRequest.code:
                raise
        finally:
            self._card = self._client.model(self._name).card
        return self._render(quality, "first job")

    def _request(self, quality: Quality) -> dict[str, Any]:
        request = {"model": self._name, "prompt": self._prompt, "quality": quality, "seed": 0, **self._fields}
        if self._card:
            request["format"] = EXACT_FORMATS[self._card.kind]
        takes_prompt = self._card is None or "prompt" in self._card.parameters
        if takes_prompt and self._prompt is None and "scenes" not in request:
            request["prompt"] = DEMO_PROMPT if self._name == DEMO else PROMPT
        return request

    def _render(self, quality: Quality, label: str) -> Job:
        say(f"Rendering at {quality}: {label}.")
        job = self._client.submit(**self._request(quality))
        try:
            self.last_job = _follow(self._client, job)
        except (KeyboardInterrupt, NotStarted):
            with suppress(Unavailable):
                self._client.cancel(job)
            raise
        return succeeded(self.last_job)

    def _compare_with_exact(self, quality: Quality, job: Job) -> float | None:
        if not job.outputs[0].width:
            return None
        suffix, _ = FILE_TYPES[job.request["format"]]
        path = self._client.download(job, self._folder / f"{quality}{suffix}")
        self.pictures[quality] = path
        if quality == "exact" or "exact" not in self.pictures:
            return None
        return measuring.psnr([path], [self.pictures["exact"]]) or check_report.EQUAL_DB


def _follow(client: Client, job: Job) -> Job:
    """Show a job's progress until it ends. Raises NotStarted if it is kept waiting."""
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    with bar() as show:
        while not job.done:
            show(job.progress.fraction, describe(job))
            if not job.waiting or job.progress.stage == "loading":
                give_up_at = time.monotonic() + PATIENCE_SECONDS
            elif time.monotonic() >= give_up_at:
                raise NotStarted(f"It never started. {job.waiting}")
            try:
                job = client.wait(job, timeout=1)
            except TimeoutError:
                job = client.get(job)
    return job


def _worker_of(client: Client, job: Job | None) -> Worker | None:
    """The worker that last had a job, if this key may see it: only an admin's may."""
    if job and job.attempts:
        with suppress(Forbidden, NotFound):
            return client.worker(job.attempts[-1].worker)
    return None


@click.command()
@click.argument("name", shell_complete=model_names)
@click.argument("prompt", required=False)
@click.option("--image", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="If the model needs one.")
@click.option("--set", "fields", multiple=True, callback=pairs, metavar="KEY=VALUE", help="A field of the request.")
@click.option("-o", "sheet", type=click.Path(dir_okay=False, path_type=Path), help="By default, NAME-check.png.")
@json_option
def check(
    name: str, prompt: str | None, image: Path | None, fields: dict[str, Any], sheet: Path | None, as_json: bool
) -> None:
    """Try a model on this farm, and print a report.

    It renders twice at each quality, and gives the times, the memory, each speed-up's error against the stock model,
    and a contact sheet. The report is fit to paste into a bug report. It exits with 1 if a render fails.
    """
    measuring.check_setup(fields)
    from farm.cli import contact_sheet

    if image:
        fields["inputs"] = fields.get("inputs", {}) | {"image": image}
    sheet = (sheet or Path(f"{name}-check.png")).absolute()
    if not sheet.parent.is_dir():
        raise InvalidRequest(f"-o: There is no folder {sheet.parent}.")
    with tempfile.TemporaryDirectory() as scratch, connect(workers=1) as farm:
        checking = _Check(farm.client, name, prompt, fields, Path(scratch))
        trials = checking.run()
        if checking.pictures:
            contact_sheet.save(checking.pictures, sheet)
        report = Report(
            model=farm.client.model(name),
            request=checking.last_job.request if checking.last_job else {},
            worker=_worker_of(farm.client, checking.last_job),
            versions=check_report.local_versions(),
            trials=trials,
            contact_sheet=sheet if checking.pictures else None,
        )
    if as_json:
        print_json(report)
    else:
        check_report.print_report(report)
    if any(trial.failure for trial in trials):
        raise SystemExit(1)
