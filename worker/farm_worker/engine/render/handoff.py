"""Passes a job's journal chunks and finished windows to the supervisor, as files written off the GPU's thread."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from farm_worker import blame
from farm_worker.calls import journal
from farm_worker.engine.render.chain import Carry
from farm_worker.engine.render.frames import Pixels, Sound
from farm_worker.protocol import Ended, Journalled, Previewed, Rendered, Sender, Workspace

WINDOWS_AHEAD = 3
JOURNAL_LAG_BYTES = 2**31


class Handoff:
    def __init__(self, attempt_id: str, workspace: Workspace, writer: Executor, send: Sender) -> None:
        """`writer` has one thread, which keeps the messages in order."""
        self._ticket, self._workspace, self._writer, self._send = attempt_id, workspace, writer, send
        self._unwritten: set[Path] = set()
        self._chunks: dict[Path, int] = {}

    def _pending(self, path: Path) -> bool:
        return path in self._unwritten or path.exists()

    def has_room(self, part: int) -> bool:
        """A job that gets far ahead of its uploads would fill the disk."""
        return not self._pending(self._workspace.frames(part - WINDOWS_AHEAD))

    def chunk(self, part: int, header: str, first_call: int, entries: list[journal.ModelConfig]) -> bool:
        self._chunks = {path: size for path, size in self._chunks.items() if self._pending(path)}
        if sum(self._chunks.values()) > JOURNAL_LAG_BYTES:
            return False
        path = self._workspace.chunk(part, first_call)
        self._chunks[path] = sum(leaf.nbytes for entry in entries for leaf in entry.leaves if leaf is not None)
        write = partial(journal.write_chunk, path, header, entries)
        self._post(path, write, Journalled(self._ticket, part, first_call, len(entries)))
        return True

    def window(self, part: int, pixels: Pixels | None, carry: Carry | None, sound: Sound | None) -> None:
        workspace = self._workspace

        def write() -> None:
            if pixels is not None:
                np.save(workspace.frames(part), pixels)
            if carry:
                carry.save(workspace.carry(part))
            if sound:
                np.savez(workspace.sound(part), samples=sound.samples, rate=sound.rate)

        self._post(workspace.frames(part), write, Rendered(self._ticket, part))

    def latents(self, part: int, latents: torch.Tensor) -> None:
        path = self._workspace.latents(part)
        self._post(path, partial(save_file, {"latents": latents}, path), Rendered(self._ticket, part))

    def preview(self, number: int, picture: Pixels) -> None:
        path = self._workspace.preview(number)
        self._post(path, partial(np.save, path, picture), Previewed(self._ticket, number))

    def end(self, ended: Ended) -> None:
        self._writer.submit(self._send, ended)

    def _post(self, path: Path, write: Callable[[], None], report: Journalled | Rendered | Previewed) -> None:
        def task() -> None:
            try:
                write()
                self._send(report)
            except Exception as error:  # noqa: BLE001 - nothing else would hear of it
                verdict = blame.judge(error, self._workspace.path)
                self._send(Ended(self._ticket, verdict.how, verdict.cause))
            finally:
                self._unwritten.discard(path)

        self._unwritten.add(path)
        self._writer.submit(task)
