"""The processes of a local farm: starting them, and making sure that none outlives it."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from farm.cli.local import guardian
from farm.cli.local.folder import Folder
from farm.cli.local.guardian import ProcessRecord
from farm.spec.errors import SetupError

PIDS = "pids.json"
LOG_BYTES = 20 * 2**20


@dataclass(frozen=True)
class Program:
    name: str
    command: list[str]
    stop_signal: signal.Signals = signal.SIGTERM
    options: dict[str, Any] = field(default_factory=dict)
    """More arguments for Popen."""


@dataclass(frozen=True)
class Child:
    program: Program
    process: psutil.Popen

    @property
    def record(self) -> ProcessRecord:
        return ProcessRecord(self.process.pid, hash(self.process), self.program.stop_signal)


class Children:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._running: dict[str, Child] = {}
        folder.logs.mkdir(0o700, exist_ok=True)
        # The children of a farm that was killed together with its guardian may still hold the data.
        leftovers = folder.path / PIDS
        if leftovers.exists():
            guardian.end(ProcessRecord(*fields) for fields in json.loads(leftovers.read_text()))
        self._guardian = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )

    def start(self, program: Program) -> None:
        path = self._folder.log(program.name)
        if path.exists() and path.stat().st_size > LOG_BYTES:
            path.replace(path.with_suffix(".old"))
        with path.open("ab") as log:
            process = psutil.Popen(
                program.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only the farm, which stops them in order
                **program.options,
            )
        child = Child(program, process)
        self._running[program.name] = child
        with suppress(OSError):  # If the guardian was killed, the next start ends what the file lists.
            print(json.dumps(child.record), file=self._guardian.stdin, flush=True)
        self._folder.write(PIDS, json.dumps([each.record for each in self._running.values()]))

    def process(self, name: str) -> psutil.Popen:
        return self._running[name].process

    def exited(self) -> list[Program]:
        return [child.program for child in self._running.values() if child.process.poll() is not None]

    def wait_until(self, ready: Callable[[], object], what: str, seconds: float = 120) -> None:
        """Wait for something to start. Raises if it takes too long, or if any child exits meanwhile."""
        deadline = time.monotonic() + seconds
        while not ready():
            if exited := self.exited():
                log = self._folder.log(exited[0].name)
                last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
                raise SetupError(f"{exited[0].name} stopped while starting. {log} ends:\n{last_lines}")
            if time.monotonic() > deadline:
                raise SetupError(f"{what} was not ready after {seconds:g} s. See {self._folder.logs}.")
            time.sleep(0.05)

    def stop(self, names: Collection[str]) -> None:
        stopping = [self._running.pop(name) for name in names if name in self._running]
        guardian.end(child.record for child in stopping)
        psutil.wait_procs([child.process for child in stopping], timeout=guardian.KILL_SECONDS)

    def close(self) -> None:
        self.stop(list(self._running))
        self._guardian.communicate()
