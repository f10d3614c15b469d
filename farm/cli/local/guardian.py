"""Ends a local farm's processes. Run as a script, it does so when the farm itself dies, even by `kill -9`.

The script reads a line for each process that the farm starts, and acts when its standard input closes.
"""

import json
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

STOP_SECONDS = 30
KILL_SECONDS = 5


class ProcessRecord(NamedTuple):
    pid: int
    identity: int
    """psutil's hash of the process. It tells it from a later one with the same pid, even if the clock is set."""
    stop_signal: int


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(map(_is_alive, processes)):
        time.sleep(0.02)


def end(records: Iterable[ProcessRecord]) -> None:
    """Signal the processes, wait, then kill whatever is left of them and their descendants."""
    signalled = []
    descendants = []
    for record in records:
        with suppress(psutil.Error):
            process = psutil.Process(record.pid)
            if hash(process) == record.identity:
                signalled.append(process)
                descendants += process.children(recursive=True)
                process.send_signal(record.stop_signal)
    _wait(signalled, STOP_SECONDS)
    for process in signalled + descendants:
        with suppress(psutil.Error):
            process.kill()
    _wait(signalled + descendants, KILL_SECONDS)


if __name__ == "__main__":
    started = [ProcessRecord(*json.loads(line)) for line in sys.stdin]
    # Last first, so that workers can still hand their jobs back to the database.
    for record in reversed(started):
        end([record])
