"""The ways to put several GPUs on a job's calls, and which of them measures fastest."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

Halving = Literal["calls", "rows"]
"""What two teams divide between them: a step's calls, or the rows of one call."""
TEAM_SIZES = (2, 3, 4, 6, 8)
TEAM_EXPONENT = 0.8
"""Until it is measured, a team gains its size to this power: 1.7 times for two GPUs, and 3 for four."""
ROUNDS = 3
"""An arrangement is judged by the best of its latest rounds, since one may have compiled or been interrupted."""
LEAST_GAIN = 1.05
COMPILE_WORTH_SECONDS = 30


class Arrangement(NamedTuple):
    halving: Halving | None
    team_size: int
    """How many GPUs divide the tokens of one call."""

    @property
    def gpus(self) -> int:
        return self.team_size * (2 if self.halving else 1)

    @property
    def divides_a_call(self) -> bool:
        return self.halving == "rows" or self.team_size > 1

    @property
    def expected_gain(self) -> float:
        return float(self.gpus / self.team_size * self.team_size**TEAM_EXPONENT)


ALONE = Arrangement(None, 1)


def arrangements(halving: Halving | None, team_sizes: Iterable[int]) -> list[Arrangement]:
    """All that use more than one GPU."""
    whole = [Arrangement(None, size) for size in team_sizes]
    if halving is None:
        return whole
    return [Arrangement(halving, 1), *(each._replace(halving=halving) for each in whole), *whole]


class CompileBudget:
    """Halves and shares of a call need compiled code of their own, for which the owner must stop once.

    So a model's calls are divided in those ways only when it has enough work to repay that.
    """

    def __init__(self) -> None:
        self._seconds = 0.0

    def count(self, call_seconds: float) -> None:
        self._seconds += call_seconds

    def allows(self, seconds_left: float) -> bool:
        if self._seconds + seconds_left >= COMPILE_WORTH_SECONDS:
            self._seconds = COMPILE_WORTH_SECONDS
        return self._seconds >= COMPILE_WORTH_SECONDS


class Gains:
    """How many times as fast as one GPU each arrangement has been, on one job's calls of one size."""

    def __init__(self, *, must_gain: bool) -> None:
        """Without `must_gain`, an arrangement is given up only if it keeps failing."""
        self._must_gain = must_gain
        self._rounds: dict[Arrangement, deque[float]] = defaultdict(lambda: deque(maxlen=ROUNDS))

    def observe(self, arrangement: Arrangement, gain: float) -> None:
        self._rounds[arrangement].append(gain if self._must_gain else arrangement.expected_gain)

    def observe_failure(self, arrangement: Arrangement) -> None:
        self._rounds[arrangement].append(0)

    def best(self, candidates: Iterable[Arrangement], helpers: int | None) -> Arrangement:
        """The fastest with at most that many helpers. One that is unmeasured is tried if it is expected to be that."""
        possible = [each for each in candidates if helpers is None or each.gpus <= helpers + 1]
        return max([ALONE, *possible], key=self._gain_of)

    def _gain_of(self, arrangement: Arrangement) -> float:
        if arrangement == ALONE:
            return LEAST_GAIN
        rounds = self._rounds[arrangement]
        return max(rounds) if len(rounds) == ROUNDS else arrangement.expected_gain
