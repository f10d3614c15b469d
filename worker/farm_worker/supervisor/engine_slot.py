"""Keeps one engine running, takes it through each load, and knows which models it holds."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import structlog

from farm.server.services import Services
from farm.spec.admin import Download, HeldModel
from farm.spec.errors import FarmError, SetupError, Unavailable
from farm.spec.limits import PRIORITY
from farm.spec.model_config import ModelConfig
from farm_worker.protocol import (
    Configure,
    Downloading,
    Hello,
    Holding,
    Load,
    Loaded,
    LoadFailed,
    Note,
    Profiled,
    Report,
    Start,
    Unload,
)
from farm_worker.supervisor.catalogue import too_big
from farm_worker.supervisor.engine_process import Died, EngineProcess
from farm_worker.supervisor.health import Health
from farm_worker.supervisor.weights import fetch_weights

FALSE_STARTS = 3
MOST_NOTES = 5
USUAL_LOAD_SECONDS, LEAST_COST = 30, 0.05
MOVE_MB_PER_SECOND = 5000
"""Between the host and the device, with another model going the other way; until it has been timed."""
log = structlog.get_logger()


@dataclass(frozen=True)
class Fetched:
    load: Load


@dataclass(frozen=True)
class Loading:
    entry: ModelConfig
    priority: int
    """Jobs below this are paused for it. It waits for the others."""
    fetched: Load | None = None
    sent_at: float | None = None
    parked: bool = False


class EngineSlot:
    def __init__(
        self, services: Services, config: Configure, deliver: Callable[[Report | Died | Fetched], None], health: Health
    ) -> None:
        self._services, self._config, self._deliver, self._health = services, config, deliver, health
        self._false_starts = 0
        self._loaded: dict[str, Loaded] = {}
        self._wake_seconds: dict[str, float] = {}
        self.process = EngineProcess(config, deliver)
        self.hello: Hello | None = None
        self.greeted = self.profiling = False
        self.loading: Loading | None = None
        self.download: Download | None = None
        self.places: dict[str, Literal["device", "host"]] = {}
        self.memory_mb = 0
        self.latest: str | None = None
        self.settled_at = time.monotonic()
        self.new_cards: list[Loaded] = []
        self.notes: list[str] = []

    @property
    def available(self) -> bool:
        return self.greeted and self.loading is None

    @property
    def mid_load(self) -> bool:
        return self.loading is not None and self.loading.sent_at is not None

    @property
    def gpu_mb(self) -> int:
        return self.hello.gpu_memory_mb if self.hello else 0

    def held(self) -> dict[str, Loaded]:
        return {name: loaded for name, loaded in list(self._loaded.items()) if name in self.places}

    def shown(self) -> dict[str, HeldModel]:
        places = dict(self.places)
        return {
            name: HeldModel(place=places[name], load_seconds=round(loaded.seconds, 3), memory_mb=loaded.memory_mb)
            for name, loaded in self.held().items()
            if name in places
        }

    def holds(self, entry: ModelConfig) -> bool:
        return (loaded := self.held().get(entry.name)) is not None and loaded.entry.version == entry.version

    def cost(self, entry: ModelConfig) -> float:
        """Seconds to get it onto the device. A new one is taken to be like the slowest so far, or to take 1 s a GB."""
        if known := self._loaded.get(entry.name):
            if not self.holds(entry):
                return max(LEAST_COST, known.seconds)
            moving = self._wake_seconds.get(entry.name, known.memory_mb / MOVE_MB_PER_SECOND)
            return 0 if self.places[entry.name] == "device" else max(LEAST_COST, moving)
        guess = max((loaded.seconds for loaded in self._loaded.values()), default=USUAL_LOAD_SECONDS)
        return max(LEAST_COST, guess, entry.options.download_gb or 0)

    def load(self, entry: ModelConfig, priority: int = -PRIORITY) -> None:
        if cause := too_big(entry, self.gpu_mb):
            self._health.mark_unfit(entry, cause)
            return
        log.info("loading", model=entry.name, download_gb=None if entry.card else entry.options.download_gb)
        self.loading = Loading(entry, priority, parked=self.holds(entry))
        threading.Thread(target=self._fetch, args=(entry,), name="weights", daemon=True).start()

    def send_load(self) -> None:
        if self.loading and self.loading.fetched:
            self.process.send(self.loading.fetched)
            self.loading = replace(self.loading, fetched=None, sent_at=time.monotonic())

    def unload(self, model: str) -> None:
        """It is not held from this moment, so that no job is claimed for it before the engine answers."""
        if model in self.places:
            self._loaded.pop(model, None)
            self.process.send(Unload(model))

    def start(self, start: Start) -> None:
        self.latest = start.request.model
        self.process.send(start)

    def on_report(self, report: Report | Fetched) -> None:
        match report:
            case Hello():
                self.hello, self.greeted, self._false_starts = report, True, 0
                log.info("engine_ready", device=report.device)
            case Fetched(load) if self.loading and self.loading.entry is load.entry:
                self.loading = replace(self.loading, fetched=load)
            case Downloading():
                self.download = Download(**vars(report))
            case Holding(places, memory_mb):
                self.places, self.memory_mb = places, memory_mb
                fetch_weights.keep_only({*places, *([self.loading.entry.name] if self.loading else [])})
            case Loaded():
                self._on_loaded(report)
            case LoadFailed(entry, cause):
                self._health.mark_unfit(entry, cause)
                if self.loading and self.loading.entry.name == entry.name:
                    self.loading = self.download = None
            case Note(text):
                self.notes = [*(note for note in self.notes if note != text), text][-MOST_NOTES:]
                log.warning("fallback", note=text)
            case Profiled():
                self.profiling = False

    def on_death(self, cause: str, restart: bool) -> None:
        log.error("engine_died", cause=cause)
        if self.loading and self.mid_load:
            self._health.crashed_loading(self.loading.entry, cause)
        self._false_starts += not self.greeted
        if self._false_starts >= FALSE_STARTS:
            raise SetupError("The engine can't start. The log above says why.")
        self.greeted = self.profiling = False
        self.loading, self.download, self.places, self.memory_mb = None, None, {}, 0
        if restart:
            self.process = EngineProcess(self._config, self._deliver)

    def _on_loaded(self, loaded: Loaded) -> None:
        name, now, loading = loaded.entry.name, time.monotonic(), self.loading
        seconds = now - loading.sent_at if loading and loading.sent_at else 0
        if loading and loading.parked:
            self._wake_seconds[name] = seconds
        else:
            self._loaded[name] = replace(loaded, seconds=loaded.seconds or seconds)
            self.new_cards += [loaded] * (loaded.card != loaded.entry.card)
        self.loading, self.download, self.latest, self.settled_at = None, None, name, now
        self._health.loaded(loaded.entry)
        log.info("loaded", model=name, seconds=round(seconds, 3), abilities=loaded.card.abilities.model_dump())

    def _fetch(self, entry: ModelConfig) -> None:
        while self.loading and self.loading.entry is entry:
            try:
                return self._deliver(Fetched(Load(entry, fetch_weights.fetch_model(self._services, entry))))
            except Unavailable:
                time.sleep(2)
            except Exception as error:  # noqa: BLE001 - the task boundary
                return self._deliver(LoadFailed(entry, error.message if isinstance(error, FarmError) else str(error)))
        return None
