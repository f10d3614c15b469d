"""When a worker looks for work, and what it loads when it has none."""

import time
from collections.abc import Callable

import structlog

from farm.server.bus import model_queue
from farm.server.db import Tx
from farm.server.models import registry
from farm.server.queue.claim import Claim, Claimant
from farm.server.queue.lanes import any_above, open_to
from farm.server.services import Services
from farm_worker.supervisor.catalogue import Catalogue
from farm_worker.supervisor.claimer import Claimer, Haul
from farm_worker.supervisor.engine_slot import EngineSlot
from farm_worker.supervisor.floor import Floor
from farm_worker.supervisor.health import Health

POLL_SECONDS, SOON_SECONDS = 1, 0.2
log = structlog.get_logger()


class Seeker:
    def __init__(
        self, services: Services, worker: str, engine: EngineSlot, floor: Floor, catalogue: Catalogue, health: Health
    ) -> None:
        self._services, self._worker = services, worker
        self._engine, self._floor, self._catalogue, self._health = engine, floor, catalogue, health
        self._claimer = Claimer()
        self._look_at = self._refresh_at = 0.0
        self._room: float = 0
        self.preload: str | None = services.settings.preload

    def hurry(self) -> None:
        self._look_at = 0

    def has_room(self) -> bool:
        return self._places() > 0

    def look(self, begin: Callable[[Claim], None]) -> None:
        """A busy worker looks too, for something more urgent."""
        had, self._room = self._room, self._places()
        if self._room <= had and time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + POLL_SECONDS
        if not self._worth_it():
            return
        haul = self._haul()
        for claim in haul.claims:
            begin(claim)
        for model in haul.passed_on:
            self._services.bus.wake(model_queue(model))
        self._room = self._places()
        if haul.switch:
            self._engine.load(self._catalogue.entries[haul.switch.model], haul.switch.priority)
        elif haul.claims and self._room:
            self.hurry()  # after the next event: one of those jobs is about to be ready
        elif haul.unsettled:
            self._look_at = time.monotonic() + SOON_SECONDS
        if self._engine.available and not self._floor.seats:
            self._tidy()
        self.preload = None

    def publish_cards(self) -> None:
        while self._engine.new_cards:
            with self._services.db.begin() as tx:
                registry.publish_card(tx, self._engine.new_cards[0].entry, self._engine.new_cards[0].card)
            del self._engine.new_cards[0]

    def _places(self) -> float:
        return work.room if (work := self._floor.work()) else float("inf")

    def _worth_it(self) -> bool:
        if (work := self._floor.work()) is None or work.room:
            return True
        with self._services.db.read() as tx:
            return any_above(tx, work.priority)

    def _haul(self) -> Haul:
        engine, catalogue, stalled = self._engine, self._catalogue, self._floor.stalled_accounts()
        claimant = Claimant(self._worker, engine.gpu_mb, self._services.settings.lease_seconds)
        with self._services.db.begin() as tx:
            lanes = [lane for lane in open_to(tx, claimant.gpu_mb) if lane.account_id not in stalled]
            self._refresh(tx, not all(catalogue.knows(lane.model, lane.version) for lane in lanes))
            lanes = [lane for lane in lanes if catalogue.knows(lane.model, lane.version) and self._takes(lane.model)]
            costs = {lane.model: engine.cost(catalogue.entries[lane.model]) for lane in lanes}
            settled = time.monotonic() - engine.settled_at
            return self._claimer.act(tx, claimant, lanes, self._floor.work(), costs, settled)

    def _refresh(self, tx: Tx, stale: bool) -> None:
        if stale or time.monotonic() >= self._refresh_at:
            self._catalogue.refresh(tx, self._engine.gpu_mb)
            self._refresh_at = time.monotonic() + POLL_SECONDS

    def _takes(self, model: str) -> bool:
        mark = self._health.unfit().get(model)
        unfit = mark is not None and self._catalogue.knows(model, mark.version)
        return model in self._catalogue.entries and model not in self._catalogue.declined and not unfit

    def _tidy(self) -> None:
        """With nothing to do: load the first model, bring a changed one up to date, or drop one that is of no use."""
        entries, engine = self._catalogue.entries, self._engine
        if self.preload:
            if self.preload not in entries:
                log.warning("not_preloading", cause=f"There is no model '{self.preload}'.")
            if first := next(filter(self._takes, [self.preload, *self._services.settings.models]), None):
                engine.load(entries[first])
            return
        for name, loaded in engine.held().items():
            if not self._catalogue.knows(name, loaded.entry.version):
                if self._takes(name) and engine.places[name] == "device":
                    engine.load(entries[name])
                    return
                engine.unload(name)
