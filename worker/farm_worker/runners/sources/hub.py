"""Gets files from the Hugging Face Hub: from the cache where that will do, or by a download that has deadlines."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from huggingface_hub import constants

from farm.spec.errors import FarmError, Unavailable
from farm_worker.runners.sources import hub_cache
from farm_worker.runners.sources.download_messages import Asking, Finished, HubRequest, Progress

START_SECONDS = 60
ANSWER_SECONDS = 20
ANSWER_SECONDS_IF_CACHED = 3
"""How long a model that is all there waits to hear of a newer commit."""
STALL_SECONDS = 60
STALL_BYTES = 6_000_000
"""A download that gains less than this in STALL_SECONDS, which is 100 kB/s, is given up."""
POLL_SECONDS = 0.1


class Abandoned(Unavailable):
    """The caller no longer wants the files."""


@dataclass(frozen=True)
class Watcher:
    """The caller's part in a download."""

    on_progress: Callable[[int, int], object]
    """Takes the bytes that are there, and the bytes in all."""
    is_abandoned: Callable[[], bool]


def get(request: HubRequest, watcher: Watcher) -> Path:
    """The folder with the files, which is named for its commit.

    Only a model's first load asks the Hub about files that are cached, since a branch may have moved.
    """
    hub_cache.remove_left_partial_files()
    cached = hub_cache.find(request.repository, request.revision, request.selection)
    if cached and (request.was_loaded_before or hub_cache.is_commit(request.revision)):
        return cached
    with _download_process(request) as connection:
        download = _Download(request.repository, connection, watcher)
        try:
            download.wait_for_answer(ANSWER_SECONDS_IF_CACHED if cached else ANSWER_SECONDS)
        except FarmError as error:
            if cached is None or isinstance(error, Abandoned):
                raise
            return cached
        return hub_cache.snapshot_folder(request.repository, download.wait_for_commit())


class _Download:
    """A download process, seen from outside."""

    def __init__(self, repository: str, connection: Connection, watcher: Watcher) -> None:
        self._repository = repository
        self._connection = connection
        self._watcher = watcher

    def wait_for_answer(self, seconds: float) -> None:
        self._receive(time.monotonic() + START_SECONDS, "could not be started")
        self._receive(time.monotonic() + seconds, f"got no answer from the Hub in {seconds:g} s")

    def wait_for_commit(self) -> str:
        stalled = f"stalled: less than {STALL_BYTES / 1e6:g} MB came in {STALL_SECONDS:g} s"
        deadline = time.monotonic() + STALL_SECONDS
        last_gain = Progress(done_bytes=0, total_bytes=0, received_bytes=0)
        while isinstance(message := self._receive(deadline, stalled), Progress):
            self._watcher.on_progress(message.done_bytes, message.total_bytes)
            written = abs(message.done_bytes - last_gain.done_bytes)
            received = message.received_bytes - last_gain.received_bytes
            if max(written, received) >= STALL_BYTES:
                last_gain = message
                deadline = time.monotonic() + STALL_SECONDS
        assert isinstance(message, Finished)
        return message.commit

    def _receive(self, deadline: float, if_late: str) -> Asking | Progress | Finished:
        while time.monotonic() < deadline:
            if self._watcher.is_abandoned():
                raise Abandoned(f"The download of {self._repository} was abandoned.")
            if self._connection.poll(POLL_SECONDS):
                return self._read()
        raise Unavailable(f"The download of {self._repository} {if_late}. Check the network, and any proxy.")

    def _read(self) -> Asking | Progress | Finished:
        try:
            message: Asking | Progress | Finished | FarmError = self._connection.recv()
        except (EOFError, OSError) as error:
            raise Unavailable(f"The download of {self._repository} died. The worker's log may say why.") from error
        if isinstance(message, FarmError):
            raise message
        return message


@contextmanager
def _download_process(request: HubRequest) -> Iterator[Connection]:
    """The process is killed on the way out, wherever it is. It has a session of its own, to be spared Ctrl-C."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "farm_worker.runners.sources.downloader", str(theirs.fileno())],
            env={"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, "HF_HUB_CACHE": constants.HF_HUB_CACHE},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    with Connection(ours.detach()) as connection:
        try:
            connection.send(request)
            yield connection
        finally:
            hub_cache.remove_partial_files_of(process.pid)
            process.kill()
            process.wait()
