"""What each worker last said of itself."""

from dataclasses import dataclass
from typing import Literal

from farm.server.db import Tx, as_json
from farm.spec.admin import Worker
from farm.spec.errors import NotFound

LIVE = "(w.alive_until > now() AND w.state <> 'stopped')"
TAKING = "w.state IN ('starting', 'idle', 'loading', 'rendering')"
REPORTED = [*Worker.model_fields, "unfit_versions", "busy_seconds", "alive_until"]

Gpus = Literal["none", "away", "live"]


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


def report(
    tx: Tx, worker: Worker, unfit_versions: dict[str, int], lease_seconds: float, busy_seconds: float | None = None
) -> None:
    """`unfit_versions` are those that it failed to load. Adding a model again gives it a new chance at once."""
    tx.run(
        f"""INSERT INTO workers SELECT * FROM jsonb_populate_record(NULL::workers,
                %(row)s::jsonb || jsonb_build_object('alive_until', now() + make_interval(secs => %(lease)s)))
            ON CONFLICT (id) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in REPORTED[1:])}""",
        row=as_json(worker.model_dump() | {"unfit_versions": unfit_versions, "busy_seconds": busy_seconds}),
        lease=lease_seconds,
    )


def live(tx: Tx) -> list[Worker]:
    return [Worker(**row) for row in tx.all(f"SELECT * FROM workers w WHERE {LIVE} ORDER BY id")]


def states(tx: Tx) -> dict[str, int]:
    return {
        row["state"]: row["n"] for row in tx.all(f"SELECT state, count(*) AS n FROM workers w WHERE {LIVE} GROUP BY 1")
    }


def get(tx: Tx, worker: str) -> Worker:
    if row := tx.first(f"SELECT * FROM workers w WHERE {LIVE} AND id = %(id)s", id=worker):
        return Worker(**row)
    raise NotFound("There is no such worker running. `farm workers list` shows those that are.")


def rivals(tx: Tx, worker: str, model: str, priority: int) -> Rivals:
    """Only jobs of at least that priority are counted."""
    row = tx.one(
        f"""SELECT * FROM (
                SELECT count(*) FILTER (WHERE NOT coming) AS warm, count(*) FILTER (WHERE state = 'idle') AS idle,
                       count(*) FILTER (WHERE coming) AS loading, min(busy_seconds) FILTER (WHERE NOT coming) AS free_in
                FROM workers w, LATERAL (SELECT state = 'loading' AND model = %(model)s AS coming) c
                WHERE {LIVE} AND {TAKING} AND id <> %(id)s AND NOT unfit ? %(model)s
                  AND (coming OR models->%(model)s->>'place' = 'device')) others, (
                SELECT coalesce(sum(queued), 0)::bigint AS queued, sum(work) / nullif(sum(queued), 0)::float
                       * (SELECT rate FROM timings WHERE (model, shape) = (%(model)s, '')) AS job_seconds
                FROM tallies WHERE model = %(model)s AND priority >= %(priority)s) waiting""",
        id=worker,
        model=model,
        priority=priority,
    )
    return Rivals(**row)


def announce_load(tx: Tx, worker: str, model: str) -> None:
    """In the transaction that decides it, so that the next worker to decide counts this one."""
    tx.run("UPDATE workers SET state = 'loading', model = %(model)s WHERE id = %(id)s", id=worker, model=model)


def largest_gpu_mb(tx: Tx) -> int:
    """Among the live workers; or, for a fleet that has scaled to nothing, that of the last one seen."""
    row = tx.one(
        f"""SELECT coalesce((SELECT max(gpu_memory_mb) FROM workers w WHERE {LIVE} AND device IS NOT NULL),
                            (SELECT gpu_memory_mb FROM workers WHERE device IS NOT NULL
                             ORDER BY alive_until DESC LIMIT 1), 0) AS mb"""
    )
    return int(row["mb"])


def gpus(tx: Tx) -> Gpus:
    found = tx.one(f"SELECT bool_or({LIVE}) AS live FROM workers w WHERE gpu_memory_mb > 0")["live"]
    return "none" if found is None else "live" if found else "away"


def outgrown(tx: Tx, worker: str, model: str) -> int | None:
    """More GPU memory than that worker has, if a live worker that takes the model has as much."""
    row = tx.first(
        f"""SELECT mb FROM (SELECT (gpu_memory_mb * 1.1)::int + 1 AS mb FROM workers WHERE id = %(id)s) more
            WHERE EXISTS (SELECT FROM workers w WHERE {LIVE} AND gpu_memory_mb >= mb
                          AND NOT declined ? %(model)s AND NOT unfit ? %(model)s)""",
        id=worker,
        model=model,
    )
    return row["mb"] if row else None


def unservable(tx: Tx) -> dict[str, str]:
    """The models that every live worker that would take them has failed to load, each with one worker's cause."""
    rows = tx.all(
        f"""SELECT m.name, min(w.unfit->>m.name) AS cause
            FROM workers w JOIN models m ON (w.unfit_versions->>m.name)::int = m.version
            WHERE {LIVE} AND w.unfit <> '{{}}' AND NOT w.declined ? m.name AND NOT m.paused GROUP BY m.name
            HAVING count(*) = (SELECT count(*) FROM workers w WHERE {LIVE} AND NOT w.declined ? m.name)"""
    )
    return {row["name"]: row["cause"] for row in rows}


def forget_departed(tx: Tx) -> None:
    """The last GPU is remembered, so that CPU workers leave its models alone while the fleet is scaled down."""
    tx.run(
        """DELETE FROM workers WHERE alive_until < (SELECT max(alive_until) FROM workers) - interval '1 hour'
           AND alive_until IS DISTINCT FROM (SELECT max(alive_until) FROM workers WHERE gpu_memory_mb > 0)"""
    )
