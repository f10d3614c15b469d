"""The models that an engine holds: on the device while they fit, and the least recently used in host memory."""

import gc
import time
from pathlib import Path

import psutil
import torch

from farm.spec.model_config import ModelConfig
from farm_worker.calls import faults
from farm_worker.protocol import Configure, Holding, Loaded, Sender
from farm_worker.runners.diffusers.resident import Resident, load_resident
from farm_worker.runners.sources.fetch import fetch

WORKING_SHARE = 0.3
"""Of the GPU's memory: what other models must leave free for the one at work."""
HOST_SPARE_BYTES = 2 * 2**30


class ModelCache:
    def __init__(self, config: Configure, device: torch.device, send: Sender) -> None:
        self._config, self._device, self._send = config, device, send
        self.residents: dict[str, Resident] = {}
        """The one that was used last comes last."""

    def load(self, entry: ModelConfig, local: Path | None) -> Loaded:
        started, held = time.monotonic(), self.residents.get(entry.name)
        if held is None or held.version != entry.version:
            del held
            self.drop(entry.name)
            snapshot = fetch(entry, local, self._send)
            self._make_host_room(snapshot.size)
            self.residents[entry.name] = load_resident(
                entry, snapshot, self._device, self._config, self._send, self._make_room
            )
        resident = self.bring(entry.name)
        self.tell()
        return Loaded(entry, resident.card, round(time.monotonic() - started, 3), resident.card.weights_mb)

    def bring(self, name: str) -> Resident:
        resident = self.residents[name] = self.residents.pop(name)
        if not resident.model.placement.on_device:
            self._make_room(resident.model.placement.weights_bytes)
            resident.model.placement.enter()
            self.tell()
        return resident

    def drop(self, name: str) -> None:
        if self.residents.pop(name, None):
            free_memory()

    def park(self, but: str | None = None) -> None:
        for name, resident in self.residents.items():
            if name != but:
                resident.model.park()
        if but is None and self._device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()  # no CUDA graph is left that could use them
        free_memory()
        self.tell()

    def tell(self) -> None:
        places = {name: resident.model.placement.on_device for name, resident in self.residents.items()}
        used = faults.used_bytes(self._device) // 2**20
        self._send(Holding({name: "device" if there else "host" for name, there in places.items()}, used))

    def _make_room(self, weights: int) -> None:
        if self._device.type != "cuda":
            return
        wanted = weights + WORKING_SHARE * faults.capacity(self._device)
        for resident in self.residents.values():
            if resident.model.placement.on_device and faults.free_bytes(self._device) < wanted:
                resident.model.park()
                free_memory()

    def _make_host_room(self, size: int) -> None:
        for name in [name for name, resident in self.residents.items() if not resident.loop.tasks]:
            if psutil.virtual_memory().available < size + HOST_SPARE_BYTES:
                self.drop(name)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
