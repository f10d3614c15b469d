"""The torch profiler, as an operator starts and stops it."""

import time
from pathlib import Path

import torch

MOST_BUSY_SECONDS = 30
"""A trace is held in memory, so one that nobody stops must stop growing."""


class Profiler:
    def __init__(self) -> None:
        self._profile = torch.profiler.profile()
        self._profile.start()
        self._recording = True
        self._busy_seconds = 0.0
        self._ticked_at = time.monotonic()

    def tick(self, *, busy: bool) -> None:
        """`busy`: whether the engine has worked since the last tick."""
        now = time.monotonic()
        if busy:
            self._busy_seconds += now - self._ticked_at
        self._ticked_at = now
        if self._busy_seconds > MOST_BUSY_SECONDS:
            self._stop()

    def save(self, path: Path) -> None:
        self._stop()
        packed = path.with_name(f"{path.name}.gz")  # torch compresses a trace whose name ends so
        self._profile.export_chrome_trace(str(packed))
        packed.rename(path)

    def _stop(self) -> None:
        if self._recording:
            self._recording = False
            self._profile.stop()
