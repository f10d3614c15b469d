"""Where one attempt stands on its way through the engine."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from farm.server.queue.rank import Rank
from farm_worker.protocol import Start
from farm_worker.sharing import Sharing
from farm_worker.supervisor.attempt.attempt import Attempt
from farm_worker.supervisor.scheduler.policy import Paused

Phase = Literal["fetching", "ready", "in_engine", "off_gpu"]
FETCH_SECONDS = 3
"""A job that is still fetching its inputs after this long gives up its place, and waits for a turn when it has them."""
WINDOW_SECONDS = 1
"""For this long after one window has ended, stopping a job loses next to nothing of the following one."""


@dataclass(eq=False)
class AttemptState:
    attempt: Attempt
    precedence: int
    """The attempts with the highest have the GPU, and the others are paused."""
    sharing: Sharing
    batch_size: int
    """How many jobs of its shape are worth running at once."""
    phase: Phase = "fetching"
    start: Start | None = None
    claimed_at: float = field(default_factory=lambda: time.monotonic())
    had_gpu_at: float = field(default_factory=lambda: time.monotonic())
    window_ended_at: float = -math.inf
    decoding: bool = False
    """It is past its last denoiser call."""
    stopping: bool = False
    closed: bool = False
    """It has written all that it will."""
    gpu_seconds: float = 0

    @property
    def id(self) -> str:
        return self.attempt.attempt_id

    @property
    def rank(self) -> Rank:
        return self.attempt.claim.rank

    @property
    def model(self) -> str:
        return self.attempt.claim.model

    @property
    def batch_key(self) -> tuple[str, str]:
        """Only jobs that agree on this can share a call."""
        return self.model, self.attempt.claim.shape

    @property
    def fetching_seconds(self) -> float:
        return time.monotonic() - self.claimed_at if self.phase == "fetching" else 0

    @property
    def is_slow_to_fetch(self) -> bool:
        return self.fetching_seconds > FETCH_SECONDS

    @property
    def can_pause(self) -> bool:
        return self.sharing is not Sharing.ALONE

    @property
    def can_resume(self) -> bool:
        """Whether handing it back now would lose nothing."""
        if self.phase != "in_engine" or self.attempt.model.card.abilities.resumes:
            return True
        return time.monotonic() - self.window_ended_at < WINDOW_SECONDS

    @property
    def seconds_left(self) -> float | None:
        return self.attempt.latest.progress.eta_seconds if self.attempt.latest else None

    def as_paused(self) -> Paused:
        return Paused(self.id, self.model, self.rank, self.attempt.claim.seq, has_begun=self.phase == "in_engine")

    def hand_back(self) -> None:
        if not (self.stopping or self.decoding):
            self.stopping = True
            self.attempt.stop()


def foremost(states: Iterable[AttemptState]) -> list[AttemptState]:
    """Those with the highest precedence."""
    states = list(states)
    highest = max((state.precedence for state in states), default=0)
    return [state for state in states if state.precedence == highest]


def room_in(batch: Sequence[AttemptState]) -> int:
    """How many more jobs could share these jobs' calls."""
    if any(state.sharing is not Sharing.STACKS_CALLS for state in batch):
        return 0
    return max(0, min(state.batch_size for state in batch) - len(batch))
