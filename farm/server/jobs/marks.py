"""Writing an attempt's marks: the moments at which it went from one phase to another."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farm.server.db import ByIndex, Tx, as_json, planned_once
from farm.server.jobs.lease import Lease
from farm.spec.timeline import Phase

# An attempt that was given up for lost keeps the mark that says so, even if its worker comes back. Marks are only
# ever added, so a shorter list is an older one.
WRITE = ByIndex(f"""
UPDATE attempts SET marks = new.marks
FROM json_to_recordset(%(changes)s) AS new (id text, attempt int, part int, marks jsonb),
LATERAL (SELECT FROM attempts WHERE (job_id, number) = (new.id, new.attempt) AND outcome IS DISTINCT FROM 'lost'
         FOR NO KEY UPDATE SKIP LOCKED) locked
WHERE (job_id, number) = (new.id, new.attempt) AND job_id = ANY({planned_once("ids")})
  AND jsonb_array_length(new.marks) >= coalesce(jsonb_array_length(attempts.marks), 0)
RETURNING job_id, new.attempt, new.part""")
ADD_LOST = """
UPDATE attempts a SET marks = coalesce(marks, '[]') || jsonb_build_array(jsonb_build_array(
    greatest(date_part('epoch', coalesce(p.lease_until, j.lease_until) - a.started_at) - %(lease)s,
             (marks -> -1 -> 0)::float, 0), 'lost'))
FROM jobs j LEFT JOIN parts p ON p.job_id = j.id AND p.attempt = %(attempt)s
WHERE j.id = %(id)s AND a.job_id = %(id)s AND a.number = %(attempt)s AND a.finished_at IS NULL"""


class Mark(NamedTuple):
    seconds: float
    """Since the attempt began, by the worker's own clock. A load that came before it is at less than 0."""
    phase: Phase


def write(tx: Tx, marks: Mapping[Lease, Sequence[Mark]]) -> list[Lease]:
    """Replace some attempts' marks, and return those attempts. One whose row is locked is left out."""
    changes = [
        {"id": lease.job_id, "attempt": lease.attempt, "part": lease.part, "marks": own} for lease, own in marks.items()
    ]
    return tx.all(Lease, WRITE, changes=as_json(changes), ids=[lease.job_id for lease in marks])


def add_lost(tx: Tx, lease: Lease, lease_seconds: float) -> None:
    """Mark when the worker last renewed a lease that has lapsed. The caller has locked the job's row."""
    tx.run(ADD_LOST, id=lease.job_id, attempt=lease.attempt, lease=lease_seconds)
