"""/v1/models"""

from flask import Response

from farm.server.models import registry
from farm.spec.card import Model, NewModel
from farm.spec.values import Value
from farm.spec.verdicts import ModelDetails
from farm.spec.weights import Reload, UploadedModel
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.model_reads import details_of, shown
from farm_api.params import ByName

routes = keyed("models")
admin_routes = keyed("models", admin=True)


class Models(Value):
    data: list[Model]


@routes.get("/models", responses={200: Models})
def list_models() -> Response:
    """List the models. One has a card once a worker has loaded it"""
    with farm().db.read() as tx:
        return reply(Models(data=shown(tx, registry.configs(tx, caller()))))


@routes.get("/models/<name>", responses={200: ModelDetails})
def get_model(path: ByName) -> Response:
    """Get a model, with what workers found when they verified its speed-ups"""
    return reply(details_of(path.name))


@admin_routes.post("/models", responses={201: Model})
def add_model(body: NewModel) -> Response:
    """Add a model, or replace one (admin)"""
    with farm().db.begin() as tx:
        registry.add(tx, body)
        return reply(shown(tx, [registry.get(tx, body.name)])[0], 201)


@admin_routes.post("/models/uploaded", responses={201: Model})
def add_uploaded_model(body: UploadedModel) -> Response:
    """Add or replace a model, from pieces sent to /v1/weights (admin)"""
    config = registry.add_uploaded(farm().db, farm().bucket, body)
    with farm().db.begin() as tx:
        return reply(shown(tx, [config])[0], 201)


@admin_routes.post("/models/<name>/reload", responses={200: Model})
def reload_model(path: ByName, body: Reload) -> Response:
    """Have workers load a model afresh, once its running jobs have ended (admin)"""
    with farm().db.begin() as tx:
        return reply(shown(tx, [registry.reload(tx, path.name, body.revision)])[0])


@admin_routes.delete("/models/<name>", responses={204: None})
def remove_model(path: ByName) -> Response:
    """Remove a model that has no unfinished jobs (admin)"""
    with farm().db.begin() as tx:
        registry.remove(tx, path.name, farm().settings.default_model)
    return Response(status=204)
