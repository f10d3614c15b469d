"""Which steps the step cache computes. Their number is fixed, and their places follow the measured errors."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

USUAL_SHARE = 0.45
FEWEST_STEPS = 10
"""The usual share never leaves fewer: a model that is made for a few steps has none to spare."""
EARLY_SHARE = 0.2
AMPLE_BUDGET = 50
"""The first steps lay the picture out, so this many calls give them twice their share. Fewer have less to spare."""
LATE_SHARE = 0.15
"""The number of calls that the last steps get is fixed too."""
END_WEIGHT = 0.05
"""A step's weight gains this, over the share of the steps that is left. Nothing mends what the last ones get wrong."""
MOST_SHIFT = 0.25
"""How much shorter or longer than planned a skip may be."""
RESPONSE = 0.25
"""A skip shortens by this share for each factor of e by which the answers bend more than usual."""


def budget(steps: int, share: float | None) -> int:
    """How many of the steps are computed."""
    wanted = max(3, round(share * steps)) if share else max(FEWEST_STEPS, round(USUAL_SHARE * steps))
    return min(steps, wanted)


class StepSchedule:
    """The first two steps are computed, which give a line to follow, and so is the last.

    Between the early steps and the late ones, calls are spent ahead of the plan while the answers bend
    more than usual, and saved while they bend less.
    """

    def __init__(self, steps: int, share: float | None) -> None:
        self.next_step = 0
        """The next one to compute."""
        self._steps = steps
        self._plan = _plan(steps, budget(steps, share))
        self._first_late = sum(step < (1 - LATE_SHARE) * (steps - 1) for step in self._plan)
        self._spent = 0
        self._ahead = 0.0
        """How many more calls have been spent than the plan has by now."""

    def advance(self, bends: Sequence[float]) -> None:
        """Choose the step after `next_step`. `bends` is how sharply the answers have turned so far, oldest first."""
        self._spent += 1
        left = len(self._plan) - self._spent
        if left <= 0:
            self.next_step += 1
            return
        if self.next_step >= EARLY_SHARE * self._steps:
            most_ahead = MOST_SHIFT * max(0, self._first_late - self._spent)  # so that it is even by the late steps
            self._ahead = _clamp(self._ahead + _shift(bends), -most_ahead, most_ahead)
        planned = float(np.interp(self._spent - self._ahead, range(len(self._plan)), self._plan))
        self.next_step = int(_clamp(round(planned), self.next_step + 1, self._steps - left))


def _plan(steps: int, count: int) -> list[float]:
    """Where the computed steps fall if nothing is measured: from the second on, at equal sums of the steps' weights."""
    if count == steps:
        return list(range(steps))
    later = np.arange(2, steps)
    early_weight = 1 + min(1, count / AMPLE_BUDGET)
    weights = np.where(later < EARLY_SHARE * steps, early_weight, 1) + END_WEIGHT / (1 - later / steps)
    sums = np.concatenate([[0], weights.cumsum()])
    return [0, *np.interp(np.linspace(0, sums[-1], count - 1), sums, range(1, steps))]


def _shift(bends: Sequence[float]) -> float:
    """The share by which to shorten the next skip. It is negative for a longer one."""
    logs = [math.log(bend) for bend in bends if 0 < bend < math.inf]
    if not logs:
        return 0
    return _clamp(RESPONSE * (logs[-1] - statistics.fmean(logs)), -MOST_SHIFT, MOST_SHIFT)


def _clamp(value: float, lowest: float, highest: float) -> float:
    return min(max(value, lowest), highest)
