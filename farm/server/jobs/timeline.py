"""Works out a job's timeline from its row and its attempts' marks.

Each attempt gives stretches of time in some phase, and the job's row gives the rest. They overlap, since parts render
at once. At each moment the job is in the phase that comes first in `PRECEDENCE`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise

from sqlalchemy import bindparam, select

from farm.server.db import ByIndex, Tx
from farm.server.db.schema import attempts
from farm.server.fleet.workers import LIVE
from farm.server.queue.lanes import NEVER
from farm.spec.errors import NotFound
from farm.spec.timeline import MEANINGS, Phase, Span, Timeline

PRECEDENCE: tuple[Phase, ...] = (
    "rendering",
    "compiling",
    "publishing",
    "preparing",
    "running",
    "paused",
    "lost",
    "blocked",
    "loading",
    "queued",
)
BY_NAME: dict[str, Phase] = {phase: phase for phase in PRECEDENCE}
MILLISECOND = timedelta(milliseconds=1)

JOB = ByIndex(f"""
SELECT id, request_id, retry_of, created_at, coalesce(finished_at, now()) AS until,
       CASE WHEN not_before = {NEVER} THEN coalesce(finished_at, now()) ELSE unblocked_at END AS blocked_until,
       CASE WHEN status = 'queued' THEN (
           SELECT min(loading_since) FROM workers w
           WHERE {LIVE} AND state = 'loading' AND w.model = j.model) END AS loading_since
FROM jobs j WHERE id = %(id)s AND account_id + 0 = %(account)s""")
ATTEMPTS = select(attempts).where(attempts.c.job_id == bindparam("id"))


@dataclass(frozen=True)
class JobTimes:
    id: str
    request_id: str | None
    retry_of: str | None
    created_at: datetime
    until: datetime
    """Its end, or now."""
    blocked_until: datetime | None
    loading_since: datetime | None
    """While it is queued and a worker is loading its model."""

    def offset(self, moment: datetime) -> int:
        """Milliseconds from its submission, within its life."""
        return max(0, (min(moment, self.until) - self.created_at) // MILLISECOND)


@dataclass(frozen=True)
class AttemptTimes:
    worker: str
    started_at: datetime
    finished_at: datetime | None
    cause: str | None
    marks: list[tuple[float, str]] | None


@dataclass(frozen=True, eq=False)
class _Stretch:
    """Its ends are in milliseconds from the job's submission, so that the sums are exact."""

    start: int
    end: int
    phase: Phase
    workers: frozenset[str] = frozenset()


def of(tx: Tx, account_id: int, job_id: str) -> Timeline:
    job = tx.first(JobTimes, JOB, id=job_id, account=account_id)
    if job is None:
        raise NotFound("There is no such job.")
    return build(job, tx.all(AttemptTimes, ATTEMPTS, id=job_id))


def build(job: JobTimes, its_attempts: Sequence[AttemptTimes]) -> Timeline:
    stretches = list(_off_workers(job))
    for attempt in its_attempts:
        stretches += _of_attempt(job, attempt)
    flat = _joined(_foremost(stretches))
    causes = {job.offset(attempt.finished_at): attempt.cause for attempt in its_attempts if attempt.finished_at}
    milliseconds: dict[Phase, int] = defaultdict(int)
    for stretch in flat:
        milliseconds[stretch.phase] += stretch.end - stretch.start
    return Timeline(
        id=job.id,
        request_id=job.request_id,
        retry_of=job.retry_of,
        seconds=job.offset(job.until) / 1000,
        totals={phase: milliseconds[phase] / 1000 for phase in MEANINGS},
        spans=[_span(job, stretch, causes.get(stretch.start)) for stretch in flat],
    )


def _off_workers(job: JobTimes) -> Iterator[_Stretch]:
    end = job.offset(job.until)
    yield _Stretch(0, end, "queued")
    if job.blocked_until:
        yield _Stretch(0, job.offset(job.blocked_until), "blocked")
    if job.loading_since:
        yield _Stretch(job.offset(job.loading_since), end, "loading")


def _of_attempt(job: JobTimes, attempt: AttemptTimes) -> Iterator[_Stretch]:
    """Its marks' stretches. A phase that a newer worker wrote, and this release doesn't know, counts as running."""
    workers = frozenset([attempt.worker])
    start = job.offset(attempt.started_at)
    end = job.offset(attempt.finished_at or job.until)
    marks = attempt.marks or []
    edges = [min(job.offset(attempt.started_at + timedelta(seconds=seconds)), end) for seconds, _ in marks]
    edges.append(end)
    yield _Stretch(start, edges[0], "running", workers)
    for (_, name), (began, ended) in zip(marks, pairwise(edges), strict=True):
        if name != "queued":
            yield _Stretch(began, ended, BY_NAME.get(name, "running"), workers)


def _foremost(stretches: Sequence[_Stretch]) -> Iterator[_Stretch]:
    """Between each two edges, the phase that takes precedence."""
    at_edge: dict[int, set[_Stretch]] = defaultdict(set)
    for stretch in stretches:
        if stretch.start < stretch.end:
            at_edge[stretch.start].add(stretch)
            at_edge[stretch.end].add(stretch)
    under_way: set[_Stretch] = set()
    for start, end in pairwise(sorted(at_edge)):
        under_way ^= at_edge[start]  # those that start here join, and those that end here leave
        phase = min((stretch.phase for stretch in under_way), key=PRECEDENCE.index)
        workers = frozenset(worker for stretch in under_way if stretch.phase == phase for worker in stretch.workers)
        yield _Stretch(start, end, phase, workers)


def _joined(in_order: Iterator[_Stretch]) -> list[_Stretch]:
    joined: list[_Stretch] = []
    for stretch in in_order:
        if joined and (joined[-1].phase, joined[-1].workers) == (stretch.phase, stretch.workers):
            joined[-1] = replace(joined[-1], end=stretch.end)
        else:
            joined.append(stretch)
    return joined


def _span(job: JobTimes, stretch: _Stretch, cause: str | None) -> Span:
    return Span(
        phase=stretch.phase,
        started_at=job.created_at + stretch.start * MILLISECOND,
        finished_at=job.created_at + stretch.end * MILLISECOND,
        seconds=(stretch.end - stretch.start) / 1000,
        workers=sorted(stretch.workers),
        cause=cause,
    )
