"""An output folder, and its log of which job renders each shot and which files were saved from it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from farm.cli.shots.names import format_of, numbered
from farm.cli.shots.shot import Shot
from farm.cli.shots.sources import file_digest
from farm.spec.job import FILE_TYPES, Job
from farm.spec.request import Format

LOG = ".farm-shots.jsonl"
DEFAULT_FORMATS: list[Format] = ["mp4", "png", "wav", "frames"]
FileState = Literal["missing", "saved", "foreign"]
"""`foreign` is a file that the farm didn't write for this shot, and so must not replace."""


@dataclass(frozen=True)
class JobEntry:
    id: str
    batch: str | None


@dataclass(frozen=True)
class FileEntry:
    shot_key: str
    sha256: str


class OutputFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._jobs_by_shot: dict[str, JobEntry] = {}
        self._files_by_name: dict[str, FileEntry] = {}
        self._append([])  # So that a folder which can't be written to stops the run before anything is submitted.
        for line in (path / LOG).read_bytes().splitlines():
            with suppress(ValueError):  # A line that a crash cut short.
                self._index(json.loads(line))

    def job_of(self, shot: Shot) -> JobEntry | None:
        return self._jobs_by_shot.get(shot.key)

    def log_jobs(self, pairs: Iterable[tuple[Shot, Job]]) -> None:
        changed = [(shot, job) for shot, job in pairs if self.job_of(shot) != JobEntry(job.id, job.batch)]
        self._append({"shot": shot.key, "job": job.id, "batch": job.batch} for shot, job in changed)

    def log_file(self, shot: Shot, path: Path, sha256: str) -> None:
        self._append([{"shot": shot.key, "file": path.name, "sha256": sha256}])

    def paths(self, shot: Shot, job: Job) -> list[Path]:
        """Where the job's outputs belong."""
        [suffix] = _suffixes(shot, job.request["format"])
        return self._paths(shot, len(job.outputs), suffix)

    def state_of(self, shot: Shot, path: Path) -> FileState:
        if not path.is_file() or not path.stat().st_size:
            return "missing"
        entry = self._files_by_name.get(path.name)
        if entry is None:
            return "foreign"
        if entry.shot_key == shot.key:
            return "saved"
        # It was saved for an earlier wording of the row, and may be replaced unless someone has changed it.
        return "missing" if entry.sha256 == file_digest(path) else "foreign"

    def present(self, shot: Shot) -> dict[Path, FileState]:
        """The shot's files, if there is no need to render it. Where the row names no format, any default will do."""
        for suffix in _suffixes(shot, shot.request.get("format")):
            paths = self._paths(shot, shot.request.get("n", 1), suffix)
            states = {path: self.state_of(shot, path) for path in paths}
            if "missing" in states.values():
                continue
            if "foreign" not in states.values() or self._is_surely_blocked(shot, suffix):
                return states
        return {}

    def _is_surely_blocked(self, shot: Shot, suffix: str) -> bool:
        """Whether a foreign file with this suffix is known now to be in the way. If not, saving the job will tell."""
        if self.job_of(shot):  # The file may be that job's output.
            return False
        # Someone's intro.png is not in the way of a shot `intro` for which the model will choose .mp4.
        return bool(shot.request.get("format")) or suffix == ".mp4"

    def _paths(self, shot: Shot, count: int, suffix: str) -> list[Path]:
        return [self.path / f"{stem}{suffix}" for stem in numbered(shot.stem, count)]

    def _index(self, line: dict[str, Any]) -> None:
        if "file" in line:
            self._files_by_name[line["file"]] = FileEntry(line["shot"], line["sha256"])
        else:
            self._jobs_by_shot[line["shot"]] = JobEntry(line["job"], line["batch"])

    def _append(self, lines: Iterable[dict[str, Any]]) -> None:
        with open(self.path / LOG, "a", opener=_open_unless_a_link) as log:
            for line in lines:
                log.write(f"\n{json.dumps(line)}")
                self._index(line)


def _open_unless_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)  # Windows has no such flag.


def _suffixes(shot: Shot, format: Format | None) -> list[str]:
    """The suffixes that the shot's files could have."""
    name = shot.request.get("name", "")
    if format_of(name):
        return [Path(name).suffix]
    formats = [format] if format else DEFAULT_FORMATS
    return [FILE_TYPES[each][0] for each in formats]
