"""Tries the policy's steps against Postgres."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from farm.server.db import Tx
from farm.server.fleet import workers
from farm.server.fleet.workers import Rivals
from farm.server.queue import claim
from farm.server.queue.claim import Claim, Claimant
from farm.server.queue.lanes import Lane
from farm_worker.supervisor import dispatch
from farm_worker.supervisor.dispatch import Leave, Situation, Switch, Take, Work

SOMEONE_IS_DECIDING = Rivals(warm=0, idle=0, loading=1, free_in=None, queued=1, job_seconds=None)


@dataclass
class Haul:
    claims: list[Claim] = field(default_factory=list)
    switch: Lane | None = None
    passed_on: list[str] = field(default_factory=list)
    """Models with a job newly left to others. This worker may have consumed the task that was meant to wake one."""
    unsettled: bool = False
    """Something was left or missed, so it is worth looking again soon."""


class Claimer:
    def __init__(self) -> None:
        self._left_at: dict[int, float] = {}

    def act(
        self,
        tx: Tx,
        worker: Claimant,
        lanes: Sequence[Lane],
        work: Work | None,
        costs: Mapping[str, float],
        settled: float,
    ) -> Haul:
        now, haul = time.monotonic(), Haul()
        self._left_at = {lane.seq: self._left_at[lane.seq] for lane in lanes if lane.seq in self._left_at}
        here = Situation(work, costs, settled, {seq: now - since for seq, since in self._left_at.items()})

        @cache
        def rivals(model: str, priority: int) -> Rivals:
            # One at a time, or every idle worker would load a model for the same job.
            if costs[model] and not tx.try_lock(f"load {model}"):
                return SOMEONE_IS_DECIDING
            return workers.rivals(tx, worker.id, model, priority)

        for step in dispatch.steps(lanes, here, lambda lane: rivals(lane.model, lane.priority)):
            match step:
                case Take(lane, joining, most):
                    if claims := claim.take(tx, worker, lane, joining, most):
                        return replace(haul, claims=claims)
                    haul.unsettled |= joining is None
                case Switch(lane):
                    workers.announce_load(tx, worker.id, lane.model)
                    return replace(haul, switch=lane)
                case Leave(lane):
                    haul.unsettled = True
                    if self._left_at.setdefault(lane.seq, now) == now:
                        haul.passed_on.append(lane.model)
        return haul
