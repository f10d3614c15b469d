"""The registry as one worker sees it: each model's config, and whether this worker is the place for it."""

import time
from collections.abc import Collection

from farm.models import presets
from farm.server.db import Tx
from farm.server.fleet import workers
from farm.server.fleet.workers import Gpus
from farm.server.models import registry
from farm.server.models.registry import Stamp
from farm.spec.model_config import ModelConfig
from farm_worker.supervisor.health.models import ModelHealth

CPU_MODEL_MB = 2000
"""A larger model takes hours on a CPU."""
FRESH_SECONDS = 1


class Catalogue:
    def __init__(self, only: Collection[str], health: ModelHealth) -> None:
        """`only` is FARM_MODELS. If it is empty, the worker takes any model that suits its device."""
        self._only = only
        self._health = health
        self._seen: tuple[list[Stamp], Gpus] | None = None
        self._fresh_until = 0.0
        self.configs: dict[str, ModelConfig] = {}
        self.declined: dict[str, str] = {}
        """The models that it leaves to others, each with the reason."""

    def is_stale(self) -> bool:
        return time.monotonic() >= self._fresh_until

    def refresh(self, tx: Tx, gpu_mb: int) -> None:
        stamps = registry.stamps(tx)
        other_gpus: Gpus = "none" if gpu_mb else workers.gpus(tx)  # they matter only to a CPU worker
        self._fresh_until = time.monotonic() + FRESH_SECONDS
        if (stamps, other_gpus) == self._seen:
            return
        self.configs = {config.name: config for config in registry.configs(tx)}
        reasons = {name: self._reason_to_decline(config, other_gpus) for name, config in self.configs.items()}
        self.declined = {name: reason for name, reason in reasons.items() if reason}
        self._seen = (stamps, other_gpus)

    def knows(self, model: str, version: int) -> bool:
        return model in self.configs and self.configs[model].version == version

    def takes(self, model: str) -> bool:
        """Whether the worker would take one of the model's jobs now."""
        if model not in self.configs or model in self.declined:
            return False
        return self._health.may_try(self.configs[model])

    def _reason_to_decline(self, config: ModelConfig, other_gpus: Gpus) -> str | None:
        if self._only:
            return None if config.name in self._only else "It is not in their FARM_MODELS."
        if other_gpus == "none" or config.source in presets.BUILT_IN_SOURCES:
            return None
        size_mb = config.card.weights_mb if config.card else 0
        size_mb = size_mb or round((config.options.download_gb or 0) * 1000)
        size_is_unknown = size_mb == 0
        if size_mb > CPU_MODEL_MB or (size_is_unknown and other_gpus == "live"):
            return "CPU workers leave it to the farm's GPUs, unless their FARM_MODELS names it."
        return None
