"""Tokens that stand for a key in a browser, so that the key itself is never kept there. Only hashes are stored."""

import secrets
from datetime import timedelta
from typing import Literal

from sqlalchemy import and_, bindparam, delete, func, insert, select

from farm.server.accounts import keys
from farm.server.db import Tx
from farm.server.db.schema import sessions

Kind = Literal["link", "cookie"]
LIFETIMES: dict[Kind, timedelta] = {"link": timedelta(hours=1), "cookie": timedelta(days=14)}

MATCHES = and_(
    sessions.c.sha256 == bindparam("digest"),
    sessions.c.kind == bindparam("kind"),
    sessions.c.expires_at > func.now(),
)
FIND = select(sessions.c.key_id).where(MATCHES)
SPEND = delete(sessions).where(MATCHES).returning(sessions.c.key_id)


def issue(tx: Tx, kind: Kind, key_id: str) -> str:
    _forget_expired(tx)
    token = secrets.token_urlsafe(24)
    expires_at = func.now() + LIFETIMES[kind]
    tx.run(insert(sessions).values(sha256=keys.digest(token), kind=kind, key_id=key_id, expires_at=expires_at))
    return token


def resume(tx: Tx, cookie: str) -> keys.Caller | None:
    """Whom a cookie stands for. A session ends with its key."""
    key_id = tx.first(str, FIND, digest=keys.digest(cookie), kind="cookie")
    return keys.caller_of(tx, key_id) if key_id else None


def spend(tx: Tx, kind: Kind, token: str) -> keys.Caller | None:
    """Delete a token, and return whom it stood for. Of two who race for one link, one gets it."""
    key_id = tx.first(str, SPEND, digest=keys.digest(token), kind=kind)
    return keys.caller_of(tx, key_id) if key_id else None


def _forget_expired(tx: Tx) -> None:
    expired = select(sessions.c.sha256).where(sessions.c.expires_at <= func.now())
    tx.run(delete(sessions).where(sessions.c.sha256.in_(expired.limit(100).with_for_update(skip_locked=True))))
