"""Writes to the scratch disk: whether a file will fit, and errors that keep their errno."""

import errno
import math
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import OutputContainer

from farm.spec.errors import FarmError
from farm_worker import blame


class TooLarge(FarmError):
    """A job's files can't fit the scratch disk, however long it waits."""

    code = "too_large"


def require_room(workspace: Path, size: int, param: str) -> None:
    """Raise now what writing `size` more bytes for an input would end in, sparing others a full disk."""
    if size > _largest_file():
        raise _too_large(size, param)
    disk = shutil.disk_usage(workspace)
    if size <= disk.free:
        return
    held = sum(path.stat().st_size for path in workspace.iterdir())
    never_fits = held + size > disk.total
    would_be_blamed = held + disk.free > blame.JOBS_SHARE_OF_DISK * disk.total
    if never_fits or would_be_blamed:
        raise _too_large(size, param)
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _largest_file() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _too_large(size: int, param: str) -> TooLarge:
    cause = f"It needs {size} bytes, which don't fit the worker's scratch disk."
    return TooLarge(f"{param}: {cause} Give a smaller one, or give workers a larger TMPDIR.", param)


@contextmanager
def open_container(
    path: Path, container_format: str | None = None, options: dict[str, str] | None = None
) -> Iterator[OutputContainer]:
    """Open a media file to write. PyAV's error for a full disk is no OSError, so it is made one."""
    try:
        with av.open(path, "w", container_format, options=options) as container:
            yield container
    except av.FFmpegError as error:
        if error.errno in (*blame.MACHINE_FAULTS, errno.EFBIG):
            raise OSError(error.errno, error.strerror) from error
        raise
