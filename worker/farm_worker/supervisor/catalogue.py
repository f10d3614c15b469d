"""The registry as one worker sees it: each model's entry, and whether this worker is the place for it."""

from collections.abc import Collection

import psutil

from farm.models import presets
from farm.server.db import Row, Tx
from farm.server.fleet import workers
from farm.server.models import registry
from farm.spec.model_config import ModelConfig

CPU_MODEL_MB = 2000
"""A larger model takes hours on a CPU."""
USABLE = 0.9


class Catalogue:
    def __init__(self, only: Collection[str]) -> None:
        self._only = only
        self._stamp: tuple[list[Row], workers.Gpus] | None = None
        self.entries: dict[str, ModelConfig] = {}
        self.declined: dict[str, str] = {}

    def refresh(self, tx: Tx, gpu_mb: int) -> None:
        versions = tx.all("SELECT name, version, card IS NULL AS blank FROM models ORDER BY name")
        stamp = versions, "none" if gpu_mb else workers.gpus(tx)
        if stamp != self._stamp:
            self.entries = {entry.name: entry for entry in registry.entries(tx)}
            reasons = {name: self._reason(entry, stamp[1]) for name, entry in self.entries.items()}
            self.declined, self._stamp = {name: reason for name, reason in reasons.items() if reason}, stamp

    def knows(self, model: str, version: int) -> bool:
        return model in self.entries and self.entries[model].version == version

    def _reason(self, entry: ModelConfig, other_gpus: workers.Gpus) -> str | None:
        if self._only:
            return None if entry.name in self._only else "It is not in their FARM_MODELS."
        if other_gpus == "none" or entry.source == presets.DEMO_SOURCE:
            return None
        size = (entry.card and entry.card.weights_mb) or (entry.options.download_gb or 0) * 1000
        if size > CPU_MODEL_MB or (not size and other_gpus == "live"):
            return "CPU workers leave it to the farm's GPUs, unless their FARM_MODELS names it."
        return None


def too_big(entry: ModelConfig, gpu_mb: int) -> str | None:
    """Weights that don't fit the GPU are offloaded, so only the two memories together are a limit."""
    room = USABLE * (gpu_mb + psutil.virtual_memory().total / 2**20)
    if entry.card and entry.card.weights_mb > room:
        return f"Its weights take {entry.card.weights_mb:,} MB, and this worker has room for {room:,.0f} MB in all."
    return None
