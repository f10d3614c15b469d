"""The deliveries table: one row for each event that a webhook asked for."""

from datetime import timedelta
from typing import get_args
from urllib.parse import urlsplit

from sqlalchemy import ColumnElement, case, delete, func, insert, literal, or_, select, tuple_, update

from farm.server.db import ByIndex, Tx
from farm.server.db.schema import JSONB, batch_webhooks, deliveries, jobs
from farm.server.jobs import snapshots
from farm.server.jobs.job_row import JobRow
from farm.spec.errors import NotFound
from farm.spec.job import BatchSummary, Delivery, DeliveryTry
from farm.spec.request import FinalEvent
from farm.spec.values import new_id

FINAL_EVENTS = get_args(FinalEvent)
MOST_TRIES_LOGGED = 100

DELIVERY_COLUMNS = (
    deliveries.c.id,
    deliveries.c.type,
    deliveries.c.status,
    deliveries.c.created_at,
    deliveries.c.due_at.label("next_try_at"),
    deliveries.c.tries,
)
FORGET = ByIndex("""
DELETE FROM deliveries WHERE id = ANY(ARRAY(
    SELECT id FROM deliveries WHERE job_id IS NULL AND batch_id IS NULL AND status <> 'pending'
    ORDER BY id LIMIT 5000 FOR UPDATE SKIP LOCKED))""")


def enqueue(tx: Tx, job: JobRow, event: str) -> None:
    """Record a job's event, if its webhook asks for it. Call this with the job's row locked, after the change."""
    webhook = job.request["webhook"]
    if webhook is None:
        return
    if "job.progress" in webhook["events"] and event in ("job.progress", *FINAL_EVENTS):
        _drop_progress(tx, job.id)
    if event in webhook["events"]:
        snapshot = snapshots.take(tx, job.account_id, job.id)
        about = {"subject": job.id, "job_id": job.id, "request_id": job.request_id}
        _add(tx, job.account_id, webhook["url"], type=event, record=snapshot, **about)


def enqueue_batch_finished(tx: Tx, account_id: int, url: str, summary: BatchSummary) -> None:
    batch_id = select(batch_webhooks.c.batch_id).where(batch_webhooks.c.batch_id == summary.id).scalar_subquery()
    request_id = select(jobs.c.request_id).where(jobs.c.batch_id == summary.id).limit(1).scalar_subquery()
    about = {"subject": summary.id, "batch_id": batch_id, "request_id": request_id}
    _add(tx, account_id, url, type="batch.finished", record=summary, **about)


def _drop_progress(tx: Tx, job_id: str) -> None:
    """Delete the progress event that a newer event supersedes, unless it is being sent."""
    idle = or_(deliveries.c.sending_until.is_(None), deliveries.c.sending_until < func.now())
    tx.run(delete(deliveries).where(deliveries.c.job_id == job_id, deliveries.c.type == "job.progress", idle))


def _add(tx: Tx, account_id: int, url: str, **columns: object) -> None:
    parts = urlsplit(url)
    host = f"{account_id} {parts.hostname}:{parts.port}"
    receiver = [str(account_id), host, host + (parts.path or "/")]
    tx.run(insert(deliveries).values(id=new_id("msg"), account_id=account_id, url=url, lanes=receiver, **columns))


def settle(tx: Tx, delivery_id: str, tried: DeliveryTry, retry_in: float | None) -> None:
    """Record a try. With no `retry_in`, a failure is the last."""
    status = "delivered"
    due_at = None
    if tried.error and retry_in is None:
        status = "failed"
    elif retry_in is not None:
        status = "pending"
        due_at = func.now() + timedelta(seconds=retry_in)
    tx.run(
        update(deliveries)
        .where(deliveries.c.id == delivery_id, deliveries.c.status == "pending")
        .values(
            status=status,
            due_at=due_at,
            sending_until=None,
            failures=deliveries.c.failures + (1 if tried.error else 0),
            tries=_tries_with(tried),
        )
    )


def _tries_with(tried: DeliveryTry) -> ColumnElement[object]:
    tries = deliveries.c.tries
    without_oldest = tries.op("-", return_type=JSONB)(0)
    kept = case((func.jsonb_array_length(tries) < MOST_TRIES_LOGGED, tries), else_=without_oldest)
    return kept.op("||")(literal([tried], JSONB))


def page_of(tx: Tx, subject: str, after: Delivery | None, limit: int) -> list[Delivery]:
    """A job's or a batch's deliveries, oldest first."""
    order = (deliveries.c.created_at, deliveries.c.id)
    statement = select(*DELIVERY_COLUMNS).where(deliveries.c.subject == subject).order_by(*order).limit(limit)
    if after:
        statement = statement.where(tuple_(*order) > (after.created_at, after.id))
    return tx.all(Delivery, statement)


def latest_of(tx: Tx, subject: str, limit: int) -> list[Delivery]:
    """The last few of them, oldest first."""
    statement = select(*DELIVERY_COLUMNS).where(deliveries.c.subject == subject)
    newest_first = tx.all(Delivery, statement.order_by(deliveries.c.created_at.desc()).limit(limit))
    return newest_first[::-1]


def redeliver(tx: Tx, account_id: int, delivery_id: str) -> Delivery:
    """Make a delivery due again. Progress is never sent again: it might follow the final event."""
    delivery = tx.first(
        Delivery,
        update(deliveries)
        .where(deliveries.c.id == delivery_id, deliveries.c.account_id == account_id)
        .where(deliveries.c.type != "job.progress")
        .values(status="pending", due_at=func.now(), trying_since=func.now(), failures=0)
        .returning(*DELIVERY_COLUMNS),
    )
    if delivery is None:
        raise NotFound("There is no such delivery to repeat.")
    return delivery


def tidy(tx: Tx) -> None:
    """Forget what was sent for jobs and batches that have been deleted."""
    tx.run(FORGET)
    snapshots.forget_unused(tx)
