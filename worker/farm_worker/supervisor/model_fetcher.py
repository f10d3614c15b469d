"""Brings models' files to this machine, each on a thread of its own, so that the engine goes on meanwhile."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from farm.host import needs
from farm.server.services import Services
from farm.spec.errors import TooLarge
from farm.spec.model_config import ModelConfig
from farm_worker import blame
from farm_worker.protocol import Downloading, Load, LoadFailed
from farm_worker.runners.sources.fetch import fetch
from farm_worker.supervisor.weights import fetch_weights

KEPT_SECONDS = 600
"""Files that no load has asked for by then may have changed, and are looked at afresh."""


@dataclass(frozen=True)
class Fetched:
    load: Load
    at: float


class ModelFetcher:
    def __init__(self, services: Services, deliver: Callable[[Fetched | Downloading | LoadFailed], None]) -> None:
        self._services = services
        self._deliver = deliver
        self._under_way: dict[str, ModelConfig] = {}
        self._fetched: dict[str, Fetched] = {}

    def names(self) -> list[str]:
        """The models whose files must stay on the disk."""
        return [*self._under_way, *(config.name for config in self.ready())]

    def ready(self) -> list[ModelConfig]:
        return [fetched.load.config for fetched in self._fetched.values() if _is_fresh(fetched)]

    def under_way(self) -> list[str]:
        return list(self._under_way)

    def is_fetching(self, config: ModelConfig) -> bool:
        return _is_same_version(self._under_way.get(config.name), config)

    def has(self, config: ModelConfig) -> bool:
        fetched = self._fetched.get(config.name)
        return fetched is not None and _is_fresh(fetched) and _is_same_version(fetched.load.config, config)

    def start(self, config: ModelConfig, gpu_bytes: int) -> None:
        if not (self.has(config) or self.is_fetching(config)):
            self._under_way[config.name] = config
            threading.Thread(target=self._fetch, args=(config, gpu_bytes), name="model-fetch", daemon=True).start()

    def take(self, config: ModelConfig) -> Load:
        return self._fetched.pop(config.name).load

    def on_fetched(self, fetched: Fetched) -> None:
        config = fetched.load.config
        if self.is_fetching(config):
            del self._under_way[config.name]
            self._fetched[config.name] = fetched

    def on_failure(self, config: ModelConfig) -> None:
        if self.is_fetching(config):
            del self._under_way[config.name]

    def _fetch(self, config: ModelConfig, gpu_bytes: int) -> None:
        def on_progress(progress: Downloading) -> None:
            """Stop a download as soon as its size shows that the model can't be held."""
            weights = needs.Weights.least(config.options, progress.total_bytes)
            if shortage := needs.find_shortage(weights, gpu_bytes):
                raise TooLarge(shortage)
            self._deliver(progress)

        def is_abandoned() -> bool:
            return not self.is_fetching(config)

        try:
            local = fetch_weights.fetch_model(self._services, config)
            snapshot = fetch(config, local, on_progress, is_abandoned)
            load = Load(config, snapshot)
        except Exception as error:  # noqa: BLE001 - the task boundary
            if not is_abandoned():  # or else a newer version has taken its place, and the model is in no trouble
                self._deliver(LoadFailed(config, blame.describe(error), lasting=blame.is_lasting(error)))
        else:
            self._deliver(Fetched(load, time.monotonic()))


def _is_fresh(fetched: Fetched) -> bool:
    return time.monotonic() - fetched.at < KEPT_SECONDS


def _is_same_version(one: ModelConfig | None, other: ModelConfig) -> bool:
    return one is not None and one.version == other.version
