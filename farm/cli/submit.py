"""`farm submit`: render a shot list."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from farm.cli.completion import model_names
from farm.cli.connect import Connection, connect
from farm.cli.follow import bar
from farm.cli.shots.collecting import changes, save
from farm.cli.shots.folder import OutputFolder
from farm.cli.shots.shot import Shot, read, with_their_sources
from farm.cli.shots.starting import start
from farm.cli.terminal import json_option, pairs, print_line, print_list, say, say_plainly, tally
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

    def update(self, job: Job) -> None:
        self.job = job.id
        self.batch = job.batch
        self.status = job.status
        self.error = job.error.message if job.error else None


class Run:
    """One run of a list, and what has come of each shot so far."""

    def __init__(self, shots: Sequence[Shot], folder: OutputFolder | None) -> None:
        self._shots = shots
        self._folder = folder
        self._shots_by_job: dict[str, Shot] = {}
        self.results = {shot.key: Result(shot.place, shot.stem) for shot in shots}

    def find_missing(self) -> list[Shot]:
        """Mark the shots whose files are in the folder as present, and return the others with their sources."""
        missing = []
        for shot in self._shots:
            files = self._folder.present(shot) if self._folder else {}
            if not files:
                missing.append(shot)
                continue
            self.results[shot.key].status = "present"
            self.results[shot.key].files = list(files)
            for path, state in files.items():
                if state == "foreign":
                    say_plainly(
                        f"Kept {path}, which is no render of {shot.place} as it is now. Move it to render that."
                    )
        return with_their_sources(missing, self._shots)

    def start(self, client: Client, shots: Sequence[Shot], *, fresh: bool) -> list[Job]:
        jobs = start(client, shots, self._folder, fresh=fresh)
        for shot, job in zip(shots, jobs, strict=True):
            self._shots_by_job[job.id] = shot
            self.results[shot.key].update(job)
        if earlier := sum(job.status == "succeeded" for job in jobs):
            say(f"An earlier run has rendered {earlier} of these {len(jobs)}. --fresh would render them anew.")
        for batch in sorted({job.batch for job in jobs if job.batch and not job.done}):
            say(f"`farm batches get {batch}` shows its progress, and `farm batches cancel` ends it.")
        return jobs

    def collect(self, client: Client, jobs: Sequence[Job]) -> None:
        """Show progress until every job has ended, and save each as it succeeds."""
        fractions = {job.id: 0.0 for job in jobs}
        total = 0.0
        ended = 0
        with bar() as show:
            for job in changes(client, jobs):
                shot = self._shots_by_job[job.id]
                self.results[shot.key].update(job)
                if self._folder and job.status == "succeeded":
                    self._save(client, shot, job, self._folder)
                fraction = 1 if job.done else job.progress.fraction
                total += fraction - fractions[job.id]
                fractions[job.id] = fraction
                if job.done:
                    ended += 1
                text = f"{ended} of {len(jobs)} shots ended"
                if job.waiting:
                    text += f"; {shot.place} waits: {job.waiting}"
                show(1 if ended == len(jobs) else total / len(jobs), text)

    def _save(self, client: Client, shot: Shot, job: Job, folder: OutputFolder) -> None:
        result = self.results[shot.key]
        try:
            for file in save(client, shot, job, folder):
                if file.blocked:
                    result.status = "blocked"
                    result.error = f"{file.path} is in the way. Move it, and run this again."
                else:
                    result.files.append(file.path)
        except NotFound:
            result.status = "canceled"
            result.error = "Its output was deleted before it could be saved."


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
    if model:
        defaults["model"] = model
    with click.open_file(path, "rb") as file:
        shots = read(file, path, defaults, say_plainly)
    if dry_run:
        for shot in shots:
            print_line(shot.request)
        return
    run = Run(shots, OutputFolder(output) if output else None)
    if missing := run.find_missing():
        with connect(workers=1) as farm:
            try:
                jobs = run.start(farm.client, missing, fresh=fresh)
                if wait or output:
                    run.collect(farm.client, jobs)
                elif farm.idle_note:
                    say(farm.idle_note)
            except InvalidRequest as error:
                raise InvalidRequest(f"{path.name}, {error.message}") from None
            except KeyboardInterrupt:
                _say_how_to_go_on(farm, fresh=fresh)
                raise
    _summarise(list(run.results.values()), as_json=as_json)


def _say_how_to_go_on(farm: Connection, *, fresh: bool) -> None:
    say(farm.idle_note or "The jobs go on in the farm.")
    say("Run this again, without --fresh, to collect them." if fresh else "Run this again to collect them.")


def _summarise(results: list[Result], *, as_json: bool) -> None:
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
