"""The pages that show the models, and what verifying found of their speed-ups."""

from flask import Response

from farm.server.models import registry
from farm.spec.verdicts import latest
from farm_api.context import caller, farm
from farm_api.dashboard.layout import page, private
from farm_api.model_reads import details_of
from farm_api.params import ByName

routes = private("models")


@routes.get("/models")
def models_page() -> Response:
    with farm().db.read() as tx:
        return page("models.html", models=registry.configs(tx, caller()))


@routes.get("/models/<name>")
def model_page(name: str) -> Response:
    model = details_of(ByName(name=name).name)
    return page("model.html", model=model, verdicts=latest(model.verdicts))
