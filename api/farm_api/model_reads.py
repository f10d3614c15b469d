"""Reads models as the API and the dashboard show them."""

from farm.server.db import Tx
from farm.server.models import registry, verdicts
from farm.spec.card import Model
from farm.spec.errors import NotFound, suggest
from farm.spec.model_config import ModelConfig
from farm.spec.verdicts import ModelDetails
from farm_api.context import caller, farm


def shown(tx: Tx, configs: list[ModelConfig]) -> list[Model]:
    default = registry.default_name(tx, farm().settings.default_model)
    return [
        Model(
            name=config.name,
            default=config.name == default,
            about=config.options.about,
            download_gb=config.options.download_gb,
            memory=config.options.memory,
            card=config.card,
        )
        for config in configs
    ]


def details_of(name: str) -> ModelDetails:
    with farm().db.read() as tx:
        configs = {config.name: config for config in registry.configs(tx, caller())}
        if name not in configs:
            raise NotFound(f"There is no model '{name[:100]}'. {suggest(name, configs)}")
        [model] = shown(tx, [configs[name]])
        return ModelDetails(**dict(model), verdicts=verdicts.of_model(tx, name))
