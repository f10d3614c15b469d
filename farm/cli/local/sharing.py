"""One command's use of the local farm: joining it if it is up, and running it for the duration if it isn't."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from farm.cli.local.folder import Folder


@dataclass(frozen=True)
class Joined:
    settings: dict[str, str]
    temporary: bool
    """This command runs the farm, which stops when the command ends."""


@contextmanager
def join_or_run(
    folder: Folder, run: Callable[[], AbstractContextManager[dict[str, str]]], *, shareable: bool
) -> Iterator[Joined]:
    """Join the folder's farm, or start one with `run`. Other commands join a `shareable` one, and wait for any other.

    Each command that uses the farm holds a shared lock on one file. So the command that runs the farm can keep
    the others out, or wait for them to finish, by taking that lock exclusively.
    """
    with folder.lock_file("guests") as guests:
        while True:
            fcntl.flock(guests, fcntl.LOCK_SH)
            with folder.own() as owned:
                if owned:
                    fcntl.flock(guests, fcntl.LOCK_SH if shareable else fcntl.LOCK_EX)
                    with run() as settings:
                        try:
                            yield Joined(settings, temporary=True)
                        finally:
                            fcntl.flock(guests, fcntl.LOCK_EX)
                    return
            if published := folder.read_env():
                yield Joined(published, temporary=False)
                return
            # Its owner is starting or stopping it.
            fcntl.flock(guests, fcntl.LOCK_UN)
            time.sleep(0.1)
