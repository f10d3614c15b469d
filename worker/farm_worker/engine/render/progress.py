"""An attempt's progress, time left and time by stage, across all the windows of its part."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Collection

from farm.spec.job import RENDERING_SHARE, Progress, Stage
from farm.spec.plan import Plan

STEPS_SHARE = 0.92
"""Of a window's progress. The rest stands for decoding."""
TIMED_STEPS = 9


class ProgressTracker:
    """A pass is one run through the steps.

    A window has several if the model makes long video by itself.
    """

    def __init__(self, plan: Plan, part: range, finished: Collection[int]) -> None:
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self._plan = plan
        self._windows_left = deque(number for number in part if number not in finished)
        self._windows_done = 0
        self._passes = plan.passes(part)
        self._passes_done = plan.passes(finished)
        self._steps_per_pass = 0
        self._step_in_window = 0
        self._stage: Stage | None = "preparing"
        self._stage_began_at = time.monotonic()
        self._stepped_at = self._stage_began_at
        self._step_seconds: deque[float] = deque(maxlen=TIMED_STEPS)

    @property
    def has_denoised_window(self) -> bool:
        return self._step_in_window == self._steps_in_window

    @property
    def _steps_in_window(self) -> int:
        return self._steps_per_pass * self._plan.window(self._windows_left[0]).passes

    def begin(self) -> None:
        """Start the clock. The wait for its first turn is no stage of the job's own."""
        self._stage_began_at = time.monotonic()

    def enter(self, stage: Stage | None) -> None:
        """Begin a stage. None is the time between windows, in which the GPU waits for the farm."""
        now = time.monotonic()
        self.stage_seconds[self._stage or "handoff"] += now - self._stage_began_at
        self._stage = stage
        self._stage_began_at = now
        self._stepped_at = now

    def begin_pass(self, steps: int) -> None:
        self._steps_per_pass = steps

    def advance(self, steps: int, *, replayed: bool) -> None:
        now = time.monotonic()
        if not replayed:
            self._step_seconds.append(now - self._stepped_at)
        self._stepped_at = now
        self._step_in_window = min(self._step_in_window + steps, self._steps_in_window)

    def forget_step_times(self) -> None:
        """Steps take another time from now on, as when a helper has come or gone."""
        self._step_seconds.clear()

    def finish_window(self) -> None:
        self._passes_done += self._plan.window(self._windows_left.popleft()).passes
        self._windows_done += 1
        self._step_in_window = 0

    def progress(self) -> Progress:
        stage = self._stage or ("decoding" if self._windows_left else "publishing")
        if not self._steps_per_pass:
            return Progress(fraction=RENDERING_SHARE * self._passes_done / self._passes, stage=stage)
        total_steps = self._steps_per_pass * self._passes
        step = self._steps_per_pass * self._passes_done + self._step_in_window
        passes_done = self._passes_done + STEPS_SHARE * self._step_in_window / self._steps_per_pass
        return Progress(
            fraction=round(RENDERING_SHARE * passes_done / self._passes, 4),
            stage=stage,
            step=step,
            total_steps=total_steps,
            eta_seconds=self._eta(total_steps - step),
        )

    def _eta(self, steps_left: int) -> float | None:
        """Seconds left, or None until there is something to go on: the figure that users see never goes up."""
        windows_left = len(self._windows_left)
        if len(self._step_seconds) < 2 or (windows_left > 1 and not self._windows_done):
            return None
        without_slowest = sorted(self._step_seconds)[:-1]  # that one may have compiled
        each_step = statistics.fmean(without_slowest)
        if self._windows_done:
            around_steps = (sum(self.stage_seconds.values()) - self.stage_seconds["denoising"]) / self._windows_done
        else:
            around_steps = (1 - STEPS_SHARE) * each_step * self._steps_per_pass
        return round(steps_left * each_step + windows_left * around_steps, 1)
