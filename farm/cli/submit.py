"""`farm submit`: render a shot list."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from farm.cli.completion import model_names
from farm.cli.connect import connect
from farm.cli.follow import bar
from farm.cli.shots import shoot
from farm.cli.shots.folder import OutputFolder
from farm.cli.shots.shot import Shot, read
from farm.cli.terminal import json_option, pairs, plain, print_line, print_list, say, tally
from farm.client import Client
from farm.spec.errors import InvalidRequest, NotFound, RenderFailed
from farm.spec.job import Job


@dataclass
class Result:
    place: str
    name: str
    status: str = "queued"
    """The job's; or `present`, or `blocked` by another's file."""
    job: str | None = None
    batch: str | None = None
    files: list[Path] = field(default_factory=list)
    error: str | None = None

    def note(self, job: Job) -> None:
        self.job, self.batch, self.status = job.id, job.batch, job.status
        self.error = job.error.message if job.error else None


def _missing(shots: Sequence[Shot], folder: OutputFolder | None, results: dict[str, Result]) -> list[Shot]:
    for shot in shots:
        if folder and (files := folder.present(shot)):
            results[shot.key].status, results[shot.key].files = "present", list(files)
            for path in (path for path, standing in files.items() if standing == "foreign"):
                say(plain(f"Kept {path}, which is no render of {shot.place} as it is now. Move it to render that."))
    return [shot for shot in shots if results[shot.key].status != "present"]


def _collect(
    client: Client, running: dict[str, Shot], jobs: list[Job], folder: OutputFolder | None, results: dict[str, Result]
) -> None:
    fractions, total, ended = dict.fromkeys(running, 0.0), 0.0, 0
    with bar() as show:
        for job in shoot.changes(client, jobs):
            shot = running[job.id]
            (result := results[shot.key]).note(job)
            if folder and job.status == "succeeded":
                _save(client, shot, job, folder, result)
            fraction = 1 if job.done else job.progress.fraction
            total, fractions[job.id], ended = total + fraction - fractions[job.id], fraction, ended + job.done
            waiting = f"; {shot.place} waits: {job.waiting}" if job.waiting else ""
            show(1 if ended == len(jobs) else total / len(jobs), f"{ended} of {len(jobs)} shots ended{waiting}")


def _save(client: Client, shot: Shot, job: Job, folder: OutputFolder, result: Result) -> None:
    try:
        for path, ours in shoot.save(client, shot, job, folder):
            if ours:
                result.files.append(path)
            else:
                result.status, result.error = "blocked", f"{path} is in the way. Move it, and run this again."
    except NotFound:
        result.status, result.error = "canceled", "Its output was deleted before it could be saved."


@click.command()
@click.argument("path", metavar="FILE", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="Wait, and save to this folder.")
@click.option("--wait", is_flag=True, help="Until every job has ended.")
@click.option("-m", "--model", shell_complete=model_names, help="For rows that name none.")
@click.option(
    "--set", "defaults", multiple=True, callback=pairs, metavar="COLUMN=VALUE", help="For rows that leave it empty."
)
@click.option("--fresh", is_flag=True, help="Render missing shots anew, in place of taking up their earlier jobs.")
@click.option("--dry-run", is_flag=True, help="Print the requests as JSON Lines. This needs no farm.")
@json_option
def submit(
    path: Path,
    output: Path | None,
    wait: bool,
    model: str | None,
    defaults: dict[str, Any],
    fresh: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Render a shot list: CSV, JSON or JSON Lines.

    Each row is a request, and each column one of its fields: prompt, seconds, seed, name, image, ...
    If any row is wrong, nothing is submitted. Running it again renders only what is missing.
    """
    with click.open_file(path, "rb") as file:
        shots = read(file, path, defaults | ({"model": model} if model else {}), lambda remark: say(plain(remark)))
    if dry_run:
        for shot in shots:
            print_line(shot.request)
        return
    folder, wait = OutputFolder(output) if output else None, wait or output is not None
    results = {shot.key: Result(shot.place, shot.stem) for shot in shots}
    if missing := _missing(shots, folder, results):
        with connect(workers=1) as farm:
            try:
                jobs = shoot.start(farm.client, missing, folder, fresh)
                for shot, job in zip(missing, jobs, strict=True):
                    results[shot.key].note(job)
                if earlier := sum(job.status == "succeeded" for job in jobs):
                    say(f"An earlier run has rendered {earlier} of these {len(jobs)}. --fresh would render them anew.")
                for batch in sorted({job.batch for job in jobs if job.batch and not job.done}):
                    say(f"`farm batches get {batch}` shows its progress, and `farm batches cancel` ends it.")
                if wait:
                    _collect(farm.client, {j.id: s for s, j in zip(missing, jobs, strict=True)}, jobs, folder, results)
                elif farm.idle_note:
                    say(farm.idle_note)
            except InvalidRequest as error:
                raise InvalidRequest(f"{path.name}, {error.message}") from None
            except KeyboardInterrupt:
                say(farm.idle_note or "The jobs go on in the farm.")
                say(f"Run this again{', without --fresh,' * fresh} to collect them.")
                raise
    _summarise(list(results.values()), as_json)


def _summarise(results: list[Result], as_json: bool) -> None:
    columns = {
        "SHOT": lambda result: result.place,
        "STATUS": lambda result: result.status,
        "JOB": lambda result: result.job,
        "RESULT": lambda result: result.error or ", ".join(map(str, result.files)) or result.name,
    }
    print_list(results, as_json, columns, "")
    counts = Counter(result.status for result in results)
    if counts.keys() & {"failed", "canceled", "blocked"}:
        raise RenderFailed(f"{tally(counts)}. Run this again to retry what is missing.")
    say(f"{tally(counts)}.")
