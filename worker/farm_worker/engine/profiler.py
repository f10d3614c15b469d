"""The torch profiler, as an operator starts and stops it."""

import time
from pathlib import Path

import torch

MOST_SECONDS = 30
"""Of work. A trace is held in memory, so one that nobody stops must stop growing."""


class Profiler:
    def __init__(self) -> None:
        self._profile = torch.profiler.profile()
        self._profile.start()
        self._recording, self._worked, self._since = True, 0.0, time.monotonic()

    def tick(self, busy: bool) -> None:
        now = time.monotonic()
        self._worked, self._since = self._worked + busy * (now - self._since), now
        if self._worked > MOST_SECONDS:
            self._stop()

    def save(self, path: Path) -> None:
        """Torch compresses a trace whose name ends in .gz."""
        self._stop()
        self._profile.export_chrome_trace(str(packed := path.with_name(f"{path.name}.gz")))
        packed.rename(path)

    def _stop(self) -> None:
        if self._recording:
            self._recording = False
            self._profile.stop()
