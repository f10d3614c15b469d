"""Carries out an admin's commands. Each is a generator that the main loop advances, and that yields while it waits."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Literal

import structlog

from farm.server.fleet.commands import KEPT_DAYS, Answer, Order
from farm.server.services import Services
from farm.server.storage import files
from farm.spec.errors import Conflict, FarmError
from farm_worker.protocol import Profile, Sleep
from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.scheduler.admission import Admission
from farm_worker.supervisor.scheduler.catalogue import Catalogue

Mode = Literal["working", "drained", "asleep"]
CommandRun = Generator[None, None, str | None]
"""A command under way. It returns the id of the file that it made, if any."""
log = structlog.get_logger()


class CommandRunner:
    def __init__(
        self,
        services: Services,
        engine: EngineClient,
        admission: Admission,
        catalogue: Catalogue,
        health: ModelHealth,
        spool: Path,
    ) -> None:
        self._services = services
        self._engine = engine
        self._admission = admission
        self._catalogue = catalogue
        self._health = health
        self._spool = spool
        self._seen: set[str] = set()
        self._under_way: dict[Order, CommandRun] = {}
        self._uploader = ThreadPoolExecutor(1, "trace")
        self._mode: Mode = "working"

    @property
    def allows_claims(self) -> bool:
        """Whether the worker may take jobs.

        It may not while a sleep is under way, even after a wake: a job would bring back a model that is to leave.
        """
        moving_models = any(order.action in ("preload", "unload", "sleep") for order in self._under_way)
        return self._mode == "working" and not moving_models

    @property
    def state(self) -> Literal["draining", "drained", "asleep"] | None:
        """The worker's state, if a command has taken it out of work."""
        if self._mode == "working":
            return None
        unfinished = any(order.action in ("drain", "sleep") for order in list(self._under_way))
        return "draining" if unfinished else self._mode

    def accept(self, pending: Sequence[Order]) -> None:
        """Begin the new ones. An order stays pending until its answer has been written."""
        for order in pending:
            if order.id not in self._seen:
                log.info("command", action=order.action, model=order.model)
                self._under_way[order] = self._begin(order)
        self._seen = {order.id for order in pending}

    def advance(self) -> list[Answer]:
        """Take each command one step on. Returns the answers of those that have ended."""
        answers = []
        for order, run in list(self._under_way.items()):
            try:
                next(run)
                continue
            except StopIteration as end:
                answers.append(Answer(order.id, file_id=end.value))
            except (FarmError, OSError) as error:
                answers.append(Answer(order.id, error=str(error)))
            del self._under_way[order]
        return answers

    def _begin(self, order: Order) -> CommandRun:
        match order.action:
            case "drain":
                return self._drain()
            case "sleep":
                return self._sleep()
            case "wake":
                return self._wake()
            case "preload":
                return self._preload(order.model or "")
            case "unload":
                return self._unload(order.model or "")
            case "start_profile":
                return self._start_profile()
            case "stop_profile":
                return self._stop_profile(order)

    def _wait_in_mode(self, mode: Mode) -> Generator[None]:
        """Wait for the next pass of the main loop. Fail if the worker has left that mode by then."""
        yield
        if self._mode != mode:
            raise Conflict("A later command took its place.")

    def _drain(self) -> CommandRun:
        if self._mode == "working":
            self._mode = "drained"
        while self._admission.attempts() or self._engine.helping:
            yield from self._wait_in_mode(self._mode)
        return None

    def _sleep(self) -> CommandRun:
        """Hand the jobs back, and free the GPU. Those that could not resume are finished first."""
        self._mode = "asleep"
        for state in self._admission.in_phase("fetching", "ready", "in_engine"):
            if state.can_resume:
                state.hand_back()
        while self._admission.in_phase("in_engine") or self._engine.loading:
            yield from self._wait_in_mode("asleep")
        self._engine.send(Sleep())
        while "device" in self._engine.models.places.values():
            yield
        return None

    def _wake(self) -> CommandRun:
        was_asleep = self._mode == "asleep"
        self._mode = "working"
        yield from self._wait_in_mode("working")  # a sleep under way sees this, or has asked the engine already
        while any(order.action == "sleep" for order in self._under_way):
            yield from self._wait_in_mode("working")
        latest = self._engine.latest_model
        if was_asleep and latest in self._engine.models.places:
            yield from self._bring_to_device(latest)
        return None

    def _preload(self, model: str) -> CommandRun:
        yield from self._bring_to_device(model)
        return None

    def _bring_to_device(self, model: str) -> Generator[None]:
        engine = self._engine
        with self._services.db.read() as tx:
            self._catalogue.refresh(tx, engine.gpu_mb)
        config = self._catalogue.configs.get(model)
        if config is None or model in self._catalogue.declined:
            reason = self._catalogue.declined.get(model, "It was removed.")
            raise Conflict(f"The worker doesn't take {model}. {reason}")
        earlier_trouble = self._health.troubles().get(model)
        while True:  # a load whose files are slow to come is set aside, and asked for again when they are here
            while not engine.available or engine.is_fetching(config):
                yield
            trouble = self._health.troubles().get(model)
            if trouble and trouble != earlier_trouble:
                raise Conflict(trouble.cause)
            if self._mode == "asleep":
                raise Conflict("The worker is asleep. Wake it first.")
            if engine.models.is_on_device(config):
                return
            engine.load(config, preempting=False)

    def _unload(self, model: str) -> CommandRun:
        while self._engine.loading or self._admission.renders(model):
            yield
        self._engine.unload(model)
        while model in self._engine.models.places:
            yield
        return None

    def _start_profile(self) -> CommandRun:
        while not self._engine.is_up:
            yield
        if self._engine.profiling:
            raise Conflict("The profiler is running already.")
        self._engine.profiling = True
        self._engine.send(Profile())
        return None

    def _stop_profile(self, order: Order) -> CommandRun:
        first_stop = next(other for other in self._under_way if other.action == "stop_profile")
        if first_stop != order or not self._engine.profiling:
            raise Conflict("The profiler is not running. It also stops when the engine restarts.")
        path = self._spool / f"{order.id}.json.gz"
        self._engine.send(Profile(path))
        while self._engine.profiling:
            yield
        upload = self._uploader.submit(self._store_trace, path, order.account_id)
        while not upload.done():
            yield
        return upload.result()

    def _store_trace(self, path: Path, account_id: int) -> str:
        services = self._services
        with path.open("rb") as trace:
            path.unlink()
            return files.store(services.db, services.bucket, account_id, trace, timedelta(days=KEPT_DAYS)).id
