"""A local farm's folder: where things lie in it, who is using it, and how to join. The client reads this too."""

import fcntl
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from farm.spec.errors import SetupError

OVERWRITTEN = ("env", "farm.json", "garage", "pids.json", "postgres", "postgres.new", "valkey.conf")
"""The names in a folder that a farm would replace."""
FARM_MARKS = ("owner.lock", "garage.toml")
"""Either shows that a folder is a farm's."""


def open_private(path: str, flags: int) -> int:
    """An opener for `open`, which makes a file that only its owner can read."""
    return os.open(path, flags, 0o600)


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def at(cls, path: Path | None) -> Self:
        """The folder at a path. By default FARM_DIR, or else the user's data directory."""
        data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
        return cls(Path(path or os.environ.get("FARM_DIR") or data / "diffusion-farm").resolve())

    @property
    def env_file(self) -> Path:
        return self.path / "env"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def write(self, name: str, text: str) -> Path:
        """Write a file, whole or not at all, that only its owner can read."""
        draft = self.path / f"{name}.new"
        with open(draft, "w", opener=open_private) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(self.path / name)

    def write_env(self, settings: dict[str, str]) -> None:
        lines = [f"{name}={shlex.quote(value)}\n" for name, value in settings.items()]
        self.write(self.env_file.name, "".join(lines))

    def read_env(self) -> dict[str, str] | None:
        """The settings by which to join the farm, or None if it isn't up."""
        try:
            return dict(line.split("=", 1) for line in shlex.split(self.env_file.read_text()))
        except FileNotFoundError:
            return None

    @contextmanager
    def lock_file(self, name: str) -> Iterator[IO[str]]:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            file = (self.path / f"{name}.lock").open("a")
        except OSError as error:
            raise SetupError(
                f"Can't write to {self.path}: {error.strerror}. Choose a folder with --dir or FARM_DIR."
            ) from None
        with file:
            yield file

    @contextmanager
    def own(self) -> Iterator[bool]:
        """Try to become the farm's owner, and yield whether that worked. The kernel frees the lock at any exit."""
        self._refuse_foreign_files()
        with self.lock_file("owner") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                owned = False
            else:
                owned = True
                self.env_file.unlink(missing_ok=True)
            yield owned

    def _refuse_foreign_files(self) -> None:
        if any(os.path.lexists(self.path / mark) for mark in FARM_MARKS):
            return
        for name in OVERWRITTEN:
            if os.path.lexists(self.path / name):
                raise SetupError(f"A farm would overwrite {self.path / name}. Give it a folder of its own.")
