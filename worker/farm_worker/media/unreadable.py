"""Tells a file that is damaged from a machine that fails to read it."""

import wave
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import av

from farm.spec.errors import FarmError
from farm_worker import blame

PARSING_ERRORS = (
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    ValueError,
    av.FFmpegError,
    wave.Error,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def if_damaged(complaint: Callable[[str], FarmError]) -> Iterator[None]:
    """Turn a library's complaint about a file's content into `complaint(the name of its class)`."""
    try:
        yield
    except PARSING_ERRORS as error:
        if _is_machines_fault(error):
            raise
        raise complaint(type(error).__name__) from None


def _is_machines_fault(error: Exception) -> bool:
    if isinstance(error, av.FFmpegError):  # its demuxers use EIO for a file that is cut short
        return False
    return isinstance(error, OSError) and error.errno in blame.MACHINE_FAULTS
