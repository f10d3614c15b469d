"""The worker's main loop. Everything reaches it as an event, so its state has one writer."""

import os
import secrets
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Literal

import structlog

from farm.server.bus import WEBHOOK_QUEUE, Consumer, model_queue
from farm.server.jobs import transitions
from farm.server.queue.claim import Claim
from farm.server.services import Services
from farm.spec.admin import Worker, WorkerState
from farm.spec.errors import LeaseLost, Unavailable
from farm_worker.protocol import (
    Configure,
    Ended,
    Hello,
    Journalled,
    Left,
    Loaded,
    LoadFailed,
    Previewed,
    Rendered,
    Report,
    Start,
    Stepped,
    Stop,
)
from farm_worker.supervisor.attempt.attempt import HANDED_BACK, Attempt, Closed
from farm_worker.supervisor.catalogue import Catalogue
from farm_worker.supervisor.engine_process import Died
from farm_worker.supervisor.engine_slot import EngineSlot, Fetched
from farm_worker.supervisor.floor import Floor
from farm_worker.supervisor.health import Health
from farm_worker.supervisor.heartbeat import Heartbeat, Orders, Status
from farm_worker.supervisor.seeker import Seeker
from farm_worker.supervisor.steward import Steward

TICK_SECONDS = 0.1
DRAIN_SECONDS = 7
"""For uploads, once the engine has stopped."""
log = structlog.get_logger()

Event = Report | Died | Fetched | Start | Stop | Closed | Orders | Literal["wake", "drain"]


class Supervisor:
    def __init__(self, services: Services, spool: Path, gpu: int) -> None:
        settings = services.settings
        self._services, self._spool = services, spool
        self._id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._events: SimpleQueue[Event] = SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._events.put("drain"))
        self._ending: Literal["draining", "stopped"] | None = None
        self._health, self._catalogue = Health(), Catalogue(settings.models)
        config = Configure(settings.device, gpu, settings.compile, settings.max_batch, settings.journal_seconds)
        self._engine = EngineSlot(services, config, self._events.put, self._health)
        self._floor = Floor(self._engine)
        self._seeker = Seeker(services, self._id, self._engine, self._floor, self._catalogue, self._health)
        self._steward = Steward(services, self._engine, self._floor, self._catalogue, self._health, spool)
        self._heartbeat = Heartbeat(services, self._floor.attempts, self._status, self._events.put)
        self._consumer = Consumer(services.bus, self._id, lambda: self._events.put("wake"), self._heartbeat.recheck)

    def run(self) -> None:
        try:
            while not self._ending:
                self._floor.tend()
                for answer in self._steward.advance():
                    self._heartbeat.answer(answer)
                    self._seeker.hurry()
                with suppress(Unavailable):
                    self._seeker.publish_cards()
                    if self._may_claim():
                        self._seeker.look(self._begin)
                listening = self._may_claim() and self._seeker.has_room()
                self._consumer.listen(*map(model_queue, self._engine.places if listening else ()))
                self._take_events()
            self._drain()
        finally:
            self._ending = "stopped"
            self._engine.process.kill()
            with suppress(Unavailable):
                self._heartbeat.beat()

    def _take_events(self) -> None:
        with suppress(Empty):
            self._handle(self._events.get(timeout=TICK_SECONDS))
            while True:
                self._handle(self._events.get_nowait())
        if self._floor.those("inside") and not self._engine.mid_load:
            self._engine.process.kill_if_hung(self._services.settings.hang_seconds)
        else:
            self._engine.process.excuse()

    def _handle(self, event: Event) -> None:
        match event:
            case "drain":
                self._ending = "draining"
            case "wake":
                self._seeker.hurry()
            case Start() | Stop():
                self._floor.on_request(event)
            case Stepped() | Journalled() | Rendered() | Previewed() | Ended():
                self._floor.on_report(event)
            case Left(attempt_id):
                self._floor.on_left(attempt_id)
            case Closed(ended):
                self._close(ended)
            case Orders(pending):
                self._steward.accept(pending)
            case Died(cause):
                self._floor.on_death(cause)
                self._engine.on_death(cause, restart=not self._ending)
            case _:
                self._engine.on_report(event)
                if isinstance(event, Hello | Loaded | LoadFailed):
                    self._seeker.hurry()

    def _may_claim(self) -> bool:
        willing = self._steward.allows_claims and not self._health.resting()
        return willing and self._engine.available and not self._floor.is_swamped()

    def _begin(self, claim: Claim) -> None:
        attempt = Attempt(self._services, claim, self._engine.held()[claim.model], self._events.put, self._spool)
        self._floor.add(attempt)
        attempt.start(self._events.put)

    def _close(self, ended: Ended) -> None:
        attempt = self._floor.on_close(ended.attempt_id)
        if attempt.claim.request["webhook"]:
            self._services.bus.wake(WEBHOOK_QUEUE)
        if ended.how not in ("rendered", "failed"):
            self._services.bus.wake(model_queue(attempt.claim.model))
        if self._seeker.has_room():  # a stage may have been waiting for it, or its account for a place under its cap
            self._seeker.hurry()
        if self._health.observe(attempt.claim.lease.job_id, attempt.model.entry, ended):
            log.error("resting", cause=self._health.resting())

    def _drain(self) -> None:
        """Wait for the call in flight, but not for a compiler or a load; then give the uploads a few seconds."""
        floor, engine = self._floor, self._engine
        log.info("draining", jobs=len(floor.attempts()))
        self._consumer.listen()
        for attempt in floor.attempts():
            attempt.stop()
        while floor.those("inside") and not (engine.process.compiling or engine.mid_load):
            self._take_events()
        deadline = time.monotonic() + DRAIN_SECONDS
        while floor.attempts() and time.monotonic() < deadline:
            self._take_events()
        with suppress(Unavailable):  # then the leases run out instead
            for attempt in floor.attempts():
                with suppress(LeaseLost), self._services.db.begin() as tx:
                    transitions.set_back(tx, attempt.claim.lease, "released", HANDED_BACK)

    def _status(self) -> Status:
        engine, attempts = self._engine, self._floor.attempts()
        unfit, resting = self._health.unfit(), self._health.resting()
        hello, loading, held = engine.hello, engine.loading, engine.shown()
        state: WorkerState = "loading" if loading else "rendering" if attempts else "idle"
        if not loading and (not engine.greeted or self._seeker.preload):
            state = "starting"
        worker = Worker(
            id=self._id,
            state=self._ending or self._steward.resting_as or ("failing" if resting else state),
            device=hello and hello.device,
            gpu_memory_mb=engine.gpu_mb,
            model=loading.entry.name if loading else engine.latest if engine.latest in held else None,
            notes=[*engine.notes, *filter(None, [resting])],
            unfit={model: mark.cause for model, mark in unfit.items()},
            declined=self._catalogue.declined,
            models=held,
            memory_mb=engine.memory_mb,
            download=engine.download,
            jobs=[attempt.claim.lease.job_id for attempt in attempts],
            profiling=engine.profiling,
        )
        unloadable = {model: mark.version for model, mark in unfit.items() if mark.loading}
        return Status(worker, unloadable, self._floor.busy_seconds())
