"""/v1/invites"""

from flask import Response

from farm.server.fleet import invites
from farm.spec.fleet import Invite, IssuedInvite, NewInvite
from farm.spec.values import Value
from farm_api.auth import keyed
from farm_api.context import farm, reply
from farm_api.params import ById

routes = keyed("invites", admin=True)


class Invites(Value):
    data: list[Invite]


@routes.post("/invites", responses={201: IssuedInvite})
def create_invite(body: NewInvite) -> Response:
    """Make the env file with which another machine joins as a worker. It is shown this once (admin)"""
    return reply(invites.issue(farm(), body), 201)


@routes.get("/invites", responses={200: Invites})
def list_invites() -> Response:
    """List the invites (admin)"""
    with farm().db.read() as tx:
        return reply(Invites(data=invites.listed(tx)))


@routes.delete("/invites/<id>", responses={204: None})
def revoke_invite(path: ById) -> Response:
    """Revoke an invite, and cut its workers off (admin)"""
    invites.revoke(farm(), path.id)
    return Response(status=204)
