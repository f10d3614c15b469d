"""The worker's scratch folder, under TMPDIR."""

import fcntl
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "farm-worker-"
SOCKET_NAME = "engine.sock"
LONGEST_SOCKET_PATH = 100
"""In bytes. Linux allows 107."""
SHORT_FOLDER = Path("/tmp")
LOCKING_SECONDS = 10
"""A newer folder may be a live worker's that it hasn't locked yet."""


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def open_spool(parent: Path | None = None) -> Iterator[Path]:
    """Make this worker's folder, and remove those that killed workers left. A live one's is locked, or very new."""
    for old in (parent or Path(tempfile.gettempdir())).glob(f"{PREFIX}*"):
        with suppress(OSError):
            if old.stat().st_uid == os.geteuid() and time.time() - old.stat().st_mtime > LOCKING_SECONDS:
                with _locked(old):
                    shutil.rmtree(old)
    folder = tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True)
    with folder as name, _locked(Path(name)):
        yield Path(name)


@contextmanager
def engine_socket(spool: Path) -> Iterator[Path | None]:
    """Where the engine may listen for helpers: in the spool, unless that makes too long a path for a socket."""
    if sys.platform != "linux":
        yield None
    elif len(bytes(spool / SOCKET_NAME)) < LONGEST_SOCKET_PATH:
        yield spool / SOCKET_NAME
    elif os.access(SHORT_FOLDER, os.W_OK):
        with open_spool(SHORT_FOLDER) as folder:
            yield folder / SOCKET_NAME
    else:
        yield None
