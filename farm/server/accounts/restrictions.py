"""Models and LoRAs that only some accounts may use. To the others, they don't exist.

A restriction goes with the name. So it can be made before the model is added, and it outlasts a replacement.
"""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, all_, any_, bindparam, delete, exists, func, select, update
from sqlalchemy.dialects.postgresql import insert

from farm.server.accounts.keys import Caller
from farm.server.db import Tx
from farm.server.db.schema import accounts, restrictions
from farm.spec.admin import Restricted, Restriction
from farm.spec.errors import NotFound

VIEWER = bindparam("viewer", type_=BigInteger)
ACCOUNT_NAMES = (
    select(accounts.c.name)
    .where(accounts.c.id == any_(restrictions.c.account_ids))
    .order_by(accounts.c.name)
    .scalar_subquery()
)
LISTED = select(restrictions.c.kind, restrictions.c.name, func.array(ACCOUNT_NAMES).label("accounts"))


def is_visible(kind: Restricted, name: ColumnElement[Any]) -> ColumnElement[bool]:
    """A condition on a model's or a LoRA's row. Its statement takes `viewer=viewer_of(caller)`."""
    applies = (restrictions.c.kind == kind) & (restrictions.c.name == name)
    return VIEWER.is_(None) | ~exists().where(applies, all_(restrictions.c.account_ids) != VIEWER)


def viewer_of(caller: Caller | None) -> int | None:
    """The account to hide things from. None for an admin, and for the farm itself, from whom nothing is hidden."""
    if caller is None or caller.admin:
        return None
    return caller.account_id


def listed(tx: Tx) -> list[Restriction]:
    return tx.all(Restriction, LISTED.order_by(restrictions.c.kind, restrictions.c.name))


def restrict(tx: Tx, kind: Restricted, name: str, account_names: list[str]) -> Restriction:
    """Let only these accounts use it, in place of any that could before."""
    named = select(accounts.c.name, accounts.c.id).where(accounts.c.name.in_(account_names))
    ids = {row["name"]: row["id"] for row in tx.all(dict, named)}
    if unknown := set(account_names) - ids.keys():
        raise NotFound(f"There is no account '{min(unknown)}'. `farm keys create NAME` makes one.", "accounts")
    allowed = {"account_ids": list(ids.values())}
    new = insert(restrictions).values(kind=kind, name=name, **allowed)
    tx.run(new.on_conflict_do_update(index_elements=["kind", "name"], set_=allowed))
    return tx.one(Restriction, LISTED.where(restrictions.c.kind == kind, restrictions.c.name == name))


def lift(tx: Tx, kind: Restricted, name: str) -> None:
    """Let every account use it."""
    if not tx.run(delete(restrictions).where(restrictions.c.kind == kind, restrictions.c.name == name)):
        raise NotFound(f"No {kind} of that name is restricted.")


def forget_account(tx: Tx, account_id: int) -> None:
    """Take an account off every list. What was private to it alone stays private, to admins."""
    others = func.array_remove(restrictions.c.account_ids, account_id)
    tx.run(update(restrictions).where(any_(restrictions.c.account_ids) == account_id).values(account_ids=others))
