"""How many jobs should share a call, from what calls of that size have taken."""

from collections import Counter, defaultdict
from collections.abc import Hashable

CALL_SECONDS = 0.25
"""A stacked call may take about this long. A job whose calls leave room for no `fewest` fills the GPU alone."""
GROUPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""Each number of jobs costs kernel plans and a CUDA graph. Whoever is left over leads the next call."""
TRIALS, LEAST_GAIN = 8, 1.03


class Pace:
    def __init__(self, most: int, fewest: int = 2) -> None:
        self._most, self._fewest = most, fewest
        self._each: dict[Hashable, dict[int, float]] = defaultdict(dict)
        self._trials: Counter[tuple[Hashable, int]] = Counter()
        self._ceilings: dict[Hashable, int] = {}

    def observe(self, size: Hashable, jobs: int, seconds: float) -> None:
        """The best time is kept, since a slow call is usually one that compiled or was interrupted."""
        each = self._each[size]
        each[jobs] = min(each.get(jobs, seconds), seconds / jobs)
        self._trials[size, jobs] += 1

    def too_many(self, size: Hashable, jobs: int) -> None:
        self._ceilings[size] = jobs // 2

    def knows(self, size: Hashable) -> bool:
        return bool(self._each[size])

    def is_short(self, size: Hashable) -> bool:
        return min(self._each[size].values(), default=CALL_SECONDS) < CALL_SECONDS

    def company(self, size: Hashable) -> int:
        each = self._each[size]
        fitting = int(CALL_SECONDS / min(each.values(), default=CALL_SECONDS))
        tried = {jobs: seconds for jobs, seconds in each.items() if self._trials[size, jobs] >= TRIALS}
        in_vain = max(tried, default=1) > 1 and 1 in each and each[1] < LEAST_GAIN * min(each.values())
        return (
            1 if fitting < self._fewest or in_vain else self.group(min(fitting, self._ceilings.get(size, self._most)))
        )

    @staticmethod
    def group(jobs: int) -> int:
        return max((group for group in GROUPS if group <= jobs), default=1)
