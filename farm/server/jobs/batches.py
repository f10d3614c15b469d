"""A batch as a whole: its progress and cost, and the webhook for its end."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import delete, exists, select
from sqlalchemy.dialects.postgresql import insert

from farm.server.db import ByIndex, Tx
from farm.server.db.schema import batch_keys, batch_webhooks, jobs
from farm.server.jobs import outbox
from farm.server.jobs.job_row import GPU_SECONDS
from farm.server.queue.timings import JOB_SECONDS
from farm.spec.errors import NotFound
from farm.spec.job import BatchSummary, Status

TOTALS = ByIndex(f"""
SELECT status, count(*) AS jobs, sum(done) AS done, sum(used) AS used_seconds,
       coalesce(sum(to_go), 0) AS seconds_to_go, bool_and(to_go IS NOT NULL) AS timed
FROM (SELECT status, done, CASE WHEN done = 1 THEN 0 ELSE {JOB_SECONDS} * (1 - done) END AS to_go,
             {GPU_SECONDS} AS used
      FROM jobs j, LATERAL (SELECT CASE WHEN finished_at IS NOT NULL THEN 1
                                        ELSE coalesce((progress->'fraction')::float, 0) END AS done) d
      WHERE batch_id = %(id)s AND account_id + 0 = %(account)s OFFSET 0) each
GROUP BY status""")

TAKE_FINISHED = ByIndex("""
UPDATE batch_webhooks SET announced = true WHERE batch_id = ANY(ARRAY(
    SELECT batch_id FROM batch_webhooks b
    WHERE NOT announced AND NOT EXISTS (SELECT FROM jobs WHERE batch_id = b.batch_id AND finished_at IS NULL)
    LIMIT 20 FOR UPDATE SKIP LOCKED))
RETURNING batch_id, account_id, url""")


@dataclass(frozen=True)
class StatusTotals:
    """The sums over a batch's jobs of one status."""

    status: Status
    jobs: int
    done: float
    used_seconds: float
    seconds_to_go: float
    timed: bool


@dataclass(frozen=True)
class WatchedBatch:
    batch_id: str
    account_id: int
    url: str


def summary(tx: Tx, account_id: int, batch_id: str) -> BatchSummary:
    totals = tx.all(StatusTotals, TOTALS, id=batch_id, account=account_id)
    if not totals:
        raise NotFound("There is no such batch.")
    counts = {total.status: total.jobs for total in totals}
    used_seconds = sum(total.used_seconds for total in totals)
    estimated_hours = None
    if all(total.timed for total in totals):
        seconds_to_go = sum(total.seconds_to_go for total in totals)
        estimated_hours = round((used_seconds + seconds_to_go) / 3600, 7)
    return BatchSummary(
        id=batch_id,
        counts=counts,
        fraction=round(sum(total.done for total in totals) / sum(counts.values()), 4),
        gpu_seconds=round(used_seconds, 3),
        estimated_gpu_hours=estimated_hours,
    )


def unfinished(tx: Tx, account_id: int, batch_id: str) -> list[str]:
    """The ids of its jobs that haven't ended, in the order submitted."""
    own = jobs.c.account_id + 0 == account_id  # `+ 0` keeps the planner to the batch's index
    statement = select(jobs.c.id).where(jobs.c.batch_id == batch_id, own, jobs.c.finished_at.is_(None))
    return tx.all(str, statement.order_by(jobs.c.seq))


def watch(tx: Tx, account_id: int, batch_id: str, url: str) -> None:
    """Have `batch.finished` sent to this URL."""
    tx.run(insert(batch_webhooks).values(batch_id=batch_id, account_id=account_id, url=url).on_conflict_do_nothing())


def webhook_of(tx: Tx, batch_id: str) -> str | None:
    return tx.first(str, select(batch_webhooks.c.url).where(batch_webhooks.c.batch_id == batch_id))


def forget_emptied(tx: Tx, batch_ids: Collection[str]) -> None:
    """Delete what goes with a batch's last job: its idempotency key, and its webhook, whose URL may be secret."""
    emptied = [
        batch_id for batch_id in batch_ids if not tx.one(bool, select(exists().where(jobs.c.batch_id == batch_id)))
    ]
    if emptied:
        tx.run(delete(batch_webhooks).where(batch_webhooks.c.batch_id.in_(emptied), batch_webhooks.c.announced))
        tx.run(delete(batch_keys).where(batch_keys.c.batch_id.in_(emptied)))


def announce_finished(tx: Tx) -> int:
    """Enqueue `batch.finished` for some batches that have ended, and return how many.

    The keeper does this, since two last jobs that end together would each see the other as running.
    """
    finished = tx.all(WatchedBatch, TAKE_FINISHED)
    for batch in finished:
        try:
            ended = summary(tx, batch.account_id, batch.batch_id)
        except NotFound:  # all of its jobs were deleted
            ended = BatchSummary(id=batch.batch_id, counts={}, fraction=1)
            forget_emptied(tx, [batch.batch_id])
        outbox.enqueue_batch_finished(tx, batch.account_id, batch.url, ended)
    return len(finished)
