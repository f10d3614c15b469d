"""API keys. Only a hash is stored; a fast one is enough, since a key is random and long."""

import hashlib
import secrets
from dataclasses import dataclass, field

from farm.server.accounts import accounts
from farm.server.db import Tx
from farm.spec.admin import AccountLimits, IssuedKey, Key
from farm.spec.errors import Conflict, NotFound
from farm.spec.limits import PRIORITY
from farm.spec.values import new_id

KEYS = """SELECT k.id, a.name, k.admin, k.hint, k.created_at, k.revoked_at
          FROM keys k JOIN accounts a ON a.id = k.account_id"""
LIVE = "(k.revoked_at IS NULL OR k.revoked_at > now())"


@dataclass(frozen=True)
class Caller:
    key_id: str
    account_id: int
    admin: bool
    max_priority: int
    max_queued: int
    requests_per_second: int
    link_secret: str = field(repr=False)


def new_secret() -> str:
    return f"farm_{secrets.token_hex(24)}"


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def authenticate(tx: Tx, secret: str) -> Caller | None:
    return _caller(tx, "sha256", digest(secret))


def caller_of(tx: Tx, key_id: str) -> Caller | None:
    return _caller(tx, "id", key_id)


def _caller(tx: Tx, column: str, value: str) -> Caller | None:
    row = tx.first(
        f"""SELECT k.id AS key_id, k.account_id, k.admin, a.max_priority, a.max_queued, a.requests_per_second,
                   a.link_secret
            FROM keys k JOIN accounts a ON a.id = k.account_id WHERE k.{column} = %(value)s AND {LIVE}""",
        value=value,
    )
    return Caller(**row) if row else None


def issue(tx: Tx, account: str, admin: bool, secret: str | None = None) -> IssuedKey:
    key_id, secret = new_id("key"), secret or new_secret()
    tx.run(
        """INSERT INTO keys (id, account_id, sha256, hint, admin)
           VALUES (%(id)s, %(account)s, %(digest)s, %(hint)s, %(admin)s)""",
        id=key_id,
        account=accounts.ensure(tx, account),
        digest=digest(secret),
        hint=secret[-4:],
        admin=admin,
    )
    return IssuedKey(**tx.one(f"{KEYS} WHERE k.id = %(id)s", id=key_id), key=secret)


def ensure_admin(tx: Tx, secret: str | None) -> str | None:
    """Register the given admin key. With none given, make one if the farm has none, and return it."""
    if secret is None and tx.first(f"SELECT 1 AS found FROM keys k WHERE admin AND {LIVE}"):
        return None
    if secret and tx.first("SELECT 1 AS found FROM keys WHERE sha256 = %(digest)s", digest=digest(secret)):
        return None
    issued = issue(tx, "admin", True, secret)
    accounts.set_limits(tx, "admin", AccountLimits(max_priority=PRIORITY))
    return None if secret else issued.key


def visible_to(tx: Tx, caller: Caller) -> list[Key]:
    rows = tx.all(f"{KEYS} WHERE %(admin)s OR a.id = %(account_id)s ORDER BY k.created_at", **vars(caller))
    return [Key(**row) for row in rows]


def revoke(tx: Tx, caller: Caller, key_id: str, grace_seconds: float = 0) -> Key:
    """An admin may revoke any key; anyone else, the ordinary keys of their own account."""
    if not tx.run(
        """UPDATE keys SET revoked_at = least(revoked_at, now() + make_interval(secs => %(grace)s))
           WHERE id = %(id)s AND (%(admin)s OR (account_id = %(account_id)s AND NOT admin))""",
        id=key_id,
        grace=grace_seconds,
        **vars(caller),
    ):
        raise NotFound("There is no such key.")
    return Key(**tx.one(f"{KEYS} WHERE k.id = %(id)s", id=key_id))


def rotate(tx: Tx, caller: Caller, key_id: str, grace_seconds: float) -> IssuedKey:
    # A key on its way out may have leaked, and must not be able to mint its own successor.
    if tx.one("SELECT revoked_at FROM keys WHERE id = %(key_id)s FOR UPDATE", **vars(caller))["revoked_at"]:
        raise Conflict("The key that you are using has been rotated already. Use its replacement.")
    old = revoke(tx, caller, key_id, grace_seconds)
    return issue(tx, old.name, old.admin)
