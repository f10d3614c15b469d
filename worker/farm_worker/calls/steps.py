"""Where a pipeline is in its steps, which it tells through its progress bar."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from farm_worker.calls.seam import Call, step_aside


@dataclass(frozen=True)
class Position:
    """A pipeline that makes long video by itself has several runs through its steps."""

    run: int
    step: int
    steps: int


class Steps:
    """Follows one pipeline call, whose progress bar `bar` stands in for."""

    def __init__(self, opened: Callable[[int], object] = int, counted: Callable[[int], object] = int) -> None:
        self._opened, self._counted = opened, counted
        self._at = Position(0, 0, 0)

    def position(self) -> Position:
        return self._at

    def bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> "StepBar":
        items = None if iterable is None else list(iterable)
        self._at = Position(self._at.run + 1, 0, len(items) if items is not None else total or 0)
        self._opened(self._at.steps)
        return StepBar(items, self._count)

    def _count(self, steps: int) -> None:
        self._at = replace(self._at, step=self._at.step + steps)
        self._counted(steps)
        if self._at.step == self._at.steps:
            step_aside()


class StepBar(tqdm):  # type: ignore[misc]
    """A silent bar that counts."""

    monitor_interval = 0

    def __init__(self, items: list[Any] | None, count: Callable[[int], None]) -> None:
        super().__init__(items, disable=True)
        self._count = count

    def update(self, n: int = 1) -> None:
        self._count(n)

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self._count(1)


class Lanes:
    """Tells apart the calls of one step, such as the two of guidance, and knows each again in the next."""

    def __init__(self) -> None:
        self._at: Position | None = None
        self._calls: Counter[Hashable] = Counter()

    def of(self, call: Call, at: Position) -> tuple[Hashable, int]:
        if at != self._at:
            self._at, self._calls = at, Counter()
        self._calls[call.size] += 1
        return call.size, self._calls[call.size]
