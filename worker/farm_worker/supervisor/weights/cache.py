"""A machine's copies of uploaded weights: a folder for each bundle, shared by its workers through file locks."""

import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from farm.spec.errors import SetupError

SPARE_BYTES = 2**30
"""Left free, for the frames and journals of jobs."""


@dataclass(frozen=True)
class Delivery:
    """How to get a bundle that isn't here."""

    sizes: Mapping[str, int]
    fill: Callable[[Path], None]
    """Writes the files, which already have their sizes, in a folder."""
    pinned: Collection[str]


@dataclass(frozen=True)
class WeightsCache:
    path: Path
    most_bytes: int
    """Only bundles that are pinned or in use can take it past this."""

    @contextmanager
    def borrow(self, name: str, order: Callable[[], Delivery]) -> Iterator[Path]:
        """A whole bundle's folder, which no worker removes until this ends."""
        folder = self.path / name
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock(f"{name}.use", fcntl.LOCK_SH):
            with self._lock(f"{name}.fill", fcntl.LOCK_EX):
                if not folder.exists():
                    self._stock(folder, order())
            os.utime(folder)
            yield folder

    def _stock(self, folder: Path, delivery: Delivery) -> None:
        draft = folder.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            # Space is taken at once and under one lock, so that two workers can't both count on the same.
            with self._lock("room", fcntl.LOCK_EX):
                self._make_room(sum(delivery.sizes.values()), delivery.pinned)
                for name, size in delivery.sizes.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    with (draft / name).open("wb") as file:
                        if size:
                            os.posix_fallocate(file.fileno(), 0, size)
            delivery.fill(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _make_room(self, need: int, pinned: Collection[str]) -> None:
        sizes = {folder: _size(folder) for folder in self.path.iterdir() if folder.is_dir()}
        free = shutil.disk_usage(self.path).free - SPARE_BYTES
        spare = [folder for folder in sizes if folder.name not in pinned]
        excess = max(sum(sizes.values()) + need - self.most_bytes, need - free)
        if need <= free + sum(sizes[folder] for folder in spare):
            for folder in sorted(spare, key=_last_use):
                # A draft that nobody has locked was left by a worker that died.
                if (excess > 0 or folder.suffix) and self._evict(folder):
                    excess, free = excess - sizes[folder], free + sizes[folder]
        if need > free:
            raise SetupError(
                f"The weights need {need / 1e9:.1f} GB, and this worker's disk can spare {max(free, 0) / 1e9:.1f} GB. "
                "Free some, or move FARM_WEIGHTS_DIR."
            )

    def _evict(self, folder: Path) -> bool:
        with (
            suppress(BlockingIOError, FileNotFoundError),
            self._lock(f"{folder.stem}.use", fcntl.LOCK_EX | fcntl.LOCK_NB),
        ):
            shutil.rmtree(folder.rename(folder.with_suffix(".part")))  # half a bundle must never look whole
            return True
        return False

    @contextmanager
    def _lock(self, name: str, how: int) -> Iterator[None]:
        with (self.path / f".{name}").open("a") as file:
            fcntl.flock(file, how)
            yield


def _size(folder: Path) -> int:
    """Another worker may rename its draft meanwhile."""
    with suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0


def _last_use(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return 0 if folder.suffix else folder.stat().st_mtime_ns
    return 0
