"""Times work on the device without waiting for it."""

import time

import torch


class Stopwatch:
    """It starts when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._now()
        self._end = self._start

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        """The time from start to stop. This waits until the device has come that far."""
        if isinstance(self._start, float) and isinstance(self._end, float):
            return self._end - self._start
        assert isinstance(self._start, torch.cuda.Event) and isinstance(self._end, torch.cuda.Event)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000

    def _now(self) -> float | torch.cuda.Event:
        if not self._on_gpu:
            return time.perf_counter()
        event: torch.cuda.Event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
