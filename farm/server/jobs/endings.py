"""Counts of how jobs have ended, for Prometheus: failures by code, and how long jobs waited and rendered.

A trigger appends a row as each job ends, and the keeper folds the rows into counts. So the counts only rise, whatever
is deleted, and reading them costs the same however many jobs there are.
"""

from dataclasses import dataclass
from typing import Literal

from farm.server.db import ByIndex, Tx

BOUNDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, float("inf"))
"""The histograms' buckets, by their upper bounds in seconds."""
FOLDED_AT_ONCE = 20_000

_BOUNDS = "'{" + ",".join(map(str, BOUNDS)) + "}'::float[]"
_COUNTS = f"""
SELECT model, measure,
       coalesce(code, (SELECT min(bound) FROM unnest({_BOUNDS}) bound WHERE bound >= seconds)::text) AS label,
       count(*) AS jobs, coalesce(sum(seconds), 0) AS seconds
FROM new, LATERAL (VALUES ('failures', error_code, NULL), ('wait', NULL, wait_seconds),
                          ('render', NULL, render_seconds)) measured (measure, code, seconds)
WHERE code IS NOT NULL OR seconds IS NOT NULL GROUP BY 1, 2, 3"""
FOLD = f"""
WITH new AS (DELETE FROM endings WHERE ctid = ANY(ARRAY(SELECT ctid FROM endings LIMIT {FOLDED_AT_ONCE})) RETURNING *)
INSERT INTO ending_counts AS c {_COUNTS}
ON CONFLICT (model, measure, label)
DO UPDATE SET jobs = c.jobs + excluded.jobs, seconds = c.seconds + excluded.seconds"""
# One statement, so that a row which is folded meanwhile is counted once.
READ = f"""
WITH new AS (TABLE endings)
SELECT model, measure, label, sum(jobs)::bigint AS jobs, sum(seconds)::float AS seconds
FROM (TABLE ending_counts UNION ALL {_COUNTS}) counts GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"""
OLDEST_UNFOLDED = "SELECT date_part('epoch', now() - min(ended_at)) FROM endings"
OLDEST_LAPSE = ByIndex("SELECT date_part('epoch', now() - min(lease_until)) FROM jobs WHERE status = 'running'")


@dataclass(frozen=True)
class Count:
    """The fields are columns of `schema.ending_counts`, which says what each means."""

    model: str
    measure: Literal["failures", "wait", "render"]
    label: str
    jobs: int
    seconds: float


def fold(tx: Tx) -> None:
    if tx.try_lock("fold endings"):
        tx.run(FOLD)


def counts(tx: Tx) -> list[Count]:
    return tx.all(Count, READ)


def keeper_lag_seconds(tx: Tx) -> float:
    """The age of the oldest ending or lapsed lease that no keeper has dealt with."""
    return max(0, tx.first(float, OLDEST_UNFOLDED) or 0, tx.first(float, OLDEST_LAPSE) or 0)
