"""An account's limits and secrets."""

import base64
import secrets
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import bindparam, case, func, select, update
from sqlalchemy.dialects.postgresql import insert

from farm.server.db import Tx
from farm.server.db.schema import accounts
from farm.spec.admin import AccountLimits
from farm.spec.errors import Conflict, NotFound

WEBHOOK_SECRETS = select(
    accounts.c.webhook_secret.label("current"),
    case((accounts.c.old_webhook_secret_until > func.now(), accounts.c.old_webhook_secret)).label("previous"),
).where(accounts.c.id == bindparam("account_id"))


@dataclass(frozen=True, repr=False)
class WebhookSecrets:
    current: str
    previous: str | None


def _new_webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def no_such_account() -> NotFound:
    return NotFound("There is no such account. `farm accounts list` shows them, and `farm keys create NAME` makes one.")


def ensure(tx: Tx, name: str) -> int:
    """The id of the account with this name, which is made if it is new."""
    new = insert(accounts).values(name=name, link_secret=secrets.token_hex(32), webhook_secret=_new_webhook_secret())
    # DO NOTHING would return no row for an account that exists.
    either = new.on_conflict_do_update(index_elements=["name"], set_={"name": name}, where=~accounts.c.erasing)
    account_id = tx.first(int, either.returning(accounts.c.id))
    if account_id is None:
        raise Conflict("An account of that name is being erased. Wait until it has gone, or use another name.")
    return account_id


def set_limits(tx: Tx, name: str, limits: AccountLimits) -> AccountLimits:
    """Change the limits that are given, and return all of them. Only the budget can be taken away."""
    values = limits.model_dump(exclude_none=True)
    if "budget_gpu_seconds" in limits.model_fields_set:
        values["budget_gpu_seconds"] = limits.budget_gpu_seconds
    columns = [accounts.c[field] for field in AccountLimits.model_fields]
    change = update(accounts).where(accounts.c.name == name).values(name=name, **values)
    changed = tx.first(AccountLimits, change.returning(*columns))
    if changed is None:
        raise no_such_account()
    return changed


def webhook_secrets(tx: Tx, account_id: int) -> list[str]:
    """The current secret, then the one before it while that is still honoured."""
    found = tx.one(WebhookSecrets, WEBHOOK_SECRETS, account_id=account_id)
    return [found.current, found.previous] if found.previous else [found.current]


def rotate_webhook_secret(tx: Tx, account_id: int, grace_seconds: float) -> str:
    secret = _new_webhook_secret()
    tx.run(
        update(accounts)
        .where(accounts.c.id == account_id)
        .values(
            webhook_secret=secret,
            old_webhook_secret=accounts.c.webhook_secret,
            old_webhook_secret_until=func.now() + timedelta(seconds=grace_seconds),
        )
    )
    return secret
