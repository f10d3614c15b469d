"""An attempt's place on the way through the engine, and which attempts can be there together."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from farm.spec.memory_mode import MemoryMode
from farm_worker.protocol import Start
from farm_worker.supervisor.attempt.attempt import Attempt


@dataclass(eq=False)
class Seat:
    attempt: Attempt
    batch_size: int
    state: Literal["fetching", "ready", "inside", "out"] = "fetching"
    since: float = field(default_factory=time.monotonic)
    """When it was claimed; once inside, when it last had turns."""
    start: Start | None = None
    decoding: bool = False
    """Its last window. Nothing else of it needs the GPU."""
    stopping: bool = False
    closed: bool = False
    gpu_seconds: float = 0

    @property
    def priority(self) -> int:
        return self.attempt.claim.priority

    @property
    def kind(self) -> tuple[str, str]:
        return self.attempt.claim.model, self.attempt.claim.shape

    @property
    def quality(self) -> str:
        return str(self.attempt.claim.request["quality"])

    @property
    def shares(self) -> bool:
        """Other jobs may be in the engine with it."""
        return self.attempt.claim.thrift < MemoryMode.ALONE and self.attempt.model.card.abilities.interleaves

    @property
    def resumes(self) -> bool:
        return self.attempt.model.card.abilities.resumes

    def hand_back(self) -> None:
        if not (self.stopping or self.decoding):
            self.stopping = True
            self.attempt.stop()


def foremost(seats: Iterable[Seat]) -> list[Seat]:
    seats = list(seats)
    top = max((seat.priority for seat in seats), default=0)
    return [seat for seat in seats if seat.priority == top]


def room(seats: list[Seat]) -> int:
    """Jobs share the engine only when they can share its calls, which an `exact` job never does."""
    return max(0, min(seat.batch_size if seat.shares and seat.quality != "exact" else 1 for seat in seats) - len(seats))
