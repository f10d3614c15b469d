"""Erasing an account, in steps that any process can take up. Its objects go at the keeper's next sweeps."""

import time

from sqlalchemy import delete, exists, select, update

from farm.server.accounts import restrictions
from farm.server.accounts.accounts import no_such_account
from farm.server.db import ByIndex, Database, Tx, schema
from farm.server.db.schema import accounts, batch_webhooks, deliveries, delivery_parts, jobs, keys
from farm.server.fleet import usage
from farm.server.jobs.job_row import CHANNEL
from farm.spec.errors import Conflict

PAGE_JOBS = 500
WORK_SECONDS = 10
"""How long one call of `work_on` goes on."""
PAUSE_SECONDS = 0.02
"""Between two steps, since a step may have found only locked rows."""
STATUSES = ("running", "queued", "succeeded", "failed", "canceled")
"""In the order of deletion, which frees the GPUs first."""
LOCK_PAGE = ByIndex(f"""
SELECT id FROM jobs WHERE account_id = %(account)s AND status = %(status)s
ORDER BY seq DESC LIMIT {PAGE_JOBS} FOR UPDATE SKIP LOCKED""")
DELETE_JOBS = ByIndex(f"""
WITH events AS (DELETE FROM deliveries WHERE job_id = ANY(%(ids)s)),
     snapshots AS (DELETE FROM delivery_parts WHERE job_id = ANY(%(ids)s))
DELETE FROM jobs WHERE id = ANY(%(ids)s) RETURNING pg_notify('{CHANNEL}', id)""")
OWNED_TABLES = [
    table
    for table in reversed(schema.metadata.sorted_tables)
    if any(key.column is accounts.c.id for key in table.foreign_keys)
]
"""Every table that refers to an account, so that a new one can't be forgotten here."""


def begin(db: Database, name: str, asked_by: int) -> int:
    """End the account's keys and webhooks, and mark it for erasing. Returns its id."""
    with db.begin(long=True) as tx:
        mark = update(accounts).where(accounts.c.name == name).values(erasing=True)
        account_id = tx.first(int, mark.returning(accounts.c.id))
        if account_id is None:
            raise no_such_account()
        if account_id == asked_by:
            raise Conflict("An account can't erase itself. Use an admin key of another account.")
        tx.run(delete(keys).where(keys.c.account_id == account_id))
        _delete_webhooks(tx, account_id)
    return account_id


def pending(tx: Tx) -> list[int]:
    """The accounts that are marked."""
    return tx.all(int, select(accounts.c.id).where(accounts.c.erasing))


def work_on(db: Database, account_id: int) -> bool:
    """Go on erasing a marked account for a few seconds. Returns whether it is gone."""
    deadline = time.monotonic() + WORK_SECONDS
    while not _advance(db, account_id):
        if time.monotonic() > deadline:
            return False
        time.sleep(PAUSE_SECONDS)
    return True


def _advance(db: Database, account_id: int) -> bool:
    """Delete a page of the account's jobs or, once it has none, all the rest. Returns whether it is gone."""
    with db.begin() as tx:
        if not tx.try_lock(f"erase {account_id}") or _delete_some_jobs(tx, account_id):
            return False
    with db.begin(long=True) as tx:
        return _delete_the_rest(tx, account_id)


def _delete_some_jobs(tx: Tx, account_id: int) -> bool:
    """Delete a page of jobs, and return whether there was one. A worker that holds one finds its lease gone."""
    for status in STATUSES:
        if job_ids := tx.all(str, LOCK_PAGE, account=account_id, status=status):
            tx.run(DELETE_JOBS, ids=job_ids)
            return True
    return False


def _delete_the_rest(tx: Tx, account_id: int) -> bool:
    # This waits for requests that were let in before its keys ended, and keeps any later one from adding a row.
    tx.all(int, select(accounts.c.id).where(accounts.c.id == account_id).with_for_update())
    if tx.one(bool, select(exists().where(jobs.c.account_id == account_id))):
        return False
    _delete_webhooks(tx, account_id)
    for table in OWNED_TABLES:
        tx.run(delete(table).where(table.c.account_id == account_id))
    usage.forget_account(tx, account_id)
    restrictions.forget_account(tx, account_id)
    tx.run(delete(accounts).where(accounts.c.id == account_id))
    return True


def _delete_webhooks(tx: Tx, account_id: int) -> None:
    """Delete the account's deliveries and batch webhooks, those of jobs that were deleted earlier too."""
    subjects = select(deliveries.c.subject).where(deliveries.c.account_id == account_id)
    tx.run(delete(delivery_parts).where(delivery_parts.c.subject.in_(subjects)))
    tx.run(delete(deliveries).where(deliveries.c.account_id == account_id))
    tx.run(delete(batch_webhooks).where(batch_webhooks.c.account_id == account_id))
