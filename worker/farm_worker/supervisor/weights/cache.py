"""A machine's copies of uploaded weights: a folder for each bundle, shared by its workers through file locks."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from farm.spec.errors import SetupError

SPARE_BYTES = 2**30
"""Left free, for the frames and journals of jobs."""
DRAFT = ".part"
"""The suffix of a folder that is being filled or removed."""


@dataclass(frozen=True)
class Download:
    """How to get a bundle that isn't here."""

    sizes: Mapping[str, int]
    fill: Callable[[Path], None]
    """Writes the files, which already have their sizes, in a folder."""
    pinned: Collection[str]
    """The bundles that may not be evicted to make room for it."""


@dataclass(frozen=True)
class WeightsCache:
    path: Path
    most_bytes: int
    """Only bundles that are pinned or in use can take it past this."""

    @contextmanager
    def borrow(self, name: str, plan_download: Callable[[], Download]) -> Iterator[Path]:
        """A whole bundle's folder, which no worker removes until this ends."""
        folder = self.path / name
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock(f"{name}.use", fcntl.LOCK_SH):
            with self._lock(f"{name}.fill", fcntl.LOCK_EX):
                if not self._is_as_downloaded(folder):
                    self._download(folder, plan_download())
            now = time.time_ns()  # the file system's own clock ticks only every few milliseconds
            os.utime(folder, ns=(now, now))
            yield folder

    def _is_as_downloaded(self, folder: Path) -> bool:
        """Whether every file is there with its old size and time. Hashing them would take as long as a download."""
        if not folder.exists():
            return False
        listing = self._listing_path(folder)
        if not listing.exists():  # an earlier release downloaded it
            listing.write_text(_list_files(folder))
        return listing.read_text() == _list_files(folder)

    def _download(self, folder: Path, download: Download) -> None:
        draft = folder.with_suffix(DRAFT)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(draft, ignore_errors=True)
        try:
            # Space is taken at once and under one lock, so that two workers can't both count on the same.
            with self._lock("room", fcntl.LOCK_EX):
                self._make_room(sum(download.sizes.values()), download.pinned)
                for name, size in download.sizes.items():
                    _allocate(draft / name, size)
            download.fill(draft)
            self._listing_path(folder).write_text(_list_files(draft))
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _make_room(self, need: int, pinned: Collection[str]) -> None:
        """Evict the bundles that were used longest ago. If that couldn't free enough, evict none."""
        sizes = {folder: _size(folder) for folder in self.path.iterdir() if folder.is_dir()}
        free = shutil.disk_usage(self.path).free - SPARE_BYTES
        evictable = [folder for folder in sizes if folder.name not in pinned]
        if need > free + sum(sizes[folder] for folder in evictable):
            raise _no_room(need, free)
        excess = max(sum(sizes.values()) + need - self.most_bytes, need - free)
        for folder in sorted(evictable, key=_last_use):
            # A draft that nobody has locked was left by a worker that died.
            unwanted = excess > 0 or folder.suffix == DRAFT
            if unwanted and self._evict(folder):
                excess -= sizes[folder]
                free += sizes[folder]
        if need > free:
            raise _no_room(need, free)

    def _evict(self, folder: Path) -> bool:
        """Remove a folder unless a worker is using it. Returns whether it did."""
        try:
            with self._lock(f"{folder.stem}.use", fcntl.LOCK_EX | fcntl.LOCK_NB):
                draft = folder.rename(folder.with_suffix(DRAFT))  # half a bundle must never look whole
                shutil.rmtree(draft)
                self._listing_path(folder).unlink(missing_ok=True)
        except (BlockingIOError, FileNotFoundError):
            return False
        return True

    def _listing_path(self, folder: Path) -> Path:
        return self.path / f".{folder.stem}.files"

    @contextmanager
    def _lock(self, name: str, how: int) -> Iterator[None]:
        with (self.path / f".{name}").open("a") as file:
            fcntl.flock(file, how)
            yield


def _no_room(need: int, free: int) -> SetupError:
    return SetupError(
        f"The weights need {need / 1e9:.1f} GB, and this worker's disk can spare {max(free, 0) / 1e9:.1f} GB. "
        "Free some, or move FARM_WEIGHTS_DIR."
    )


def _allocate(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if size:
            os.posix_fallocate(file.fileno(), 0, size)


def _stat_files(folder: Path) -> dict[str, os.stat_result]:
    return {str(path.relative_to(folder)): path.stat() for path in folder.rglob("*") if path.is_file()}


def _list_files(folder: Path) -> str:
    """Each file's name, size and time of change, as text."""
    files = {name: [stat.st_size, stat.st_mtime_ns] for name, stat in _stat_files(folder).items()}
    return json.dumps(files, sort_keys=True)


def _size(folder: Path) -> int:
    try:
        return sum(stat.st_size for stat in _stat_files(folder).values())
    except FileNotFoundError:  # another worker renamed its draft
        return 0


def _last_use(folder: Path) -> int:
    if folder.suffix == DRAFT:
        return 0
    try:
        return folder.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
