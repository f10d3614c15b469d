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

from farm.cli.local import ending
from farm.cli.local.folder import Folder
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


class Children:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._running: dict[str, tuple[Program, psutil.Popen]] = {}
        folder.log("farm").parent.mkdir(0o700, exist_ok=True)
        if (leftovers := folder.path / PIDS).exists():  # a killed farm's children may still hold the data
            ending.end(json.loads(leftovers.read_text()))
        self._guardian = subprocess.Popen(
            [sys.executable, "-P", ending.__file__],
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
        self._running[program.name] = (program, process)
        with suppress(OSError):
            print(json.dumps(_known(program, process)), file=self._guardian.stdin, flush=True)
        self._folder.write(PIDS, json.dumps([_known(*child) for child in self._running.values()]))

    def process(self, name: str) -> psutil.Popen:
        return self._running[name][1]

    def exited(self) -> list[Program]:
        return [program for program, process in self._running.values() if process.poll() is not None]

    def wait_until(self, ready: Callable[[], object], what: str, seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            for program in self.exited():
                log = self._folder.log(program.name)
                ending = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
                raise SetupError(f"{program.name} stopped while starting. {log} ends:\n{ending}")
            if time.monotonic() > deadline:
                raise SetupError(f"{what} was not ready after {seconds:g} s. See {self._folder.log('farm').parent}.")
            time.sleep(0.05)

    def stop(self, names: Collection[str]) -> None:
        stopping = [self._running.pop(name) for name in names if name in self._running]
        ending.end(_known(*child) for child in stopping)
        psutil.wait_procs([process for _, process in stopping], 5)

    def close(self) -> None:
        self.stop(list(self._running))
        self._guardian.communicate()


def _known(program: Program, process: psutil.Popen) -> ending.Known:
    return process.pid, hash(process), program.stop_signal
