"""Ends a local farm's processes. Run as a script, it does so when the farm itself dies, even by `kill -9`.

The script reads a line for each process that the farm starts, and acts when its standard input closes.
"""

import json
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

Known = tuple[int, int, int]
"""A process's id, psutil's hash of its identity (ids get reused, and clocks get set) and the signal that stops it."""
PATIENCE_SECONDS = 30


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(map(_alive, processes)):
        time.sleep(0.02)


def end(targets: Iterable[Known]) -> None:
    """Ask, wait, then kill whatever is left, descendants too."""
    asked, descendants = [], []
    for pid, identity, stop_signal in targets:
        with suppress(psutil.Error):
            if hash(process := psutil.Process(pid)) == identity:
                asked.append(process)
                descendants += process.children(recursive=True)
                process.send_signal(stop_signal)
    _wait(asked, PATIENCE_SECONDS)
    for process in [*asked, *descendants]:
        with suppress(psutil.Error):
            process.kill()
    _wait([*asked, *descendants], 5)


if __name__ == "__main__":
    # Last first, so that workers can still hand their jobs back to the database.
    for known in reversed([json.loads(line) for line in sys.stdin]):
        end([known])
