"""How many jobs should share a call, from what calls of that size have taken."""

import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

CALL_SECONDS = 0.25
"""A stacked call may take about this long."""
COMPILED_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""In a compiled model, each batch size costs kernel plans and a CUDA graph.

Jobs left over lead the next call.
"""
WORTH_COMPILING = 4
"""The fewest calls that must fit in `CALL_SECONDS` for a compiled model to stack them, which compiles it again.

A call so long that fewer fit, such as FLUX's at 1024x1024, fills the GPU by itself.
"""
TRIALS = 16
LEAST_GAIN = 1.03
"""Stacking stops if it has gained less than this after `TRIALS` stacked calls."""
RETRIAL_CALLS = 256
"""Stacking that gained nothing is tried again after this many calls, in case the machine was only busy."""
CEILING_SECONDS = 60
"""How long batches stay smaller after one ran out of memory."""


class Workload(NamedTuple):
    size: Hashable
    """Calls that agree on this take about as long."""
    shapes: Hashable
    """Calls that agree on this too need as much memory."""


@dataclass
class _Timings:
    seconds_per_job: dict[int, float] = field(default_factory=dict)
    """The best seen, by batch size.

    A slower call is usually one that compiled or was interrupted.
    """
    calls: int = 0
    trials: int = 0

    @property
    def best(self) -> float:
        return min(self.seconds_per_job.values(), default=CALL_SECONDS)

    @property
    def stacks_in_vain(self) -> bool:
        alone = self.seconds_per_job.get(1)
        return self.trials >= TRIALS and alone is not None and alone < LEAST_GAIN * self.best


class _Ceiling(NamedTuple):
    jobs: int
    set_at: float

    @property
    def holds(self) -> bool:
        return time.monotonic() - self.set_at < CEILING_SECONDS


class BatchSizer:
    def __init__(self, max_batch: int, *, compiled: bool = False) -> None:
        self._max_batch = max_batch
        self._compiled = compiled
        self._timings: dict[Hashable, _Timings] = defaultdict(_Timings)
        self._ceilings: dict[Workload, _Ceiling] = {}

    def observe(self, workload: Workload, jobs: int, seconds: float) -> None:
        timings = self._timings[workload.size]
        timings.seconds_per_job[jobs] = min(timings.seconds_per_job.get(jobs, seconds), seconds / jobs)
        timings.calls += 1
        if timings.calls % RETRIAL_CALLS == 0:
            timings.trials = 0
        elif jobs > 1:
            timings.trials += 1

    def set_ceiling(self, workload: Workload, jobs: int) -> None:
        """Stack at most that many such calls, for `CEILING_SECONDS`."""
        self._ceilings = {other: ceiling for other, ceiling in self._ceilings.items() if ceiling.holds}
        self._ceilings[workload] = _Ceiling(jobs, time.monotonic())

    def has_timed(self, workload: Workload) -> bool:
        return self._timings[workload.size].calls > 0

    def call_seconds(self, workload: Workload) -> float | None:
        """What one job's call takes, or None until two have been timed, since the first may have compiled."""
        timings = self._timings[workload.size]
        return timings.best if timings.calls > 1 else None

    def expected_seconds(self, workload: Workload, jobs: int) -> float:
        return jobs * self._timings[workload.size].best

    def is_short(self, workload: Workload) -> bool:
        return self._timings[workload.size].best < CALL_SECONDS

    def batch_size(self, workload: Workload) -> int:
        timings = self._timings[workload.size]
        fitting = int(CALL_SECONDS / timings.best)
        if timings.stacks_in_vain or fitting < (WORTH_COMPILING if self._compiled else 2):
            return 1
        ceiling = self._ceilings.get(workload)
        most = ceiling.jobs if ceiling and ceiling.holds else self._max_batch
        return self.round_down(min(fitting, most))

    def round_down(self, jobs: int) -> int:
        """The largest batch of at most that many jobs that is worth running."""
        if not self._compiled:
            return max(1, jobs)
        return max((size for size in COMPILED_BATCH_SIZES if size <= jobs), default=1)
