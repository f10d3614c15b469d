"""What a worker loads and drops when it has nothing to render."""

from collections.abc import Sequence

import structlog

from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.scheduler.catalogue import Catalogue

log = structlog.get_logger()


def preload(engine: EngineClient, catalogue: Catalogue, wanted: Sequence[str]) -> None:
    """Load the first of these that the worker takes."""
    if wanted[0] not in catalogue.configs:
        log.warning("not_preloading", cause=f"There is no model '{wanted[0]}'.")
    for model in wanted:
        if catalogue.takes(model):
            engine.load(catalogue.configs[model], preempting=False)
            return


def update_models(engine: EngineClient, catalogue: Catalogue) -> None:
    """Load a model whose download has ended or whose version has changed, and drop those of no more use."""
    for config in engine.fetched():
        if catalogue.knows(config.name, config.version) and catalogue.takes(config.name):
            engine.load(config, preempting=False)
            return
    for name, loaded in engine.models.by_name().items():
        if catalogue.knows(name, loaded.config.version):
            continue
        if not (catalogue.takes(name) and engine.models.places[name] == "device"):
            engine.unload(name)
        elif not engine.is_fetching(catalogue.configs[name]):
            engine.load(catalogue.configs[name], preempting=False)
            return
