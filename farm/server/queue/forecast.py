"""For queued jobs: the place in the queue, the time until they should be done, and what holds them up."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from farm.server.db import ByIndex, Tx, planned_once
from farm.server.db.schema import READY
from farm.server.fleet.capacity import CAPACITY, Capacity
from farm.server.queue.lanes import HAS_SPARE_PARTS, RUNNING, SERVED
from farm.server.queue.rank import Rank, tier_of
from farm.server.queue.timings import JOB_SECONDS, MODEL_RATE

POSITION_LIMIT = 1000
PRIORITY_STEP = 2**48
"""More than any `seq`, so that one number gives a job's place in its account's order."""
USUAL_TURN_SECONDS = 10
"""For when no worker has said how long its turns are."""

OUTLOOK = ByIndex(f"""
SELECT ARRAY(SELECT seq - priority * {PRIORITY_STEP} FROM jobs
             WHERE {READY} AND account_id = %(account)s AND (-priority, seq) < (-%(priority)s::int, %(seq)s)
             ORDER BY -priority, seq LIMIT {POSITION_LIMIT}) AS own_order,
       (SELECT json_agg(c) FROM ({CAPACITY} WHERE m.name = ANY({planned_once("models")})) c) AS capacities,
       (SELECT json_object_agg(model, seconds) FROM (
            SELECT model, coalesce(sum({JOB_SECONDS} * spare_parts / parts), 0) AS seconds FROM jobs j
            WHERE {HAS_SPARE_PARTS} GROUP BY 1) s) AS spare_seconds,
       a.max_priority AS ceiling,
       CASE WHEN a.max_running > 0 AND a.max_running <= {RUNNING.format(account="a.id")}
            THEN a.max_running END AS reached_cap,
       (SELECT json_agg(b) FROM (
            SELECT account_id, priority, sum(queued) AS jobs,
                   CASE WHEN priority > 0 THEN (SELECT max_priority FROM accounts WHERE id = t.account_id)
                        ELSE 0 END AS ceiling,
                   coalesce({SERVED.format(account="t.account_id")}, 0) AS served_at,
                   coalesce(sum(work * rate) / nullif(sum(queued) FILTER (WHERE rate > 0), 0), 0) AS each_seconds
            FROM (SELECT account_id, priority, sum(queued) AS queued, sum(work) AS work,
                         {MODEL_RATE.format(model="y.model")} AS rate
                  FROM tallies y WHERE priority >= least(%(priority)s::int, 0)
                  GROUP BY account_id, priority, model HAVING sum(queued) > 0) t
            GROUP BY 1, 2) b) AS backlogs
FROM accounts a WHERE a.id = %(account)s""")


@dataclass(frozen=True)
class Outlook:
    """The queue and the fleet, as one account's jobs see them."""

    own_order: list[int]
    capacities: list[dict[str, Any]]
    spare_seconds: dict[str, float] | None
    """By model, the work of running jobs' parts that have yet to start."""
    ceiling: int
    reached_cap: int | None
    backlogs: list[dict[str, Any]] | None


class Backlog(NamedTuple):
    """One account's queued jobs of one priority."""

    account_id: int
    priority: int
    ceiling: int
    """Its account's `max_priority`, where that matters."""
    jobs: int
    served_at: float
    each_seconds: float

    @property
    def tier(self) -> int:
        return tier_of(self.priority, self.ceiling)


class QueuedJob(NamedTuple):
    """What a forecast needs to know of a job that waits for no other job."""

    id: str
    account_id: int
    model: str
    priority: int
    seq: int
    needs_mb: int
    seconds_left: float | None
    """GPU-seconds, if its model has been timed."""
    due_in: float
    """Seconds until it may be tried again."""
    last_setback: str | None
    parts: int = 1
    """Those that it has left."""


class Forecast(NamedTuple):
    position: int
    eta_seconds: float | None
    waiting: str | None
    loading: bool


class Ahead(NamedTuple):
    """The queued work that goes before a job ends."""

    jobs: int
    seconds: float


def of(tx: Tx, jobs: Sequence[QueuedJob]) -> dict[str, Forecast]:
    """Each job's forecast by its id, at one statement for each account."""
    by_account = defaultdict(list)
    for job in jobs:
        by_account[job.account_id].append(job)
    forecasts: dict[str, Forecast] = {}
    for account_id, own in by_account.items():
        last = max(own, key=_order)
        models = list({job.model for job in own})
        outlook = tx.one(Outlook, OUTLOOK, account=account_id, priority=last.priority, seq=last.seq, models=models)
        capacities = {found["model"]: Capacity(**found) for found in outlook.capacities}
        backlogs = [Backlog(**found) for found in outlook.backlogs or []]
        forecasts |= {job.id: _forecast(job, outlook, capacities[job.model], backlogs) for job in own}
    return forecasts


def _order(job: QueuedJob) -> int:
    return job.seq - job.priority * PRIORITY_STEP


def _forecast(job: QueuedJob, outlook: Outlook, capacity: Capacity, backlogs: Sequence[Backlog]) -> Forecast:
    rank = Rank(job.account_id, job.priority, outlook.ceiling)
    own_ahead = bisect_left(outlook.own_order, _order(job))  # it may have left the queue since it was read
    obstacle = capacity.obstacle(job.needs_mb)
    position = POSITION_LIMIT
    eta_seconds = None
    if own_ahead < POSITION_LIMIT:
        ahead = work_ahead(backlogs, rank, own_ahead, job.seconds_left or 0, _turn_seconds(capacity))
        position = min(ahead.jobs + 1, POSITION_LIMIT)
        if position < POSITION_LIMIT and not obstacle:
            eta_seconds = _eta_seconds(job, rank, ahead, outlook, capacity)
    waiting = obstacle or _own_obstacle(job, outlook)
    if not waiting and own_ahead == 0:
        waiting = _long_job_in_the_way(capacity, rank)
    return Forecast(position, eta_seconds, waiting, loading=capacity.loading > 0)


def _eta_seconds(job: QueuedJob, rank: Rank, ahead: Ahead, outlook: Outlook, capacity: Capacity) -> float | None:
    """Add up the running work, the queued work that goes first, and the job's own, each shared between the workers."""
    if not job.seconds_left:
        return None
    queued_seconds = ahead.seconds / capacity.workers if ahead.jobs >= capacity.workers else 0
    spare_seconds = (outlook.spare_seconds or {}).get(job.model, 0) / capacity.workers
    own_seconds = job.seconds_left * math.ceil(job.parts / capacity.workers) / job.parts
    if _takes_turns(capacity, rank):  # a running job gets no more of its GPU than this account does
        fair_share = queued_seconds + own_seconds + _turn_seconds(capacity) / 2
        running_seconds = min(_free_in_at_most(capacity) + spare_seconds, fair_share)
    else:
        running_seconds = (capacity.free_in or 0) + spare_seconds
    return round(max(running_seconds + queued_seconds, job.due_in) + own_seconds, 1)


def _takes_turns(capacity: Capacity, rank: Rank) -> bool:
    """Whether another account's running job would give way to a job of this rank."""
    return capacity.lowest_other_tier is not None and capacity.lowest_other_tier <= rank.tier


def _turn_seconds(capacity: Capacity) -> float:
    return capacity.turn_seconds or USUAL_TURN_SECONDS


def _free_in_at_most(capacity: Capacity) -> float:
    """Seconds until a worker is free. That is unknown in a long video's first window."""
    return math.inf if capacity.free_in is None else capacity.free_in


def _own_obstacle(job: QueuedJob, outlook: Outlook) -> str | None:
    if outlook.reached_cap:
        return f"This account may run {outlook.reached_cap} at once."
    if job.due_in > 0 and job.last_setback:
        return f"It is tried again shortly. {job.last_setback}"
    return None


def _long_job_in_the_way(capacity: Capacity, rank: Rank) -> str | None:
    """Say why a job waits, if another account's will keep the workers busy for more than a turn."""
    if _free_in_at_most(capacity) <= _turn_seconds(capacity):
        return None
    if _takes_turns(capacity, rank):
        return "Every worker is busy. Another account's job gives way at the end of its turn."
    if capacity.lowest_other_tier is not None:
        return "Every worker is busy with jobs of higher priority."
    return None


def work_ahead(backlogs: Sequence[Backlog], rank: Rank, own_ahead: int, own_seconds: float, turn: float) -> Ahead:
    """What is queued before a job that has `own_ahead` of its account's before it and takes `own_seconds`.

    Higher tiers go first. In its own tier accounts alternate job by job, starting with the one served
    longest ago, except that none gets more than half a turn of time ahead of another.
    """
    tier = rank.tier
    higher = []
    peers = defaultdict(list)
    for backlog in sorted(backlogs, key=lambda backlog: (backlog.served_at, backlog.account_id, -backlog.priority)):
        if backlog.tier > tier:
            higher.append(backlog)
        elif backlog.tier == tier:
            peers[backlog.account_id].append(backlog)
    rounds = max(0, own_ahead - sum(backlog.jobs for backlog in higher if backlog.account_id == rank.account_id))
    own_share = _first(peers.get(rank.account_id, []), rounds).seconds + own_seconds
    jobs = sum(backlog.jobs for backlog in higher)
    seconds = sum(backlog.jobs * backlog.each_seconds for backlog in higher)
    goes_first = True
    for account_id, theirs in peers.items():
        if account_id == rank.account_id:
            goes_first = False
        by_jobs = _first(theirs, rounds + 1 if goes_first else rounds)
        jobs += by_jobs.jobs
        if account_id == rank.account_id:
            seconds += by_jobs.seconds
        else:
            by_time = min(max(by_jobs.seconds, own_share - turn / 2), own_share + turn / 2)
            seconds += min(by_time, sum(backlog.jobs * backlog.each_seconds for backlog in theirs))
    return Ahead(jobs, seconds)


def _first(backlogs: Sequence[Backlog], count: int) -> Ahead:
    """The first so many of an account's jobs, or all that it has."""
    jobs = 0
    seconds = 0.0
    for backlog in backlogs:
        taken = min(backlog.jobs, count - jobs)
        jobs += taken
        seconds += taken * backlog.each_seconds
    return Ahead(jobs, seconds)
