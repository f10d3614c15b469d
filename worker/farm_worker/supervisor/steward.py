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
from farm_worker.supervisor.catalogue import Catalogue
from farm_worker.supervisor.engine_slot import EngineSlot
from farm_worker.supervisor.floor import Floor
from farm_worker.supervisor.health import Health

Mode = Literal["working", "drained", "asleep"]
Chore = Generator[None, None, str | None]
"""It returns the id of the file that it made, if any."""
log = structlog.get_logger()


class Steward:
    def __init__(
        self, services: Services, engine: EngineSlot, floor: Floor, catalogue: Catalogue, health: Health, spool: Path
    ) -> None:
        self._services, self._spool = services, spool
        self._engine, self._floor, self._catalogue, self._health = engine, floor, catalogue, health
        self._seen: set[str] = set()
        self._chores: dict[Order, Chore] = {}
        self._uploader = ThreadPoolExecutor(1, "trace")
        self.mode: Mode = "working"

    @property
    def allows_claims(self) -> bool:
        """Not until a sleep has ended, even after a wake: a job would bring back the model that it waits to see go."""
        return self.mode == "working" and not any(order.model or order.action == "sleep" for order in self._chores)

    @property
    def resting_as(self) -> Literal["draining", "drained", "asleep"] | None:
        if self.mode == "working":
            return None
        unfinished = any(order.action in ("drain", "sleep") for order in list(self._chores))
        return "draining" if unfinished else self.mode

    def accept(self, pending: Sequence[Order]) -> None:
        """An order stays pending until its answer has been written."""
        seen, self._seen = self._seen, {order.id for order in pending}
        for order in pending:
            if order.id not in seen:
                log.info("command", action=order.action, model=order.model)
                self._chores[order] = getattr(self, f"_{order.action}")(order)

    def advance(self) -> list[Answer]:
        answers = []
        for order, chore in list(self._chores.items()):
            try:
                next(chore)
                continue
            except StopIteration as end:
                answers.append(Answer(order.id, file_id=end.value))
            except (FarmError, OSError) as error:
                answers.append(Answer(order.id, str(error)))
            del self._chores[order]
        return answers

    def _hold(self, mode: Mode) -> Generator[None]:
        yield
        if self.mode != mode:
            raise Conflict("A later command took its place.")

    def _drain(self, order: Order) -> Chore:
        self.mode = "asleep" if self.mode == "asleep" else "drained"
        while self._floor.attempts():
            yield from self._hold(self.mode)
        return None

    def _sleep(self, order: Order) -> Chore:
        """Jobs that could not resume are finished first."""
        self.mode = "asleep"
        for seat in self._floor.those("fetching", "ready", "inside"):
            if seat.resumes or seat.state != "inside":
                seat.hand_back()
        while self._floor.those("inside") or self._engine.loading:
            yield from self._hold("asleep")
        self._engine.process.send(Sleep())
        while "device" in self._engine.places.values():
            yield
        return None

    def _wake(self, order: Order) -> Chore:
        slept, self.mode = self.mode == "asleep", "working"
        yield from self._hold("working")  # a sleep that is under way sees this, or has asked the engine already
        while any(other.action == "sleep" for other in self._chores):
            yield from self._hold("working")
        if slept and self._engine.available and self._engine.latest in self._engine.places:
            yield from self._bring(self._engine.latest)
        return None

    def _preload(self, order: Order) -> Chore:
        while not self._engine.available:
            yield
        if self.mode == "asleep":
            raise Conflict("The worker is asleep. Wake it first.")
        yield from self._bring(order.model or "")
        return None

    def _bring(self, model: str) -> Generator[None]:
        with self._services.db.read() as tx:
            self._catalogue.refresh(tx, self._engine.gpu_mb)
        if (entry := self._catalogue.entries.get(model)) is None or model in self._catalogue.declined:
            raise Conflict(f"The worker doesn't take {model}. {self._catalogue.declined.get(model, 'It was removed.')}")
        if self._engine.cost(entry):
            self._engine.load(entry)
        while self._engine.loading and self._engine.loading.entry is entry:
            yield
        if not self._engine.holds(entry):
            mark = self._health.unfit().get(model)
            raise Conflict(mark.cause if mark else "The engine died while loading it.")

    def _unload(self, order: Order) -> Chore:
        while self._engine.loading or self._floor.renders(order.model or ""):
            yield
        self._engine.unload(order.model or "")
        while order.model in self._engine.places:
            yield
        return None

    def _start_profile(self, order: Order) -> Chore:
        while not self._engine.greeted:
            yield
        if self._engine.profiling:
            raise Conflict("The profiler is running already.")
        self._engine.profiling = True
        self._engine.process.send(Profile())
        return None

    def _stop_profile(self, order: Order) -> Chore:
        earlier = next(other for other in self._chores if other.action == "stop_profile") != order
        if earlier or not self._engine.profiling:
            raise Conflict("The profiler is not running. It also stops when the engine restarts.")
        path = self._spool / f"{order.id}.json.gz"
        self._engine.process.send(Profile(path))
        while self._engine.profiling:
            yield
        upload = self._uploader.submit(self._store, path, order.account_id)
        while not upload.done():
            yield
        return upload.result()

    def _store(self, path: Path, account_id: int) -> str:
        services = self._services
        with path.open("rb") as trace:
            path.unlink()
            return files.store(services.db, services.bucket, account_id, trace, timedelta(days=KEPT_DAYS)).id
