"""For queued jobs: the place in the queue, the time until they should be done, and what holds them up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from farm.server.db import Row, Tx, planned_once
from farm.server.fleet.capacity import CAPACITY, Capacity
from farm.server.queue.lanes import READY, RUNNING, SERVED
from farm.server.queue.timings import MODEL_RATE

POSITION_LIMIT = 1000
PRIORITY_STEP = 2**48
"""More than any `seq`, so that one number gives a job's turn in its account."""

OUTLOOK = f"""
SELECT ARRAY(SELECT seq - priority * {PRIORITY_STEP} FROM jobs
             WHERE {READY} AND account_id = %(account)s AND (-priority, seq) < (%(rank)s, %(seq)s)
             ORDER BY -priority, seq LIMIT {POSITION_LIMIT}) AS own,
       (SELECT json_agg(s) FROM ({CAPACITY} WHERE m.name = ANY({planned_once("models")})) s) AS supplies,
       (SELECT max_running FROM accounts WHERE id = %(account)s AND max_running > 0
        AND max_running <= {RUNNING.format(account="%(account)s")}) AS cap,
       (SELECT json_agg(l) FROM (
            SELECT account_id, priority, sum(queued) AS jobs,
                   coalesce({SERVED.format(account="t.account_id")}, 0) AS served_at,
                   coalesce(sum(work * rate) / nullif(sum(queued) FILTER (WHERE rate > 0), 0), 0) AS each_seconds
            FROM (SELECT account_id, priority, sum(queued) AS queued, sum(work) AS work,
                         {MODEL_RATE.format(model="y.model")} AS rate
                  FROM tallies y WHERE priority >= -%(rank)s
                  GROUP BY account_id, priority, model HAVING sum(queued) > 0) t
            GROUP BY 1, 2) l) AS lines"""


@dataclass(frozen=True)
class Line:
    """One account's queued jobs of one priority."""

    account_id: int
    priority: int
    jobs: int
    served_at: float
    each_seconds: float


def annotate(tx: Tx, records: Sequence[Row]) -> None:
    """Fill in the records of the jobs that are ready to run, at one statement for each account."""
    ready = defaultdict(list)
    for record in records:
        if record["ready"]:
            ready[record["account_id"]].append(record)
    for account_id, own in ready.items():
        _annotate(tx, account_id, own)


def _annotate(tx: Tx, account_id: int, ready: Sequence[Row]) -> None:
    rank, seq = max((-record["priority"], record["seq"]) for record in ready)
    found = tx.one(OUTLOOK, account=account_id, rank=rank, seq=seq, models=list({record["model"] for record in ready}))
    supplies = {supply["model"]: Capacity(**supply) for supply in found["supplies"]}
    lines = sorted((Line(**line) for line in found["lines"] or []), key=lambda line: (line.served_at, line.account_id))
    capped = found["cap"] and f"This account may run {found['cap']} at once."
    for record in ready:
        # The job itself may have left the queue since its record was read.
        ahead = bisect_left(found["own"], record["seq"] - record["priority"] * PRIORITY_STEP)
        supply, position, seconds = supplies[record["model"]], POSITION_LIMIT, 0.0
        if ahead < POSITION_LIMIT:
            position, seconds = place(lines, account_id, record["priority"], ahead)
        obstacle = supply.obstacle(record["needs_mb"])
        record |= {"queue_position": position, "waiting": obstacle or capped, "loading": supply.loading > 0}
        if record["seconds"] and position < POSITION_LIMIT and not obstacle:
            own = record["seconds"] * (1 - record["progress"].get("fraction", 0))
            eta = (supply.free_in or 0) + seconds / supply.workers * (position > supply.workers) + own
            record["progress"] |= {"eta_seconds": round(eta, 1)}


def place(lines: Sequence[Line], account_id: int, priority: int, own_ahead: int) -> tuple[int, float]:
    """A job's position, and the GPU-seconds before it, if accounts take turns in the order of `lines`."""
    higher = sum(line.jobs for line in lines if line.account_id == account_id and line.priority > priority)
    rounds = max(0, own_ahead - higher)
    jobs, seconds, before_us = 0, 0.0, True
    for line in lines:
        before_us &= line.account_id != account_id
        if line.priority >= priority:
            ahead = line.jobs if line.priority > priority else min(line.jobs, rounds + before_us)
            jobs, seconds = jobs + ahead, seconds + ahead * line.each_seconds
    return min(jobs + 1, POSITION_LIMIT), seconds
