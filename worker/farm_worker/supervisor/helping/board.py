"""The folder in which this user's workers on this host post the jobs that can use help.

A notice is a folder there. Its slots are files that helpers lock, so a dead helper's slot frees itself. Nothing here
is needed to finish a job: with a board that can't be used, workers only work alone.
"""

import fcntl
import os
import shutil
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from farm.server.jobs.lease import Lease
from farm.spec.values import Value

REPOST_SECONDS = 1
STALE_SECONDS = 5
"""A notice that hasn't been posted again for this long is of a frozen or dead worker."""
ABANDONED_SECONDS = 600
NOTICE_FILE = "notice.json"


class Notice(Value):
    """An attempt that can use helpers."""

    worker: str
    lease: Lease
    attempt_id: str
    socket: Path
    """Its engine's."""
    device: str
    model: str
    model_version: int
    load_seconds: float
    """What loading the model took its own worker."""
    wanted: int
    joined: int
    seconds_left: float

    @property
    def name(self) -> str:
        return f"{self.worker}-{self.attempt_id}"

    @property
    def has_room(self) -> bool:
        return self.joined < self.wanted


@dataclass(frozen=True)
class Slot:
    """A helper's place at a notice, from before it loads the model until it leaves."""

    notice: Notice
    number: int
    descriptor: int

    def release(self) -> None:
        os.close(self.descriptor)


@dataclass(frozen=True)
class Board:
    path: Path

    @classmethod
    def in_folder(cls, temporary: Path) -> Self:
        """Every farm of this user's shares it. A helper asks its own database whether a notice is of its farm."""
        return cls(temporary / f"farm-helping-{os.geteuid()}")

    def post(self, notice: Notice) -> None:
        """Add a notice, or renew it. Raises OSError if the board can't be used."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        if not self._is_private():
            raise PermissionError(f"{self.path} is not a folder that only this user may enter.")
        folder = self.path / notice.name
        folder.mkdir(exist_ok=True)
        draft = folder / "draft"
        draft.write_text(notice.model_dump_json())
        draft.replace(folder / NOTICE_FILE)

    def withdraw(self, name: str) -> None:
        shutil.rmtree(self.path / name, ignore_errors=True)

    def read(self) -> list[Notice]:
        """The live notices. Those that killed workers left long ago are removed."""
        notices = []
        for folder in self._folders():
            with suppress(OSError, ValidationError):  # it has just been withdrawn, or is of another release
                if _age(folder) > ABANDONED_SECONDS:
                    self.withdraw(folder.name)
                elif _age(folder / NOTICE_FILE) < STALE_SECONDS:
                    notices.append(Notice.model_validate_json((folder / NOTICE_FILE).read_bytes()))
        return notices

    def take_slot(self, notice: Notice, number: int) -> Slot | None:
        """None if another helper has it, or the notice has gone."""
        try:
            descriptor = os.open(self.path / notice.name / f"slot-{number}", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError:
            return None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return None
        return Slot(notice, number, descriptor)

    def _folders(self) -> list[Path]:
        try:
            return list(self.path.iterdir()) if self._is_private() else []
        except OSError:  # as before anything has been posted
            return []

    def _is_private(self) -> bool:
        """A notice names a socket that an engine will trust, so no other user may have written it."""
        found = self.path.lstat()
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
