"""Jobs that wait for other jobs. A trigger marks a wait as over when its source ends, and hands the output on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import delete, exists, func, update

from farm.server.db import ByIndex, Tx, as_json
from farm.server.db.schema import jobs, waits
from farm.server.jobs import artifacts, job_row
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.job_row import COLUMNS, JobRow
from farm.spec.job import Failure, Status

UPSTREAM = "upstream_failed"
ADD = "INSERT INTO waits SELECT * FROM json_populate_recordset(NULL::waits, %(rows)s)"
"""One parameter, however many rows: a batch may have tens of thousands."""
LOCK_UNBLOCKED = ByIndex(f"""
SELECT j.* FROM (SELECT DISTINCT job_id FROM waits WHERE outcome IS NOT NULL ORDER BY 1) w,
LATERAL (SELECT {COLUMNS} FROM jobs WHERE id = w.job_id AND finished_at IS NULL FOR NO KEY UPDATE SKIP LOCKED) j
LIMIT %(most)s""")


@dataclass(frozen=True)
class Wait:
    """An input that another job has yet to make."""

    position: int
    name: str
    source_id: str
    output: int = 0


@dataclass(frozen=True)
class EndedWait:
    position: int
    name: str
    source_id: str
    output: int | None
    outcome: Status
    error: dict[str, Any] | None


def as_input(output: Artifact, name: str, position: int) -> Artifact:
    """One job's output as another's input. It takes its cuts along, since its own job may be deleted."""
    cuts = {"cuts": output.facts["cuts"]} if "cuts" in output.facts else {}
    return Artifact("input", 0, output.key, {"name": name} | cuts, position)


def add(tx: Tx, waits_by_job: Sequence[tuple[str, Wait]]) -> None:
    """Record waits, each with its job's id. The caller has locked each source against ending."""
    if waits_by_job:
        tx.run(ADD, rows=as_json([vars(wait) | {"job_id": job_id} for job_id, wait in waits_by_job]))


def with_ended_sources(tx: Tx, most: int) -> list[JobRow]:
    """Lock jobs of which a source has ended. One that is locked already is left for the next call."""
    return tx.all(JobRow, LOCK_UNBLOCKED, most=most)


def settle_waits(tx: Tx, job_id: str) -> Failure | None:
    """Drop a job's ended waits, and queue it if none is left. Returns why it must fail, if a source did."""
    is_over = waits.c.outcome.is_not(None)
    ended = tx.all(EndedWait, delete(waits).where(waits.c.job_id == job_id, is_over).returning(waits))
    for wait in ended:
        if wait.outcome != "succeeded":
            return _cause(wait)
        _hand_on_cuts(tx, job_id, wait)
    if ended:
        still_waits = exists().where(waits.c.job_id == job_id)
        unblocked = update(jobs).where(jobs.c.id == job_id, ~still_waits)
        tx.run(unblocked.values(not_before=func.now(), unblocked_at=func.now()))
        job_row.notify(tx, job_id)
    return None


def _hand_on_cuts(tx: Tx, job_id: str, wait: EndedWait) -> None:
    """Give an input its source's cuts, which the trigger leaves out.

    The artifact is replaced, since invited workers may not change one.
    """
    for output in artifacts.of(tx, wait.source_id, ["output"], wait.output or 0):
        if "cuts" in output.facts:
            artifacts.drop(tx, job_id, ["input"], position=wait.position)
            artifacts.add(tx, job_id, [as_input(output, wait.name, wait.position)])


def _cause(wait: EndedWait) -> Failure:
    """Word a stage's failure. Every job down a chain names the first that went wrong, so the message doesn't grow."""
    if wait.error is None:
        return Failure(code=UPSTREAM, message=f"It depends on {wait.source_id}, which was canceled or deleted.")
    error = Failure(**wait.error)
    if error.code == UPSTREAM:
        return error
    message = f"It depends on {wait.source_id}, which failed ({error.code}): {error.message}"
    return Failure(code=UPSTREAM, message=message)
