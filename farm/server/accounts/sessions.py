"""Tokens that stand for a key in a browser, so that the key itself is never kept there. Only hashes are stored."""

import secrets
from datetime import timedelta
from typing import Literal

from farm.server.accounts import keys
from farm.server.db import Tx

Kind = Literal["link", "cookie"]
LIFETIMES: dict[Kind, timedelta] = {"link": timedelta(hours=1), "cookie": timedelta(days=14)}
MATCH = "sha256 = %(digest)s AND kind = %(kind)s AND expires_at > now()"


def issue(tx: Tx, kind: Kind, key_id: str) -> str:
    token = secrets.token_urlsafe(24)
    tx.run(
        """DELETE FROM sessions WHERE sha256 IN
           (SELECT sha256 FROM sessions WHERE expires_at <= now() LIMIT 100 FOR UPDATE SKIP LOCKED)"""
    )
    tx.run(
        """INSERT INTO sessions (sha256, kind, key_id, expires_at)
           VALUES (%(digest)s, %(kind)s, %(key)s, now() + %(lifetime)s)""",
        digest=keys.digest(token),
        kind=kind,
        key=key_id,
        lifetime=LIFETIMES[kind],
    )
    return token


def resume(tx: Tx, cookie: str) -> keys.Caller | None:
    """A session ends with its key."""
    row = tx.first(f"SELECT key_id FROM sessions WHERE {MATCH}", digest=keys.digest(cookie), kind="cookie")
    return keys.caller_of(tx, row["key_id"]) if row else None


def spend(tx: Tx, kind: Kind, token: str) -> keys.Caller | None:
    """Whom the token stood for, until now. Of two who race for one link, one gets it."""
    row = tx.first(f"DELETE FROM sessions WHERE {MATCH} RETURNING key_id", digest=keys.digest(token), kind=kind)
    return keys.caller_of(tx, row["key_id"]) if row else None
