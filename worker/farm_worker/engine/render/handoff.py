"""Passes a job's journal chunks and finished windows to the supervisor, as files written off the GPU's thread.

Every write goes through Python's own files. Numpy's `save` and safetensors' `save_file` drop the errno,
which is what tells a full disk from a job's fault.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from farm_worker import blame
from farm_worker.calls.journal import JournalEntry, write_chunk
from farm_worker.engine.render.chain import Carry
from farm_worker.engine.render.outputs import Sound
from farm_worker.protocol import Ended, Journalled, Previewed, Rendered, Report
from farm_worker.runners.runner import Pixels
from farm_worker.workspace import Workspace

WINDOWS_AHEAD = 3
JOURNAL_LAG_BYTES = 2**31


class Handoff:
    def __init__(
        self,
        attempt_id: str,
        workspace: Workspace,
        writer: ThreadPoolExecutor,
        send: Callable[[Report], None],
    ) -> None:
        """`writer` has one thread, which keeps the messages in order."""
        self.failure: blame.Judgement | None = None
        """Of the first write that failed. Nothing is written after that."""
        self._attempt_id = attempt_id
        self._workspace = workspace
        self._writer = writer
        self._send = send
        self._unwritten: set[Path] = set()
        self._chunk_bytes: dict[Path, int] = {}
        self._latest_windows: deque[Path] = deque(maxlen=WINDOWS_AHEAD)

    def has_room(self) -> bool:
        """Whether a window may be rendered.

        A job that gets far ahead of its uploads would fill the disk.
        """
        return len(self._latest_windows) < WINDOWS_AHEAD or not self._is_pending(self._latest_windows[0])

    def chunk(self, number: int, header: str, first_call: int, entries: list[JournalEntry]) -> bool:
        """A journal's sink."""
        self._chunk_bytes = {path: size for path, size in self._chunk_bytes.items() if self._is_pending(path)}
        if sum(self._chunk_bytes.values()) > JOURNAL_LAG_BYTES:
            return False
        path = self._workspace.chunk(number, first_call)
        self._chunk_bytes[path] = sum(entry.output_bytes for entry in entries)
        report = Journalled(self._attempt_id, number, first_call, len(entries))
        self._post(path, partial(write_chunk, path, header, entries), report)
        return True

    def window(
        self,
        number: int,
        pixels: Pixels | None = None,
        carry: Carry | None = None,
        sound: Sound | None = None,
    ) -> None:
        workspace = self._workspace

        def write() -> None:
            if pixels is not None:
                _write_pixels(workspace.frames(number), pixels)
            if carry:
                carry.save(workspace.carry(number))
            if sound:
                np.savez(workspace.sound(number), samples=sound.samples, rate=sound.rate)

        self._latest_windows.append(workspace.frames(number))
        self._post(workspace.frames(number), write, Rendered(self._attempt_id, number))

    def latents(self, number: int, latents: torch.Tensor) -> None:
        path = self._workspace.latents(number)

        def write() -> None:
            path.write_bytes(safetensors.torch.save({"latents": latents}))

        self._post(path, write, Rendered(self._attempt_id, number))

    def preview(self, number: int, picture: Pixels) -> None:
        path = self._workspace.preview(number)
        self._post(path, partial(_write_pixels, path, picture), Previewed(self._attempt_id, number))

    def end(self, ended: Ended) -> None:
        """Report the ending after the job's last file. A write that failed overrules a good one."""

        def send() -> None:
            if self.failure and ended.how in ("rendered", "stopped"):
                self._send(replace(ended, how=self.failure.how, cause=self.failure.cause))
            else:
                self._send(ended)

        self._writer.submit(send)

    def _is_pending(self, path: Path) -> bool:
        """Whether the supervisor has yet to take a file."""
        return path in self._unwritten or path.exists()

    def _post(self, path: Path, write: Callable[[], None], report: Report) -> None:
        def write_and_report() -> None:
            try:
                if self.failure is None:
                    write()
                    self._send(report)
            except Exception as error:  # noqa: BLE001 - the job boundary
                self.failure = blame.judge(error, self._workspace.path)
            finally:
                self._unwritten.discard(path)

        self._unwritten.add(path)
        self._writer.submit(write_and_report)


def _write_pixels(path: Path, pixels: Pixels) -> None:
    pixels = np.ascontiguousarray(pixels)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(pixels))
        file.write(pixels.data)
