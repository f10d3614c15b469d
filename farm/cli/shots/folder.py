"""An output folder, and its log of which job renders each shot and which files were saved from it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from farm.cli.shots import names
from farm.cli.shots.shot import Shot, file_digest
from farm.spec.job import FILE_TYPES, Job
from farm.spec.request import Format

LOG = ".farm-shots.jsonl"
DEFAULT_FORMATS: list[Format] = ["mp4", "png", "wav"]
RetryState = Literal["missing", "saved", "foreign"]


class OutputFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._jobs: dict[str, dict[str, Any]] = {}
        self._files: dict[str, dict[str, Any]] = {}
        self._append([])  # so that a folder which can't be written to stops us before anything is submitted
        for line in (path / LOG).read_bytes().splitlines():
            with suppress(ValueError):  # a line that a crash cut short
                self._learn(json.loads(line))

    def _learn(self, entry: dict[str, Any]) -> None:
        if "file" in entry:
            self._files[entry["file"]] = entry
        else:
            self._jobs[entry["shot"]] = entry

    def _append(self, entries: Iterable[dict[str, Any]]) -> None:
        def not_through_a_link(path: str, flags: int) -> int:
            return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)

        with open(self.path / LOG, "a", opener=not_through_a_link) as log:
            for entry in entries:
                log.write(f"\n{json.dumps(entry)}")
                self._learn(entry)

    def job_of(self, shot: Shot) -> tuple[str, str | None] | None:
        """Its id and its batch's."""
        entry = self._jobs.get(shot.key)
        return (entry["job"], entry["batch"]) if entry else None

    def remember_jobs(self, pairs: Iterable[tuple[Shot, Job]]) -> None:
        changed = [(shot, job) for shot, job in pairs if self.job_of(shot) != (job.id, job.batch)]
        self._append({"shot": shot.key, "job": job.id, "batch": job.batch} for shot, job in changed)

    def remember_file(self, shot: Shot, path: Path, sha256: str) -> None:
        self._append([{"shot": shot.key, "file": path.name, "sha256": sha256}])

    def paths(self, shot: Shot, job: Job) -> list[Path]:
        suffix = _suffixes(shot, job.request["format"])[0]
        return [self.path / f"{stem}{suffix}" for stem in names.numbered(shot.stem, len(job.outputs))]

    def standing(self, shot: Shot, path: Path) -> RetryState:
        """A file that was saved for an earlier wording of the row is `missing`, unless someone has changed it."""
        if not path.is_file() or not path.stat().st_size:
            return "missing"
        entry = self._files.get(path.name)
        if entry and entry["shot"] == shot.key:
            return "saved"
        return "missing" if entry and entry["sha256"] == file_digest(path) else "foreign"

    def present(self, shot: Shot) -> dict[Path, RetryState]:
        """Its files, if none is missing. Where the row names no format, the model picks one, so any will do."""
        stems = names.numbered(shot.stem, shot.request.get("n", 1))
        found: dict[Path, RetryState] = {}
        for suffix in _suffixes(shot, shot.request.get("format")):
            files = {path: self.standing(shot, path) for path in (self.path / f"{stem}{suffix}" for stem in stems)}
            # Another's intro.png is no render of a video model's shot `intro`, and a file that isn't in the log may yet
            # be the output of the shot's job. Whether those are in the way shows when the job is saved.
            in_the_way = (shot.request.get("format") or suffix == ".mp4") and not self.job_of(shot)
            if "missing" not in files.values() and (in_the_way or "foreign" not in files.values()):
                found = found or files
        return found


def _suffixes(shot: Shot, format: Format | None) -> list[str]:
    if names.format_of(name := shot.request.get("name", "")):
        return [Path(name).suffix]
    return [FILE_TYPES[each][0] for each in ([format] if format else DEFAULT_FORMATS)]
