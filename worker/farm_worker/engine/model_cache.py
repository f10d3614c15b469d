"""The models that an engine holds: on the device while they fit, and the least recently used in host memory."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import torch

from farm.host import ram
from farm.spec.model_config import ModelConfig
from farm_worker.calls.device import capacity_bytes, free_bytes, free_memory, used_bytes
from farm_worker.engine.loaded_model import LoadedModel
from farm_worker.protocol import Configure, Holding, Loaded, Note, Report, Snapshot
from farm_worker.runners.loading import load_runner
from farm_worker.speed.recipe import STOCK, Recipe

WORKING_SHARE = 0.3
"""Of the GPU's memory: what other models must leave free for the one at work."""
HOST_SPARE_BYTES = 2 * 2**30


class ModelCache:
    def __init__(self, settings: Configure, device: torch.device, send: Callable[[Report], None]) -> None:
        self._settings = settings
        self._device = device
        self._send = send
        self.loaded: dict[str, LoadedModel] = {}
        """The one that was used last comes last."""
        self._displaced: set[str] = set()
        """Those that were parked only because one job needed the whole device."""

    def holds(self, config: ModelConfig) -> bool:
        return config.name in self.loaded and self.loaded[config.name].version == config.version

    def load(self, config: ModelConfig, snapshot: Snapshot) -> Loaded:
        """Put a model on the device. It is read from its files unless that version is held already."""
        started = time.monotonic()
        if not self.holds(config):
            self.drop(config.name)
            self._make_host_room(snapshot.size)
            runner = load_runner(config, snapshot, self._device, self._note)
            self._make_room(runner.traits.weights_bytes, config.name)
            self.loaded[config.name] = LoadedModel(runner, config, self._settings, self._device, self._send)
        card = self.bring(config.name).card
        self.report_holding()
        return Loaded(config, card, round(time.monotonic() - started, 3), card.weights_mb)

    def bring(self, name: str, recipe: Recipe = STOCK) -> LoadedModel:
        """Have a model on the device, with room for a job of that recipe."""
        model = self.loaded.pop(name)
        self.loaded[name] = model
        self._displaced.discard(name)
        if recipe.whole_device:
            self._displace_all_but(name)
        if missing := model.missing_bytes(recipe):
            self._make_room(missing, name)
        if not model.on_device:
            model.move_to_device()
            self.report_holding()
        return model

    def bring_back_displaced(self) -> None:
        """Undo the parking that one job's need of memory caused, as far as the models still fit."""
        while self._displaced:
            model = self.loaded[self._displaced.pop()]
            if self._has_room(model.missing_bytes(STOCK)):
                with suppress(torch.OutOfMemoryError):
                    model.move_to_device()
                self.report_holding()

    def drop(self, name: str) -> None:
        self._displaced.discard(name)
        if self.loaded.pop(name, None):
            free_memory()

    def park_all(self) -> None:
        self._displaced.clear()
        for model in self.loaded.values():
            model.park()
        if self._device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()  # no CUDA graph is left that could use them
        free_memory()
        self.report_holding()

    def report_holding(self) -> None:
        used_mb = used_bytes(self._device) // 2**20
        places: dict[str, Literal["device", "host"]] = {
            name: "device" if model.on_device else "host" for name, model in self.loaded.items()
        }
        self._send(Holding(places, used_mb))

    def _note(self, text: str) -> None:
        self._send(Note(text))

    def _others_on_device(self, name: str) -> list[str]:
        return [other for other, model in self.loaded.items() if other != name and model.on_device]

    def _displace_all_but(self, name: str) -> None:
        for other in self._others_on_device(name):
            self._park(other)
            self._displaced.add(other)

    def _park(self, name: str) -> None:
        self.loaded[name].park()
        free_memory()
        self.report_holding()

    def _has_room(self, size: int) -> bool:
        if self._device.type != "cuda":
            return True
        return free_bytes(self._device) >= size + WORKING_SHARE * capacity_bytes(self._device)

    def _make_room(self, size: int, name: str) -> None:
        """Park other models, the least recently used first, until `size` more bytes fit on the device."""
        for other in self._others_on_device(name):
            if not self._has_room(size):
                self._park(other)

    def _make_host_room(self, size: int) -> None:
        without_jobs = [name for name, model in self.loaded.items() if not model.loop.tasks]
        for name in without_jobs:
            if ram.available_bytes() < size + HOST_SPARE_BYTES:
                self.drop(name)
