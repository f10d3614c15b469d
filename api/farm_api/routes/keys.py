"""/v1/keys and /v1/accounts"""

from flask import Response

from farm.server.accounts import accounts, keys
from farm.server.accounts.callers import outlast_memory
from farm.spec.admin import AccountLimits, IssuedKey, Key, NewKey, Rotation
from farm.spec.values import Value
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.params import ById, ByName

routes, admin_routes = keyed("keys"), keyed("keys", admin=True)


class Keys(Value):
    data: list[Key]


@admin_routes.post("/keys", responses={201: IssuedKey})
def create_key(body: NewKey) -> Response:
    """Make a key for an account, new or not. It is shown this once (admin)"""
    with farm().db.begin() as tx:
        return reply(keys.issue(tx, body.name, body.admin), 201)


@routes.get("/keys", responses={200: Keys})
def list_keys() -> Response:
    """List your account's keys; for an admin, everyone's"""
    with farm().db.read() as tx:
        return reply(Keys(data=keys.visible_to(tx, caller())))


@routes.post("/keys/<id>/rotate", responses={201: IssuedKey})
def rotate_key(path: ById, body: Rotation) -> Response:
    """Replace a key. Jobs belong to the account, so none is lost"""
    with farm().db.begin() as tx:
        issued = keys.rotate(tx, caller(), path.id, body.grace_seconds)
    outlast_memory()
    return reply(issued, 201)


@routes.delete("/keys/<id>", responses={200: Key})
def revoke_key(path: ById) -> Response:
    """Revoke a key at once"""
    with farm().db.begin() as tx:
        revoked = keys.revoke(tx, caller(), path.id)
    outlast_memory()
    return reply(revoked)


@admin_routes.patch("/accounts/<name>", responses={200: AccountLimits})
def set_limits(path: ByName, body: AccountLimits) -> Response:
    """Change an account's limits (admin)"""
    with farm().db.begin() as tx:
        limits = accounts.set_limits(tx, path.name, body)
    outlast_memory()
    return reply(limits)
