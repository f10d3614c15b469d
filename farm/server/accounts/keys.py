"""API keys. Only a hash is stored; a fast one is enough, since a key is random and long."""

import hashlib
import secrets
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, bindparam, exists, func, insert, or_, select, tuple_, update

from farm.server.accounts import accounts
from farm.server.db import Tx, schema
from farm.server.db.schema import keys
from farm.spec.admin import AccountLimits, IssuedKey, Key
from farm.spec.errors import Conflict, NotFound
from farm.spec.limits import PRIORITY
from farm.spec.values import new_id

HINT_CHARACTERS = 4
LIVE = or_(keys.c.revoked_at.is_(None), keys.c.revoked_at > func.now())

KEYS = select(
    keys.c.id, schema.accounts.c.name, keys.c.admin, keys.c.hint, keys.c.created_at, keys.c.revoked_at
).join_from(keys, schema.accounts)

ACCOUNT_COLUMNS = (
    schema.accounts.c.id.label("account_id"),
    schema.accounts.c.max_priority,
    schema.accounts.c.max_queued,
    schema.accounts.c.requests_per_second,
    schema.accounts.c.budget_gpu_seconds.is_not(None).label("has_budget"),
    schema.accounts.c.link_secret,
)
CALLERS = select(keys.c.id.label("key_id"), keys.c.admin, *ACCOUNT_COLUMNS).join_from(keys, schema.accounts).where(LIVE)
CALLER_BY_DIGEST = CALLERS.where(keys.c.sha256 == bindparam("digest"))
CALLER_BY_KEY_ID = CALLERS.where(keys.c.id == bindparam("key_id"))


@dataclass(frozen=True)
class Caller:
    """A live key, with its account's limits."""

    key_id: str
    account_id: int
    admin: bool
    max_priority: int
    max_queued: int
    requests_per_second: int
    has_budget: bool
    link_secret: str = field(repr=False)


def new_secret() -> str:
    return f"farm_{secrets.token_hex(24)}"


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def authenticate(tx: Tx, secret: str) -> Caller | None:
    return tx.first(Caller, CALLER_BY_DIGEST, digest=digest(secret))


def caller_of(tx: Tx, key_id: str) -> Caller | None:
    return tx.first(Caller, CALLER_BY_KEY_ID, key_id=key_id)


def acting_for(tx: Tx, admin: Caller, name: str) -> Caller:
    """An admin as another account, with that account's limits and no more rights than it has."""
    named = select(*ACCOUNT_COLUMNS).where(schema.accounts.c.name == name, ~schema.accounts.c.erasing)
    account = tx.first(dict, named)
    if account is None:
        raise accounts.no_such_account()
    return Caller(key_id=admin.key_id, admin=False, **account)


def issue(tx: Tx, account: str, *, admin: bool, secret: str | None = None) -> IssuedKey:
    """Make a key for the account of this name, which may be new."""
    key_id = new_id("key")
    secret = secret or new_secret()
    account_id = accounts.ensure(tx, account)
    hint = secret[-HINT_CHARACTERS:]
    tx.run(insert(keys).values(id=key_id, account_id=account_id, sha256=digest(secret), hint=hint, admin=admin))
    return IssuedKey(**dict(_get(tx, key_id)), key=secret)


def ensure_admin(tx: Tx, secret: str | None) -> str | None:
    """Register the given admin key. With none given, make one if the farm has none, and return it."""
    if secret is None and _any_key(tx, keys.c.admin, LIVE):
        return None
    if secret and _any_key(tx, keys.c.sha256 == digest(secret)):
        return None
    issued = issue(tx, "admin", admin=True, secret=secret)
    accounts.set_limits(tx, "admin", AccountLimits(max_priority=PRIORITY))
    return None if secret else issued.key


def visible_to(tx: Tx, caller: Caller, after: Key | None, limit: int) -> list[Key]:
    """A page of the account's keys, oldest first; for an admin, of everyone's."""
    order = (keys.c.created_at, keys.c.id)
    statement = KEYS.order_by(*order).limit(limit)
    if not caller.admin:
        statement = statement.where(keys.c.account_id == caller.account_id)
    if after:
        statement = statement.where(tuple_(*order) > (after.created_at, after.id))
    return tx.all(Key, statement)


def revoke(tx: Tx, caller: Caller, key_id: str, grace_seconds: float = 0) -> Key:
    """End a key. An admin may end any; anyone else, the ordinary keys of their own account."""
    revoked_at = func.least(keys.c.revoked_at, func.now() + timedelta(seconds=grace_seconds))
    statement = update(keys).where(keys.c.id == key_id).values(revoked_at=revoked_at)
    if not caller.admin:
        statement = statement.where(keys.c.account_id == caller.account_id, ~keys.c.admin)
    if not tx.run(statement):
        raise NotFound("There is no such key.")
    return _get(tx, key_id)


def rotate(tx: Tx, caller: Caller, key_id: str, grace_seconds: float) -> IssuedKey:
    """Replace a key with a new one."""
    # A key on its way out may have leaked, and must not be able to mint its own successor.
    if tx.first(datetime, select(keys.c.revoked_at).where(keys.c.id == caller.key_id).with_for_update()):
        raise Conflict("The key that you are using has been rotated already. Use its replacement.")
    old = revoke(tx, caller, key_id, grace_seconds)
    return issue(tx, old.name, admin=old.admin)


def _get(tx: Tx, key_id: str) -> Key:
    return tx.one(Key, KEYS.where(keys.c.id == key_id))


def _any_key(tx: Tx, *conditions: ColumnElement[bool]) -> bool:
    return tx.one(bool, select(exists().where(*conditions)))
