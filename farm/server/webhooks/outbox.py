"""The deliveries table: one row for each event that a webhook asked for."""

from collections.abc import Collection
from itertools import accumulate
from typing import get_args
from urllib.parse import urlsplit

from farm.server.db import Row, Tx, as_json
from farm.server.jobs import records
from farm.spec.errors import NotFound
from farm.spec.job import Delivery, DeliveryTry
from farm.spec.request import FinalEvent
from farm.spec.values import new_id

FINAL_EVENTS = list(get_args(FinalEvent))
LANE_WIDTHS = (64, 16, 8)
"""Deliveries in flight for one account, one of its hosts, and one path there. A slow receiver fills only its own."""
IDLE = "(sending_until IS NULL OR sending_until < now())"
SHOWN = "id, type, status, created_at, due_at AS next_try_at, tries"


def enqueue(tx: Tx, job: Row, event: str) -> None:
    """Call this with the job's row locked, after the change."""
    if (webhook := job["request"]["webhook"]) is None:
        return
    if event in ("job.progress", *FINAL_EVENTS):
        tx.run(f"DELETE FROM deliveries WHERE job_id = %(id)s AND type = 'job.progress' AND {IDLE}", id=job["id"])
    if event in webhook["events"]:
        add(tx, job["account_id"], job["id"], event, webhook["url"], records.get(tx, job["account_id"], job["id"]))


def add(tx: Tx, account_id: int, subject: str, event: str, url: str, record: object) -> None:
    """The subject is a job or a batch."""
    parts = urlsplit(url)
    tx.run(
        """INSERT INTO deliveries (id, account_id, job_id, subject, type, url, lanes, record)
           VALUES (%(id)s, %(account)s, %(job)s, %(subject)s, %(type)s, %(url)s, %(lanes)s, %(record)s)""",
        id=new_id("msg"),
        account=account_id,
        job=subject if event.startswith("job.") else None,
        subject=subject,
        type=event,
        url=url,
        lanes=list(accumulate([str(account_id), f" {parts.hostname}:{parts.port}", parts.path or "/"])),
        record=as_json(record),
    )


def take(tx: Tx, seconds: float, full_lanes: Collection[str]) -> Row | None:
    """Reserve the next delivery that is due. A job's events go one at a time, so they leave in order."""
    return tx.first(
        f"""UPDATE deliveries SET sending_until = now() + make_interval(secs => %(seconds)s) WHERE id = (
                SELECT id FROM deliveries d WHERE status = 'pending' AND due_at <= now() AND {IDLE}
                AND NOT lanes && %(full)s::text[]
                AND NOT EXISTS (SELECT FROM deliveries e WHERE e.subject = d.subject AND e.status = 'pending'
                                AND (e.sending_until >= now() OR (e.created_at < d.created_at AND e.failures = 0)))
                ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
            RETURNING *, extract(epoch FROM now() - trying_since)::float AS age,
                      (SELECT link_secret FROM accounts WHERE id = account_id)""",
        seconds=seconds,
        full=list(full_lanes),
    )


def settle(tx: Tx, delivery_id: str, tried: DeliveryTry, retry_in: float | None) -> None:
    tx.run(
        """UPDATE deliveries SET status = %(status)s, due_at = now() + make_interval(secs => %(retry_in)s),
               sending_until = NULL, failures = failures + %(failed)s::int,
               tries = (CASE WHEN jsonb_array_length(tries) < 100 THEN tries ELSE tries - 0 END) || %(tried)s::jsonb
           WHERE id = %(id)s AND status = 'pending'""",
        id=delivery_id,
        status="delivered" if tried.error is None else "failed" if retry_in is None else "pending",
        failed=tried.error is not None,
        retry_in=retry_in,
        tried=as_json([tried]),
    )


def log_of(tx: Tx, job_id: str) -> list[Delivery]:
    rows = tx.all(f"SELECT {SHOWN} FROM deliveries WHERE job_id = %(job)s ORDER BY created_at", job=job_id)
    return [Delivery(**row) for row in rows]


def redeliver(tx: Tx, account_id: int, delivery_id: str) -> Delivery:
    """Progress is never sent again: it might follow the final event."""
    row = tx.first(
        f"""UPDATE deliveries SET status = 'pending', due_at = now(), trying_since = now(), failures = 0
            WHERE id = %(id)s AND account_id = %(account)s AND type <> 'job.progress' RETURNING {SHOWN}""",
        id=delivery_id,
        account=account_id,
    )
    if row is None:
        raise NotFound("There is no such delivery to repeat.")
    return Delivery(**row)


def tidy(tx: Tx) -> None:
    """Forget what was sent for batches, and for jobs that have been deleted."""
    tx.run("DELETE FROM deliveries WHERE job_id IS NULL AND status <> 'pending'")
