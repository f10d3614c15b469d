"""/v1/accounts and /v1/restrictions"""

from flask import Response
from pydantic import BaseModel

from farm.server.accounts import accounts, restrictions
from farm.server.accounts.callers import wait_out_caches
from farm.server.jobs import account_list, erasure
from farm.spec.admin import Account, AccountLimits, Allowed, Restricted, Restriction
from farm.spec.values import Name, Value
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.paging import in_pages
from farm_api.params import ByName
from farm_api.replies import json_listing, streamed

routes = keyed("accounts", admin=True)


class Accounts(Value):
    data: list[Account]


class Restrictions(Value):
    data: list[Restriction]


class ByKindAndName(BaseModel):
    kind: Restricted
    name: Name


@routes.get("/accounts", responses={200: Accounts})
def list_accounts() -> Response:
    """List the accounts, with their limits and this month's spending (admin)"""
    return streamed(json_listing("data", in_pages(account_list.page)))


@routes.get("/accounts/<path:name>", responses={200: Account})
def get_account(path: ByName) -> Response:
    """Read an account (admin)"""
    with farm().db.read() as tx:
        return reply(account_list.get(tx, path.name))


@routes.patch("/accounts/<path:name>", responses={200: AccountLimits})
def set_limits(path: ByName, body: AccountLimits) -> Response:
    """Change an account's limits (admin)"""
    with farm().db.begin() as tx:
        limits = accounts.set_limits(tx, path.name, body)
    wait_out_caches()
    # 0.2.0's client refuses a field that it doesn't know, so only a caller that names the budget is told it.
    unasked = {"budget_gpu_seconds"} - body.model_fields_set
    return reply(limits.model_dump(exclude=unasked))


@routes.delete("/accounts/<path:name>", responses={204: None, 202: None})
def erase_account(path: ByName) -> Response:
    """Erase an account and all that it stored. After a 202, the keeper erases the rest (admin)"""
    context = farm()
    account_id = erasure.begin(context.db, path.name, asked_by=caller().account_id)
    wait_out_caches()
    is_gone = erasure.work_on(context.db, account_id)
    context.bus.recheck_leases()
    return Response(status=204 if is_gone else 202)


@routes.get("/restrictions", responses={200: Restrictions})
def list_restrictions() -> Response:
    """List the models and LoRAs that are private, and to whom (admin)"""
    with farm().db.read() as tx:
        return reply(Restrictions(data=restrictions.listed(tx)))


@routes.put("/restrictions/<kind>/<name>", responses={200: Restriction})
def restrict(path: ByKindAndName, body: Allowed) -> Response:
    """Make a model or a LoRA private to some accounts. It need not have been added yet (admin)"""
    with farm().db.begin() as tx:
        return reply(restrictions.restrict(tx, path.kind, path.name, body.accounts))


@routes.delete("/restrictions/<kind>/<name>", responses={204: None})
def lift_restriction(path: ByKindAndName) -> Response:
    """Let every account use a model or a LoRA (admin)"""
    with farm().db.begin() as tx:
        restrictions.lift(tx, path.kind, path.name)
    return Response(status=204)
