"""Follows a render through its steps, so that each of its calls knows where it stands."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

from farm_worker.calls import job_thread
from farm_worker.calls.call import Position


class Steps:
    """A runner calls `begin` before its sampling loop, and `advance` after each step."""

    def __init__(
        self,
        on_begin: Callable[[int], None] = lambda steps: None,
        on_advance: Callable[[int], None] = lambda steps: None,
    ) -> None:
        self.position = Position()
        self._on_begin = on_begin
        self._on_advance = on_advance
        self._calls_in_step: Counter[Hashable] = Counter()

    def begin(self, steps: int) -> None:
        self._move_to(Position(run=self.position.run + 1, step=0, steps=steps))
        self._on_begin(steps)

    def advance(self, steps: int = 1) -> None:
        self._move_to(replace(self.position, step=self.position.step + steps))
        self._on_advance(steps)
        if self.position.step == self.position.steps:
            job_thread.pause()  # decoding comes next

    def count_call(self, size: Hashable) -> int:
        """Count a call, and return how many of its size came before it in this step."""
        earlier = self._calls_in_step[size]
        self._calls_in_step[size] += 1
        return earlier

    def _move_to(self, position: Position) -> None:
        if position != self.position:
            self._calls_in_step.clear()
        self.position = position
