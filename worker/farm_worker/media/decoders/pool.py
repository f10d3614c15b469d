"""The supervisor's end: hands tasks to the fork server, and waits for their outcomes."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from farm_worker.media.decoders.slots import CHECK_SECONDS, Slots
from farm_worker.media.decoders.watcher import Limits, Outcome

START_SECONDS = 60
"""Allowed on top of a task's own time, for a fork server that is still loading."""
KILL_SECONDS = 2

Result = TypeVar("Result")


class _ForkServer:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "farm_worker.media.decoders", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # a process with threads can't fork safely
                start_new_session=True,  # out of reach of a terminal's Ctrl-C
            )

    def connect(self) -> socket.socket:
        """A socket to a new watcher."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"\0"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        self._socket.close()
        self.process.kill()
        self.process.wait()


class DecoderPool:
    """Its fork server starts with the first task, and again if it has died."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = Slots()
        self._server_lock = threading.Lock()
        self._server: _ForkServer | None = None

    def run(self, task: Callable[[], Result], account: int, check: Callable[[], None]) -> Result:
        """Run a picklable task in a new process. Returns its result, or raises its FarmError or OSError.

        `check` is called many times a second. If it raises, the process is killed.
        """
        with self._slots.hold(account, check), self._watcher() as watcher:
            outcome = self._exchange(watcher, task, check)
        if outcome.error:
            raise outcome.error
        return cast(Result, outcome.value)

    def close(self) -> None:
        """End the fork server. Decoders that are running go on."""
        with self._server_lock:
            if self._server:
                self._server.close()
                self._server = None

    @contextmanager
    def _watcher(self) -> Iterator[Connection]:
        with self._connect() as link, Connection(os.dup(link.fileno())) as watcher:
            try:
                yield watcher
            finally:
                with suppress(OSError):
                    link.shutdown(socket.SHUT_WR)
                    watcher.poll(KILL_SECONDS)  # it answers or hangs up only when its decoder is dead

    def _connect(self) -> socket.socket:
        with self._server_lock:
            if self._server and self._server.process.poll() is not None:
                self._server.close()
                self._server = None
            if self._server is None:
                self._server = _ForkServer()
            return self._server.connect()

    def _exchange(self, watcher: Connection, task: Callable[[], object], check: Callable[[], None]) -> Outcome:
        deadline = time.monotonic() + self._limits.seconds + START_SECONDS
        try:
            watcher.send((task, self._limits))
            while not watcher.poll(CHECK_SECONDS):
                check()
                if time.monotonic() > deadline:
                    self.close()
                    raise ChildProcessError("The decoders' fork server doesn't answer.")
            outcome: Outcome = watcher.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError("A decoder's parent ended. The worker's log may say why.") from None
        return outcome


DECODERS = DecoderPool(Limits())
"""One for the whole process, since its slots are what bounds the worker's memory."""
