"""What an autoscaler needs. It is all read from Postgres, so it is there with no worker running."""

import math
from dataclasses import dataclass
from typing import Any

from farm.server.db import ByIndex, Tx
from farm.server.db.schema import READY
from farm.server.fleet import workers
from farm.server.fleet.capacity import CAPACITY, Capacity
from farm.server.queue.timings import JOB_SECONDS, MODEL_RATE
from farm.spec.fleet import ModelDemand, Queue

GUESSED_RATE = 0.05
"""GPU-seconds for a unit of work, until a model has been timed: between Wan 1.3B and FLUX on an H100."""

MOST_SPLIT_JOBS = 1000
"""How many of a model's queued jobs have their parts counted. With more, the jobs alone want any fleet."""

LOADS = ByIndex(f"""
SELECT m.name AS model, {MODEL_RATE.format(model="m.name")} AS rate, to_json(c) AS capacity,
       coalesce(t.queued, 0) AS queued, coalesce(t.blocked, 0) AS blocked, coalesce(t.work, 0) AS queued_work,
       coalesce(r.running, 0) AS running, coalesce(r.seconds_left, 0) AS running_seconds,
       coalesce(r.more_parts, 0) + coalesce((SELECT sum(spare_parts) FROM (
           SELECT spare_parts FROM jobs WHERE status = 'queued' AND model = m.name AND spare_parts > 0
           AND date_part('epoch', not_before - now()) <= 0 LIMIT {MOST_SPLIT_JOBS}) split), 0) AS more_parts,
       coalesce((SELECT extract(epoch FROM now() - not_before)::float FROM jobs WHERE {READY} AND model = m.name
                 ORDER BY not_before LIMIT 1), 0) AS oldest_wait
FROM models m JOIN ({CAPACITY}) c ON c.model = m.name
LEFT JOIN (SELECT model, sum(queued)::bigint AS queued, sum(blocked)::bigint AS blocked, sum(work) AS work
           FROM tallies GROUP BY 1) t ON t.model = m.name
LEFT JOIN (SELECT model, count(*) AS running, sum(greatest(held_parts, 1) - 1 + spare_parts) AS more_parts,
                  sum(coalesce({JOB_SECONDS}, work * {GUESSED_RATE})
                      * (1 - coalesce((progress->'fraction')::float, 0))) AS seconds_left
           FROM jobs j WHERE status = 'running' GROUP BY 1) r ON r.model = m.name
WHERE NOT m.removed""")


@dataclass(frozen=True)
class ModelLoad:
    """One model's unfinished jobs, and its workers."""

    model: str
    rate: float | None
    capacity: dict[str, Any]
    queued: int
    blocked: int
    queued_work: float
    running: int
    running_seconds: float
    more_parts: int
    """The unfinished parts of those jobs, beyond one for each."""
    oldest_wait: float


def queue(tx: Tx, target_seconds: float) -> Queue:
    loads = sorted(tx.all(ModelLoad, LOADS, account=None), key=lambda load: load.model)
    models = [_demand(load, target_seconds) for load in loads]
    return Queue(
        queued=sum(demand.queued for demand in models),
        blocked=sum(demand.blocked for demand in models),
        running=sum(demand.running for demand in models),
        backlog_gpu_seconds=sum(demand.backlog_gpu_seconds for demand in models),
        oldest_wait_seconds=max((demand.oldest_wait_seconds for demand in models), default=0),
        workers=workers.taking(tx),
        helping_workers=workers.helping(tx),
        wanted_workers=sum(demand.wanted_workers for demand in models),
        models=models,
    )


def _demand(load: ModelLoad, target_seconds: float) -> ModelDemand:
    """Work out a model's backlog, and the workers that it wants.

    It wants enough to clear the backlog in the target time: at most one a part, and at least the busy ones.
    A worker that only helps with another's job is not busy, and the backlog is counted as if none did.
    """
    capacity = Capacity(**load.capacity)
    backlog = load.running_seconds
    if load.queued:
        backlog += max(0, load.queued_work) * (load.rate or GUESSED_RATE)
    to_clear = max(1, math.ceil(backlog / target_seconds))
    needed = 0 if capacity.paused else min(to_clear, load.queued + load.running + load.more_parts)
    return ModelDemand(
        model=load.model,
        paused=capacity.paused,
        measured=load.rate is not None,
        waiting=capacity.obstacle() if load.queued else None,
        queued=load.queued,
        blocked=load.blocked,
        running=load.running,
        backlog_gpu_seconds=round(backlog, 3),
        oldest_wait_seconds=round(max(0, load.oldest_wait), 3),
        workers=capacity.workers,
        wanted_workers=max(capacity.busy, needed),
    )
