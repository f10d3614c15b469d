"""The supervisor's side of the engine: keeps one running, and takes it through each load."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import structlog

from farm.host import needs, packages
from farm.server.services import Services
from farm.spec.admin import Download
from farm.spec.errors import SetupError
from farm.spec.model_config import ModelConfig
from farm_worker.protocol import (
    Command,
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
    StopHelping,
    Unload,
    Verified,
)
from farm_worker.supervisor import shared_verdicts
from farm_worker.supervisor.engine_process import Died, EngineProcess
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.held_models import HeldModels
from farm_worker.supervisor.model_fetcher import Fetched, ModelFetcher
from farm_worker.supervisor.weights import fetch_weights

FALSE_STARTS = 3
"""The worker gives up when so many engines in a row have died before saying hello."""
MOST_NOTES = 5
FETCH_SECONDS = 3
"""A model whose files take longer to come goes on downloading while the worker takes other jobs."""
log = structlog.get_logger()


@dataclass(frozen=True)
class Loading:
    config: ModelConfig
    preempting: bool
    """Running jobs make way for it. Otherwise it waits for them to end."""
    from_host: bool
    """The engine holds it already, in host memory."""
    asked_at: float
    sent_at: float | None = None


@dataclass(frozen=True)
class Helping:
    """Another worker's attempt, from `Help` until `HelpEnded`."""

    job_id: str
    attempt_id: str
    config: ModelConfig
    is_leaving: bool = False


class EngineClient:
    def __init__(
        self,
        services: Services,
        settings: Configure,
        deliver: Callable[[Report | Died | Fetched], None],
        health: ModelHealth,
    ) -> None:
        self._db = services.db
        self._settings = settings
        self._deliver = deliver
        self._health = health
        self._fetcher = ModelFetcher(services, deliver)
        self._false_starts = 0
        self._loads: dict[str, Load] = {}
        """The latest for each model. It is sent again to bring that back from host memory."""
        self.process = EngineProcess(settings, deliver)
        self.hello: Hello | None = None
        self.is_up = False
        self.profiling = False
        self.loading: Loading | None = None
        self.helping: Helping | None = None
        self.download: Download | None = None
        self.models = HeldModels()
        self.latest_model: str | None = None
        self.new_cards: list[Loaded] = []
        """Loaded models whose cards the registry doesn't have yet."""
        self.notes: list[str] = []

    @property
    def available(self) -> bool:
        return self.is_up and self.loading is None

    @property
    def mid_load(self) -> bool:
        return self.loading is not None and self.loading.sent_at is not None

    @property
    def gpu_mb(self) -> int:
        return self.hello.gpu_memory_mb if self.hello else 0

    def is_fetching(self, config: ModelConfig) -> bool:
        return self._fetcher.is_fetching(config)

    def fetched(self) -> list[ModelConfig]:
        """The models whose files have come, and that no load has used yet."""
        return self._fetcher.ready()

    def model_on_its_way(self, *, is_idle: bool) -> str | None:
        """The one being loaded; or, on a worker with no jobs, one being downloaded."""
        if loading := self.loading:
            return loading.config.name
        return next(iter(self._fetcher.under_way()), None) if is_idle else None

    def send(self, command: Command) -> None:
        self.process.send(command)

    def start(self, start: Start) -> None:
        self.latest_model = start.request.model
        self.send(start)

    def stop_helping(self) -> None:
        if self.helping and not self.helping.is_leaving:
            self.helping = replace(self.helping, is_leaving=True)
            self.send(StopHelping())

    def load(self, config: ModelConfig, *, preempting: bool) -> None:
        """Fetch a model's files. `send_load` follows when they are here and the engine is free."""
        if cause := self._find_shortage(config):
            self._health.load_failed(config, cause, lasting=True)
            return
        log.info("loading", model=config.name, download_gb=None if config.card else config.options.download_gb)
        from_host = self.models.holds(config)
        self.loading = Loading(config, preempting, from_host, asked_at=time.monotonic())
        if not from_host:
            self._fetcher.start(config, gpu_bytes=self.gpu_mb * 2**20)

    def can_send_load(self) -> bool:
        loading = self.loading
        if loading is None or loading.sent_at is not None:
            return False
        return loading.from_host or self._fetcher.has(loading.config)

    def send_load(self) -> None:
        assert self.loading is not None
        config = self.loading.config
        if not self.loading.from_host:
            self._loads[config.name] = self._fetcher.take(config)
        self.send(replace(self._loads[config.name], verdicts=shared_verdicts.fetch(self._db, config)))
        self.loading = replace(self.loading, sent_at=time.monotonic())

    def set_slow_load_aside(self) -> None:
        """Give up a load whose files are slow to come. Its fetch goes on, for that model's next `load`."""
        loading = self.loading
        if loading is None or self.mid_load or self.can_send_load():
            return
        if time.monotonic() - loading.asked_at > FETCH_SECONDS:
            self.loading = None

    def unload(self, model: str) -> None:
        """Drop a model. It counts as gone at once, so that no job is claimed for it before the engine answers."""
        if model in self.models.places:
            self.models.forget(model)
            self.send(Unload(model))

    def note_once(self, text: str) -> None:
        if text not in self.notes:
            self._note(text)

    def on_report(self, report: Report | Fetched) -> None:
        match report:
            case Hello():
                self._on_hello(report)
            case Fetched():
                self._fetcher.on_fetched(report)
                self.download = None
            case Downloading(model, done_bytes, total_bytes):
                self.download = Download(model=model, done_bytes=done_bytes, total_bytes=total_bytes)
            case Holding():
                self._on_holding(report)
            case Loaded():
                self._on_loaded(report)
            case LoadFailed():
                self._on_load_failed(report)
            case Verified(model, verdict):
                shared_verdicts.publish(self._db, self._loads[model].config, verdict)
            case Note(text):
                self._note(text)
            case Profiled():
                self.profiling = False

    def on_death(self, cause: str, *, restart: bool) -> None:
        log.error("engine_died", cause=cause)
        if self.loading and self.mid_load:
            message = f"The engine crashed while loading it; is there enough memory? {cause}"
            self._on_load_failed(LoadFailed(self.loading.config, message, lasting=False))
        if not self.is_up:
            self._false_starts += 1
        if self._false_starts >= FALSE_STARTS:
            raise SetupError("The engine can't start. The log above says why.")
        self.is_up = False
        self.profiling = False
        self.loading = None
        self.helping = None
        self.models.on_death()
        if restart:
            self.process = EngineProcess(self._settings, self._deliver)

    def _on_hello(self, hello: Hello) -> None:
        self.hello = hello
        self.is_up = True
        self._false_starts = 0
        log.info("engine_ready", device=hello.device)
        for note in hello.notes:
            self._note(note)

    def _on_holding(self, holding: Holding) -> None:
        self.models.on_holding(holding)
        on_the_way = [self.loading.config.name] if self.loading else []
        fetch_weights.keep_only({*self.models.places, *on_the_way, *self._fetcher.names()})

    def _on_loaded(self, loaded: Loaded) -> None:
        name = loaded.config.name
        seconds = self._load_seconds()
        if self.loading and self.loading.from_host:
            self.models.on_moved(name, seconds)
        else:
            self.models.on_loaded(replace(loaded, seconds=loaded.seconds or seconds))
            if loaded.card != loaded.config.card:
                self.new_cards.append(loaded)
        self.loading = None
        self.download = None
        self.latest_model = name
        self._health.loaded(loaded.config)
        log.info("loaded", model=name, seconds=round(seconds, 3), abilities=loaded.card.abilities.model_dump())

    def _on_load_failed(self, failure: LoadFailed) -> None:
        config = failure.config
        log.warning("load_failed", model=config.name, cause=failure.cause, lasting=failure.lasting)
        self._fetcher.on_failure(config)
        self.download = None
        engine_seconds = 0.0
        if self.loading and (self.loading.config.name, self.loading.config.version) == (config.name, config.version):
            engine_seconds = self._load_seconds()
            self.loading = None
        self._health.load_failed(config, failure.cause, lasting=failure.lasting, engine_seconds=engine_seconds)

    def _load_seconds(self) -> float:
        """How long the engine has been at the present load."""
        if self.loading is None or self.loading.sent_at is None:
            return 0
        return time.monotonic() - self.loading.sent_at

    def _find_shortage(self, config: ModelConfig) -> str | None:
        """Say why the model can't work on this machine, if that is known before its files are fetched."""
        if missing := packages.find_missing(packages.classes_named_by(config.options)):
            return missing
        weights = needs.Weights.known(config.options, config.card)
        gpu_bytes = self.gpu_mb * 2**20
        if shortage := needs.find_shortage(weights, gpu_bytes):
            return shortage
        if not needs.fits(weights, gpu_bytes):
            self._note(f"{config.name} runs slowly, from the disk. {needs.describe_shortage(weights, gpu_bytes)}")
        return None

    def _note(self, text: str) -> None:
        others = [note for note in self.notes if note != text]
        self.notes = [*others, text][-MOST_NOTES:]
        log.warning("fallback", note=text)
