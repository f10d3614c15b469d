"""An account's limits and secrets."""

import base64
import secrets

from farm.server.db import Tx
from farm.spec.admin import AccountLimits
from farm.spec.errors import NotFound


def _new_webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def ensure(tx: Tx, name: str) -> int:
    row = tx.one(
        """INSERT INTO accounts (name, link_secret, webhook_secret) VALUES (%(name)s, %(link)s, %(webhook)s)
           ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id""",
        name=name,
        link=secrets.token_hex(32),
        webhook=_new_webhook_secret(),
    )
    return int(row["id"])


def set_limits(tx: Tx, name: str, limits: AccountLimits) -> AccountLimits:
    row = tx.first(
        """UPDATE accounts SET max_priority = coalesce(%(max_priority)s, max_priority),
                               max_queued = coalesce(%(max_queued)s, max_queued),
                               max_running = coalesce(%(max_running)s, max_running),
                               requests_per_second = coalesce(%(requests_per_second)s, requests_per_second)
           WHERE name = %(name)s RETURNING max_priority, max_queued, max_running, requests_per_second""",
        name=name,
        **limits.model_dump(),
    )
    if row is None:
        raise NotFound("There is no such account. `farm keys create NAME` makes one.")
    return AccountLimits(**row)


def webhook_secrets(tx: Tx, account_id: int) -> list[str]:
    """The current secret, then the one before it while that is still honoured."""
    row = tx.one(
        """SELECT webhook_secret, CASE WHEN old_webhook_secret_until > now() THEN old_webhook_secret END AS old
           FROM accounts WHERE id = %(id)s""",
        id=account_id,
    )
    return [secret for secret in row.values() if secret]


def rotate_webhook_secret(tx: Tx, account_id: int, grace_seconds: float) -> str:
    secret = _new_webhook_secret()
    tx.run(
        """UPDATE accounts SET webhook_secret = %(secret)s, old_webhook_secret = webhook_secret,
                               old_webhook_secret_until = now() + make_interval(secs => %(grace)s)
           WHERE id = %(id)s""",
        id=account_id,
        secret=secret,
        grace=grace_seconds,
    )
    return secret
