"""What each worker last said of itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from sqlalchemy import ColumnElement, Interval, and_, bindparam, delete, exists, func, select, text, update
from sqlalchemy.dialects.postgresql import insert

from farm.server.db import Tx
from farm.server.db.schema import models, workers
from farm.spec.admin import Worker
from farm.spec.errors import NotFound

# As SQL, for the tuned statements too. `w` is the workers table.
LIVE = "(w.alive_until > now() AND w.state <> 'stopped')"
TAKING = "w.state IN ('starting', 'idle', 'loading', 'rendering')"
w = workers.alias("w")

_NEW_REPORT = insert(workers).values(alive_until=func.now() + bindparam("lease", type_=Interval))
REPORT = _NEW_REPORT.on_conflict_do_update(
    index_elements=[workers.c.id],
    set_={column.name: column for column in _NEW_REPORT.excluded if column.name != "id"},
)
COUNT_TAKING = select(func.count()).select_from(w).where(text(LIVE), text(TAKING))
_STARTED = w.c.device.is_not(None)
_LARGEST_LIVE = select(func.max(w.c.gpu_memory_mb)).where(text(LIVE), _STARTED)
_LAST_SEEN = select(w.c.gpu_memory_mb).where(_STARTED).order_by(w.c.alive_until.desc()).limit(1)
LARGEST_GPU_MB = select(func.coalesce(_LARGEST_LIVE.scalar_subquery(), _LAST_SEEN.scalar_subquery(), 0))
RIVALS = f"""
SELECT * FROM (
    SELECT count(*) FILTER (WHERE NOT coming) AS warm,
           count(*) FILTER (WHERE state = 'idle') AS idle,
           count(*) FILTER (WHERE coming) AS loading,
           min(busy_seconds) FILTER (WHERE NOT coming) AS free_in
    FROM workers w, LATERAL (SELECT state = 'loading' AND model = %(model)s AS coming) c
    WHERE {LIVE} AND {TAKING} AND id <> %(id)s AND NOT unfit ? %(model)s
      AND (coming OR models->%(model)s->>'place' = 'device')
) others, (
    SELECT coalesce(sum(queued), 0)::bigint AS queued,
           sum(work) / nullif(sum(queued), 0)::float
               * (SELECT rate FROM timings WHERE (model, shape) = (%(model)s, '')) AS job_seconds
    FROM tallies WHERE model = %(model)s AND priority >= %(priority)s
) waiting"""

Gpus = Literal["none", "away", "live"]


@dataclass(frozen=True)
class Turn:
    """Who has a worker's GPU."""

    account_id: int
    tier: int
    seconds: float
    """FARM_TURN_SECONDS."""


@dataclass(frozen=True)
class Rivals:
    """The other workers that have a model on their device or on its way there, and the jobs that wait for it."""

    warm: int
    idle: int
    loading: int
    free_in: float | None
    """Seconds until the first of the warm ones can take a job."""
    queued: int
    job_seconds: float | None


@dataclass(frozen=True)
class Unservable:
    model: str
    cause: str


def report(
    tx: Tx,
    worker: Worker,
    hopeless_versions: Mapping[str, int],
    lease_seconds: float,
    busy_seconds: float | None = None,
    turn: Turn | None = None,
) -> None:
    """Write a worker's row. `hopeless_versions` are the models that it has given up on loading."""
    tx.run(
        REPORT,
        **worker.model_dump(),
        unfit_versions=dict(hopeless_versions),
        lease=timedelta(seconds=lease_seconds),
        busy_seconds=busy_seconds,
        turn_account=turn.account_id if turn else None,
        turn_tier=turn.tier if turn else None,
        turn_seconds=turn.seconds if turn else None,
    )


def announce_load(tx: Tx, worker_id: str, model: str) -> None:
    """Mark a worker as loading a model. Do it in the transaction that decides so, for the next worker to see."""
    tx.run(update(workers).where(workers.c.id == worker_id).values(state="loading", model=model))


def live(tx: Tx) -> list[Worker]:
    return tx.all(Worker, select(w).where(text(LIVE)).order_by(w.c.id))


def get(tx: Tx, worker_id: str) -> Worker:
    if worker := tx.first(Worker, select(w).where(text(LIVE), w.c.id == worker_id)):
        return worker
    raise NotFound("There is no such worker running. `farm workers list` shows those that are.")


def states(tx: Tx) -> dict[str, int]:
    """How many live workers are in each state."""
    counts = select(w.c.state, func.count().label("workers")).where(text(LIVE)).group_by(w.c.state)
    return {row["state"]: row["workers"] for row in tx.all(dict, counts)}


def taking(tx: Tx) -> int:
    """How many workers are taking jobs."""
    return tx.one(int, COUNT_TAKING)


def helping(tx: Tx) -> int:
    """How many of the workers that are taking jobs are helping with other workers' jobs."""
    return tx.one(int, COUNT_TAKING.where(w.c.helping.is_not(None)))


def most_idle_on_one_host(tx: Tx, model: str) -> int:
    """The most idle workers with the model on their device that could work on one job together."""
    host = func.regexp_replace(w.c.id, "-[0-9]+-[0-9a-f]+$", "")  # an id is HOST-PID-RANDOM
    is_warm = w.c.models[model]["place"].astext == "device"
    groups = select(func.count()).where(_could_serve(model), w.c.state == "idle", is_warm).group_by(host, w.c.device)
    return max(tx.all(int, groups), default=0)


def other_takers(tx: Tx, worker_id: str, model: str, *, idle: bool = False) -> bool:
    """Whether another worker would take a job of the model; with `idle`, one that has nothing to do."""
    state = w.c.state == "idle" if idle else text(TAKING)
    return tx.one(bool, select(exists().where(_could_serve(model), state, w.c.id != worker_id)))


def rivals(tx: Tx, worker_id: str, model: str, priority: int) -> Rivals:
    """Count a model's other workers, and its queued jobs of at least that priority."""
    return tx.one(Rivals, RIVALS, id=worker_id, model=model, priority=priority)


def largest_gpu_mb(tx: Tx) -> int:
    """The most GPU memory of any live worker; for a fleet that has scaled to nothing, that of the last one seen."""
    return tx.one(int, LARGEST_GPU_MB)


def gpus(tx: Tx) -> Gpus:
    """Whether the farm has a live GPU worker, has had one, or has had none."""
    any_live = tx.first(bool, select(func.bool_or(text(LIVE))).where(w.c.gpu_memory_mb > 0))
    if any_live is None:
        return "none"
    return "live" if any_live else "away"


def larger_gpu_mb(tx: Tx, worker_id: str, model: str) -> int | None:
    """A tenth more GPU memory than that worker has, if a live worker that could serve the model has as much."""
    own_mb = tx.first(int, select(workers.c.gpu_memory_mb).where(workers.c.id == worker_id))
    if own_mb is None:
        return None
    larger_mb = round(own_mb * 1.1) + 1
    found = tx.one(bool, select(exists().where(_could_serve(model), w.c.gpu_memory_mb >= larger_mb)))
    return larger_mb if found else None


def unservable(tx: Tx) -> list[Unservable]:
    """The models that every live worker that would take them has given up on, each with one worker's cause."""
    willing = ~w.c.declined.has_key(models.c.name)
    gave_up = w.c.unfit_versions[models.c.name].as_integer().is_not_distinct_from(models.c.version)
    any_gave_up = exists().where(workers.c.unfit_versions.has_key(models.c.name))
    statement = (
        select(models.c.name.label("model"), func.min(w.c.unfit[models.c.name].astext).label("cause"))
        .join_from(models, w, willing)
        .where(text(LIVE), ~models.c.paused, any_gave_up)
        .group_by(models.c.name)
        .having(func.bool_and(gave_up))
    )
    return tx.all(Unservable, statement)


def forget_departed(tx: Tx) -> None:
    """Delete the rows of workers that are long gone.

    The last GPU's stays, so that CPU workers leave its models alone while the fleet is scaled down.
    """
    last_seen = select(func.max(w.c.alive_until))
    long_gone = workers.c.alive_until < last_seen.scalar_subquery() - timedelta(hours=1)
    last_gpu_seen = last_seen.where(w.c.gpu_memory_mb > 0).scalar_subquery()
    tx.run(delete(workers).where(long_gone, workers.c.alive_until.is_distinct_from(last_gpu_seen)))


def _could_serve(model: str) -> ColumnElement[bool]:
    return and_(text(LIVE), ~w.c.declined.has_key(model), ~w.c.unfit.has_key(model))
