"""One life of the engine's process, seen from outside."""

import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from farm_worker.protocol import Configure, Pulse, Report, Sender

COMPILE_SECONDS = 3600


@dataclass(frozen=True)
class Died:
    cause: str


class EngineProcess:
    def __init__(self, settings: Configure, deliver: Callable[[Report | Died], None]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "farm_worker.engine", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        self._connection = Connection(ours.detach())
        self.send = Sender(self._connection)
        self.compiling = False
        self._heard_at = time.monotonic()
        self._killed_because: str | None = None
        self.send(settings)
        threading.Thread(target=self._listen, args=(deliver,), name="engine", daemon=True).start()

    def reset_silence(self) -> None:
        """Count silence from now on, since it means a hang only while the engine has something to do."""
        self._heard_at = time.monotonic()

    def kill_if_hung(self, seconds: float) -> None:
        """Kill an engine that has been silent for that long. Compiling and loading get an hour."""
        if self.compiling:
            seconds = max(seconds, COMPILE_SECONDS)
        if time.monotonic() - self._heard_at > seconds:
            self._killed_because = f"The engine hung: it finished no call in {seconds:g} s (FARM_HANG_SECONDS)."
            self._process.kill()

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _listen(self, deliver: Callable[[Report | Died], None]) -> None:
        with suppress(EOFError, OSError):
            while True:
                report = self._connection.recv()
                self._heard_at = time.monotonic()
                if isinstance(report, Pulse):
                    self.compiling = report.compiling
                else:
                    deliver(report)
        code = self._process.wait()
        how = f"exited with status {code}"
        if code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        deliver(Died(self._killed_because or f"The engine {how}. The worker's log may say why."))
