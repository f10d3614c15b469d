"""The supervisor's record of the models that its engine holds, and of what it costs to get one onto the device."""

import time
from typing import Literal

from farm.spec.admin import HeldModel
from farm.spec.model_config import ModelConfig
from farm_worker.protocol import Holding, Loaded

USUAL_LOAD_SECONDS = 30
LEAST_COST = 0.05
"""Only a model that is on the device costs nothing."""
MOVE_MB_PER_SECOND = 5000
"""Between the host and the device, with another model going the other way; until it has been timed."""


class HeldModels:
    def __init__(self) -> None:
        self.places: dict[str, Literal["device", "host"]] = {}
        self.memory_mb = 0
        """In use on the device."""
        self.switched_at = time.monotonic()
        """When a model last came onto the device."""
        self._loaded: dict[str, Loaded] = {}
        """Also of models that have since been dropped, for their load times."""
        self._move_seconds: dict[str, float] = {}

    def by_name(self) -> dict[str, Loaded]:
        return {name: loaded for name, loaded in self._loaded.items() if name in self.places}

    def on_device(self) -> list[str]:
        return [name for name in self.by_name() if self.places[name] == "device"]

    def for_status(self) -> dict[str, HeldModel]:
        """The models as the worker's row shows them. The heartbeat's thread calls this."""
        places = self.places  # the main thread may replace it meanwhile
        return {
            name: HeldModel(place=places[name], load_seconds=round(loaded.seconds, 3), memory_mb=loaded.memory_mb)
            for name, loaded in list(self._loaded.items())
            if name in places
        }

    def holds(self, config: ModelConfig) -> bool:
        """Whether the engine has that version, on the device or in host memory."""
        loaded = self.by_name().get(config.name)
        return loaded is not None and loaded.config.version == config.version

    def is_on_device(self, config: ModelConfig) -> bool:
        return self.holds(config) and self.places[config.name] == "device"

    def cost(self, config: ModelConfig) -> float:
        """Seconds to get a model onto the device."""
        if self.is_on_device(config):
            return 0
        known = self._loaded.get(config.name)
        if known is None:
            return max(LEAST_COST, self._guess_load_seconds(config))
        if not self.holds(config):
            return max(LEAST_COST, known.seconds)
        return max(LEAST_COST, self._move_seconds.get(config.name, known.memory_mb / MOVE_MB_PER_SECOND))

    def on_holding(self, holding: Holding) -> None:
        if any(self.places.get(name) == "host" for name, place in holding.models.items() if place == "device"):
            self.switched_at = time.monotonic()
        self.places = holding.models
        self.memory_mb = holding.memory_mb

    def on_loaded(self, loaded: Loaded) -> None:
        """A model has been read from its files."""
        self._loaded[loaded.config.name] = loaded
        self.switched_at = time.monotonic()

    def on_moved(self, model: str, seconds: float) -> None:
        """A model has come back from host memory."""
        self._move_seconds[model] = seconds
        self.switched_at = time.monotonic()

    def on_death(self) -> None:
        self.places = {}
        self.memory_mb = 0

    def forget(self, model: str) -> None:
        self._loaded.pop(model, None)

    def _guess_load_seconds(self, config: ModelConfig) -> float:
        """A new model is taken to be like the slowest so far, or to take a second for each GB."""
        slowest = max((loaded.seconds for loaded in self._loaded.values()), default=USUAL_LOAD_SECONDS)
        return max(slowest, config.options.download_gb or 0)
