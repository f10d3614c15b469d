"""A job's progress, time left and time by stage, across all of its windows."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable

from farm.spec.job import Progress, Stage
from farm.spec.plan import Plan
from farm_worker.calls.steps import Steps

STEPS_SHARE = 0.92
"""Of a window's progress. The rest stands for decoding."""


class Tracker:
    def __init__(
        self,
        plan: Plan,
        first_part: int,
        report: Callable[[bool], None],
        replayed: Callable[[], int],
        settle: Callable[[], None],
    ) -> None:
        """`report` is told whether the stage has changed. `settle` waits for the calls in flight."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._report, self._replayed, self._settle = report, replayed, settle
        self._plan, self._first_part = plan, first_part
        self._passes = plan.outputs * sum(window.passes for window in plan.windows)
        self._part = first_part
        self._passes_before = sum(plan.window(part).passes for part in range(first_part))
        self._steps: int | None = None
        self._step = 0
        self._stage: Stage | None = "preparing"
        self._since = self._stepped_at = time.monotonic()
        self._replays_seen = 0
        self._step_seconds: deque[float] = deque(maxlen=9)

    def begin(self) -> None:
        """The wait for its first turn is no stage of the job's own."""
        self._since = time.monotonic()

    def enter(self, stage: Stage | None) -> None:
        """None is the time between pipeline calls, in which the GPU waits for the farm."""
        now = time.monotonic()
        self.seconds[self._stage or "handoff"] += now - self._since
        self._stage, self._since, self._stepped_at = stage, now, now
        self._report(True)

    def finish_part(self) -> None:
        self._passes_before += self._plan.window(self._part).passes
        self._part, self._step = self._part + 1, 0

    def new_steps(self) -> Steps:
        return Steps(self._open, self._count)

    def _open(self, steps: int) -> None:
        self._steps = steps
        self.enter("denoising")

    def _count(self, steps: int) -> None:
        now, replays = time.monotonic(), self._replayed()
        if replays == self._replays_seen:
            self._step_seconds.append(now - self._stepped_at)
        most = (self._steps or 0) * self._plan.window(self._part).passes
        self._step, self._stepped_at, self._replays_seen = min(self._step + steps, most), now, replays
        if self._step == most:
            self._settle()
            self.enter("decoding")
        else:
            self._report(False)

    def progress(self) -> Progress:
        stage = self._stage or ("publishing" if self._part == self._plan.parts else "decoding")
        if not self._steps:
            return Progress(fraction=0.99 * self._passes_before / self._passes, stage=stage)
        total, step = self._steps * self._passes, self._steps * self._passes_before + self._step
        fraction = 0.99 * (self._passes_before + STEPS_SHARE * self._step / self._steps) / self._passes
        return Progress(
            fraction=round(fraction, 4), stage=stage, step=step, total_steps=total, eta_seconds=self._eta(step, total)
        )

    def _eta(self, step: int, total: int) -> float | None:
        """What is shown never goes up, so nothing is shown until there is something to go on."""
        parts_done, parts_left = self._part - self._first_part, self._plan.parts - self._part
        if len(self._step_seconds) < 2 or (parts_left > 1 and not parts_done):
            return None
        each_step = statistics.mean(sorted(self._step_seconds)[:-1])  # less the slowest, which may have compiled
        around_steps = sum(self.seconds.values()) - self.seconds["denoising"]
        each_part = around_steps / parts_done if parts_done else (1 - STEPS_SHARE) * each_step * (self._steps or 0)
        return round((total - step) * each_step + parts_left * each_part, 1)
