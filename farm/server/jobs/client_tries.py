"""Recognises a repeat from a client that numbers its tries, but sends no idempotency key.

Each call of such a client gets a key of the farm's making. A first try always begins a call. A later
try continues a recent call with the same content that has not yet had so many tries.
"""

from datetime import timedelta

from sqlalchemy import delete, func, insert, select, update

from farm.server.db import Tx
from farm.server.db.schema import client_tries
from farm.spec.values import new_id

MEMORY = timedelta(minutes=15)
"""From one try to the next. The `openai` package waits ten minutes for a reply."""


def key_for(tx: Tx, account_id: int, digest: str, retry_count: int) -> str:
    """The idempotency key of the call that this try belongs to."""
    if retry_count > 0 and (key := _continue_call(tx, account_id, digest, retry_count)):
        return key
    _forget_expired(tx)
    key = new_id("call")
    call = {"key": key, "account_id": account_id, "digest": digest, "retry_count": retry_count}
    tx.run(insert(client_tries).values(**call, expires_at=func.now() + MEMORY))
    return key


def _continue_call(tx: Tx, account_id: int, digest: str, retry_count: int) -> str | None:
    """Find the key of the call that a try repeats, and raise its count, so that no other call's repeat takes it."""
    likeliest = (
        select(client_tries.c.key)
        .where(client_tries.c.account_id == account_id, client_tries.c.digest == digest)
        .where(client_tries.c.retry_count < retry_count, client_tries.c.expires_at > func.now())
        .order_by(client_tries.c.retry_count.desc(), client_tries.c.expires_at.desc())
        .limit(1)
        .with_for_update(skip_locked=True)
    )
    return tx.first(
        str,
        update(client_tries)
        .where(client_tries.c.key == likeliest.scalar_subquery())
        .values(retry_count=retry_count, expires_at=func.now() + MEMORY)
        .returning(client_tries.c.key),
    )


def _forget_expired(tx: Tx) -> None:
    expired = select(client_tries.c.key).where(client_tries.c.expires_at <= func.now())
    tx.run(delete(client_tries).where(client_tries.c.key.in_(expired.limit(100).with_for_update(skip_locked=True))))
