"""How many jobs should share a call, from what calls of that size have taken."""

from collections import Counter, defaultdict
from collections.abc import Hashable

CALL_SECONDS = 0.25
"""A stacked call may take about this long."""
GROUPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""In a compiled model, each number of jobs costs kernel plans and a CUDA graph. Those left over lead the next call."""
WORTH_COMPILING = 4
"""Stacking compiles a model again. A call so long that fewer fit, such as FLUX's at 1024x1024, fills the GPU alone."""
TRIALS, LEAST_GAIN = 16, 1.03
RETRIAL_CALLS = 256
"""Stacking that gained nothing is tried again after this many calls, in case the machine was only busy."""


class BatchSizer:
    def __init__(self, most: int, compiled: bool = False) -> None:
        self._most, self._compiled = most, compiled
        self._each: dict[Hashable, dict[int, float]] = defaultdict(dict)
        self._trials: Counter[Hashable] = Counter()
        self._calls: Counter[Hashable] = Counter()
        self._ceilings: dict[Hashable, int] = {}

    def observe(self, size: Hashable, jobs: int, seconds: float) -> None:
        """The best time is kept, since a slow call is usually one that compiled or was interrupted."""
        each = self._each[size]
        each[jobs] = min(each.get(jobs, seconds), seconds / jobs)
        self._calls[size] += 1
        self._trials[size] = self._trials[size] + (jobs > 1) if self._calls[size] % RETRIAL_CALLS else 0

    def too_many(self, size: Hashable, jobs: int) -> None:
        self._ceilings[size] = jobs // 2

    def knows(self, size: Hashable) -> bool:
        return bool(self._each[size])

    def is_short(self, size: Hashable) -> bool:
        return self._best(size) < CALL_SECONDS

    def batch_size(self, size: Hashable) -> int:
        fitting, alone = int(CALL_SECONDS / self._best(size)), self._each[size].get(1)
        in_vain = self._trials[size] >= TRIALS and alone is not None and alone < LEAST_GAIN * self._best(size)
        if in_vain or fitting < (WORTH_COMPILING if self._compiled else 2):
            return 1
        return self.group(min(fitting, self._ceilings.get(size, self._most)))

    def group(self, jobs: int) -> int:
        return max(1, max((group for group in GROUPS if group <= jobs), default=1) if self._compiled else jobs)

    def _best(self, size: Hashable) -> float:
        return min(self._each[size].values(), default=CALL_SECONDS)
