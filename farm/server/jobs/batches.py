"""A batch as a whole: its progress and cost, and the webhook for its end."""

from collections.abc import Collection, Sequence

from farm.server.db import Row, Tx
from farm.server.queue.timings import JOB_SECONDS
from farm.server.webhooks import outbox
from farm.spec.errors import NotFound
from farm.spec.job import BatchSummary

OPEN = "EXISTS (SELECT FROM jobs WHERE batch_id = b.batch_id AND finished_at IS NULL)"


def summary(tx: Tx, account_id: int, batch_id: str) -> BatchSummary:
    rows = tx.all(
        f"""SELECT status, count(*) AS jobs, sum(done) AS done, sum(used) AS used, sum(to_go) AS to_go,
                   bool_and(to_go IS NOT NULL) AS timed
            FROM (SELECT status, done, CASE WHEN done = 1 THEN 0 ELSE {JOB_SECONDS} * (1 - done) END AS to_go,
                         gpu_seconds + CASE WHEN status = 'running'
                                            THEN coalesce((metrics->'gpu_seconds')::float, 0) ELSE 0 END AS used
                  FROM jobs j, LATERAL (SELECT CASE WHEN finished_at IS NOT NULL THEN 1
                                               ELSE coalesce((progress->'fraction')::float, 0) END AS done) d
                  WHERE batch_id = %(id)s AND account_id + 0 = %(account)s OFFSET 0) each GROUP BY status""",
        id=batch_id,
        account=account_id,
    )
    if not rows:
        raise NotFound("There is no such batch.")
    used, timed = _total(rows, "used"), all(row["timed"] for row in rows)
    return BatchSummary(
        id=batch_id,
        counts={row["status"]: row["jobs"] for row in rows},
        fraction=round(_total(rows, "done") / _total(rows, "jobs"), 4),
        gpu_seconds=round(used, 3),
        estimated_gpu_hours=round((used + _total(rows, "to_go")) / 3600, 7) if timed else None,
    )


def _total(rows: Sequence[Row], column: str) -> float:
    return float(sum(row[column] for row in rows))


def unfinished(tx: Tx, account_id: int, batch_id: str) -> list[str]:
    statement = """SELECT id FROM jobs WHERE batch_id = %(id)s AND account_id + 0 = %(account)s AND finished_at IS NULL
                   ORDER BY seq"""
    return [row["id"] for row in tx.all(statement, id=batch_id, account=account_id)]


def watch(tx: Tx, account_id: int, batch_id: str, url: str) -> None:
    statement = "INSERT INTO batch_webhooks VALUES (%(id)s, %(account)s, %(url)s) ON CONFLICT DO NOTHING"
    tx.run(statement, id=batch_id, account=account_id, url=url)


def webhook_of(tx: Tx, batch_id: str) -> str | None:
    row = tx.first("SELECT url FROM batch_webhooks WHERE batch_id = %(id)s", id=batch_id)
    return row["url"] if row else None


def forget_emptied(tx: Tx, batch_ids: Collection[str]) -> None:
    """A webhook's URL often holds a secret, so it goes with the batch's last job."""
    tx.run(
        """DELETE FROM batch_webhooks b WHERE batch_id = ANY(%(ids)s) AND announced
           AND NOT EXISTS (SELECT FROM jobs WHERE batch_id = b.batch_id)""",
        ids=list(batch_ids),
    )


def announce_finished(tx: Tx) -> int:
    """The keeper does this, since two last jobs that end together would each see the other as running."""
    finished = tx.all(
        f"""UPDATE batch_webhooks SET announced = true WHERE batch_id = ANY(ARRAY(
                SELECT batch_id FROM batch_webhooks b WHERE NOT announced AND NOT {OPEN}
                LIMIT 20 FOR UPDATE SKIP LOCKED))
            RETURNING *"""
    )
    for batch in finished:
        try:
            ended = summary(tx, batch["account_id"], batch["batch_id"])
        except NotFound:  # all of its jobs were deleted
            ended = BatchSummary(id=batch["batch_id"], counts={}, fraction=1)
            forget_emptied(tx, [ended.id])
        outbox.add(tx, batch["account_id"], ended.id, "batch.finished", batch["url"], ended)
    return len(finished)
