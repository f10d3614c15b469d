"""/v1/loras"""

from flask import Response

from farm.server.models import loras
from farm.spec.values import Value
from farm.spec.weights import Lora, NewLora
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.params import ByName

routes = keyed("loras")
admin_routes = keyed("loras", admin=True)


class Loras(Value):
    data: list[Lora]


@routes.get("/loras", responses={200: Loras})
def list_loras() -> Response:
    """List the LoRAs that jobs may name"""
    with farm().db.read() as tx:
        return reply(Loras(data=loras.listed(tx, caller())))


@admin_routes.post("/loras", responses={201: Lora})
def add_lora(body: NewLora) -> Response:
    """Add or replace a LoRA, from pieces sent to /v1/weights (admin)"""
    return reply(loras.add(farm().db, farm().bucket, body), 201)


@admin_routes.delete("/loras/<name>", responses={204: None})
def remove_lora(path: ByName) -> Response:
    """Remove a LoRA. Jobs that were submitted with it keep it (admin)"""
    with farm().db.begin() as tx:
        loras.remove(tx, path.name)
    return Response(status=204)


@admin_routes.post("/loras/<name>/pin", responses={200: Lora})
def pin_lora(path: ByName) -> Response:
    """Have workers keep a LoRA once they have used it (admin)"""
    with farm().db.begin() as tx:
        return reply(loras.pin(tx, path.name, pinned=True))


@admin_routes.post("/loras/<name>/unpin", responses={200: Lora})
def unpin_lora(path: ByName) -> Response:
    """Let workers drop a LoRA that they haven't used lately (admin)"""
    with farm().db.begin() as tx:
        return reply(loras.pin(tx, path.name, pinned=False))
