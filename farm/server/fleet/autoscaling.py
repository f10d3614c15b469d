"""What an autoscaler needs. It is all read from Postgres, so it is there with no worker running."""

import math

from farm.server.db import Row, Tx
from farm.server.fleet.capacity import CAPACITY, Capacity
from farm.server.fleet.workers import LIVE, TAKING
from farm.server.models import registry
from farm.server.queue.lanes import READY
from farm.server.queue.timings import JOB_SECONDS, MODEL_RATE
from farm.spec.fleet import ModelDemand, Queue

GUESSED_RATE = 0.05
"""GPU-seconds for a unit of work, until a model has been timed: between Wan 1.3B and FLUX on an H100."""
SUMMED = ("queued", "blocked", "running", "backlog_gpu_seconds", "wanted_workers")

DEMAND = f"""
SELECT m.name, {MODEL_RATE.format(model="m.name")} AS rate, coalesce(t.queued, 0) AS queued,
       coalesce(t.blocked, 0) AS blocked, coalesce(t.work, 0) AS work, coalesce(r.running, 0) AS running,
       coalesce(r.left_seconds, 0) AS left_seconds, to_json(s) AS supply,
       coalesce((SELECT extract(epoch FROM now() - not_before)::float FROM jobs WHERE {READY} AND model = m.name
                 ORDER BY not_before LIMIT 1), 0) AS waited
FROM models m JOIN ({CAPACITY}) s ON s.model = m.name
LEFT JOIN (SELECT model, sum(queued)::bigint AS queued, sum(blocked)::bigint AS blocked, sum(work) AS work
           FROM tallies GROUP BY 1) t ON t.model = m.name
LEFT JOIN (SELECT model, count(*) AS running,
                  sum(coalesce({JOB_SECONDS}, work * {GUESSED_RATE}) * (1 - coalesce((progress->'fraction')::float, 0)))
                      AS left_seconds
           FROM jobs j WHERE status = 'running' GROUP BY 1) r ON r.model = m.name
WHERE NOT m.removed"""


def queue(tx: Tx, target_seconds: float) -> Queue:
    models = sorted((_demand(row, target_seconds) for row in tx.all(DEMAND)), key=lambda demand: demand.model)
    return Queue(
        **{name: sum(getattr(demand, name) for demand in models) for name in SUMMED},
        oldest_wait_seconds=max((demand.oldest_wait_seconds for demand in models), default=0),
        workers=tx.one(f"SELECT count(*) AS n FROM workers w WHERE {LIVE} AND {TAKING}")["n"],
        models=models,
    )


def _demand(row: Row, target_seconds: float) -> ModelDemand:
    """Wanted: enough workers to clear the backlog in the target time; at most one a job, at least the busy ones."""
    supply = Capacity(**row["supply"])
    queued_seconds = max(0, row["work"]) * (row["rate"] or GUESSED_RATE) if row["queued"] else 0
    backlog = queued_seconds + row["left_seconds"]
    needed = min(max(1, math.ceil(backlog / target_seconds)), row["queued"] + row["running"])
    return ModelDemand(
        model=row["name"],
        paused=supply.paused,
        measured=row["rate"] is not None,
        waiting=supply.obstacle() if row["queued"] else None,
        queued=row["queued"],
        blocked=row["blocked"],
        running=row["running"],
        backlog_gpu_seconds=round(backlog, 3),
        oldest_wait_seconds=round(max(0, row["waited"]), 3),
        workers=supply.workers,
        wanted_workers=max(supply.busy, 0 if supply.paused else needed),
    )


def pause(tx: Tx, model: str, paused: bool) -> None:
    """Its running jobs go on, and new ones are still accepted."""
    tx.run(
        "UPDATE models SET paused = %(paused)s WHERE name = %(name)s", name=registry.get(tx, model).name, paused=paused
    )
