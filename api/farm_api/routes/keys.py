"""/v1/keys"""

from flask import Response

from farm.server.accounts import keys
from farm.server.accounts.callers import wait_out_caches
from farm.server.db import Tx
from farm.spec.admin import IssuedKey, Key, NewKey, Rotation
from farm.spec.values import Value
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.paging import in_pages
from farm_api.params import ById
from farm_api.replies import json_listing, streamed

routes = keyed("keys")
admin_routes = keyed("keys", admin=True)


class Keys(Value):
    data: list[Key]


@admin_routes.post("/keys", responses={201: IssuedKey})
def create_key(body: NewKey) -> Response:
    """Make a key for an account, new or not. It is shown this once (admin)"""
    with farm().db.begin() as tx:
        return reply(keys.issue(tx, body.name, admin=body.admin), 201)


@routes.get("/keys", responses={200: Keys})
def list_keys() -> Response:
    """List your account's keys; for an admin, everyone's"""

    def read_page(tx: Tx, last: Key | None, limit: int) -> list[Key]:
        return keys.visible_to(tx, caller(), last, limit)

    return streamed(json_listing("data", in_pages(read_page)))


@routes.post("/keys/<id>/rotate", responses={201: IssuedKey})
def rotate_key(path: ById, body: Rotation) -> Response:
    """Replace a key. Jobs belong to the account, so none is lost"""
    with farm().db.begin() as tx:
        issued = keys.rotate(tx, caller(), path.id, body.grace_seconds)
    wait_out_caches()
    return reply(issued, 201)


@routes.delete("/keys/<id>", responses={200: Key})
def revoke_key(path: ById) -> Response:
    """Revoke a key at once"""
    with farm().db.begin() as tx:
        revoked = keys.revoke(tx, caller(), path.id)
    wait_out_caches()
    return reply(revoked)
