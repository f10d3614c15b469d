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

from farm.bus import WEBHOOK_QUEUE, Consumer, model_queue
from farm.db import Tx
from farm.jobs import transitions
from farm.jobs.claim import Claim
from farm.models import registry
from farm.models.entry import Entry
from farm.services import Services
from farm.spec.admin import Worker, WorkerState
from farm.spec.errors import InvalidRequest, LeaseLost, Unavailable
from farm.spec.job import Failure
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
    Stepped,
)
from farm_worker.supervisor.attempt import HANDED_BACK, Attempt, Closed
from farm_worker.supervisor.dispatch import Dispatcher
from farm_worker.supervisor.engine_process import Died
from farm_worker.supervisor.engine_slot import EngineSlot
from farm_worker.supervisor.health import Health
from farm_worker.supervisor.heartbeat import Heartbeat, Status

POLL_SECONDS = 1
DRAIN_SECONDS = 7
"""For uploads, once the engine has stopped."""
MOST_PUBLISHING = 8
log = structlog.get_logger()

Event = Report | Died | Closed | Literal["wake", "drain"]


def _preloadable(tx: Tx, name: str) -> Entry | None:
    try:
        return registry.get(tx, name)
    except InvalidRequest as error:
        log.warning("not_preloading", cause=error.message)
        return None


class Supervisor:
    def __init__(self, services: Services, spool: Path, gpu: int) -> None:
        settings = services.settings
        self._services, self._spool = services, spool
        self._id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._events: SimpleQueue[Event] = SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._events.put("drain"))
        self._attempts: dict[str, Attempt] = {}
        self._rendering: dict[str, Attempt] = {}
        self._ending: Literal["draining", "stopped"] | None = None
        self._preload: str | None = settings.preload
        self._look_at = 0.0
        self._health, self._dispatcher = Health(), Dispatcher(self._id, settings.lease_seconds)
        config = Configure(settings.device, gpu, settings.compile, settings.max_batch, settings.journal_seconds)
        self._engine = EngineSlot(config, self._events.put, self._health)
        self._heartbeat = Heartbeat(services, self._attempts, self._status)
        self._consumer = Consumer(services.bus, self._id, lambda: self._events.put("wake"), self._heartbeat.recheck)

    def run(self) -> None:
        try:
            while not self._ending:
                self._take_events()
                with suppress(Unavailable):
                    self._look_for_work()
                warm = self._engine.warm
                self._consumer.listen(model_queue(warm.entry.name) if warm and self._has_room() else None)
            self._drain()
        finally:
            self._ending = "stopped"
            self._engine.process.kill()
            with suppress(Unavailable):
                self._heartbeat.report()

    def _take_events(self) -> None:
        with suppress(Empty):
            self._handle(self._events.get(timeout=0.1))
            while True:
                self._handle(self._events.get_nowait())
        if any(attempt.in_engine for attempt in self._rendering.values()):
            self._engine.process.kill_if_hung(self._services.settings.hang_seconds)
        else:
            self._engine.process.excuse()

    def _handle(self, event: Event) -> None:
        had_room = self._has_room()
        match event:
            case "drain":
                self._ending = "draining"
            case Stepped(ticket) | Journalled(ticket) | Rendered(ticket) | Previewed(ticket) | Ended(ticket):
                if attempt := self._attempts.get(ticket):
                    attempt.deliver(event)
                    self._dispatcher.learn(attempt.claim, event.company if isinstance(event, Stepped) else 0)
            case Left(ticket):
                self._rendering.pop(ticket, None)
            case Closed(ended):
                self._close(ended)
            case Died(cause):
                self._interrupt(cause)
                self._engine.on_death(cause, restart=not self._ending)
            case "wake":
                pass
            case _:
                self._engine.on_report(event)
        if event == "wake" or isinstance(event, Left | Closed | Hello | Loaded | LoadFailed) or not had_room:
            self._look_at = 0

    def _close(self, ended: Ended) -> None:
        attempt = self._attempts.pop(ended.ticket)
        if not attempt.in_engine:  # otherwise it holds its place until the engine says that it has left
            self._rendering.pop(ended.ticket, None)
        self._services.bus.wake(WEBHOOK_QUEUE)
        if ended.how not in ("rendered", "failed"):
            self._services.bus.wake(model_queue(attempt.model.entry.name))
        if self._health.observe(attempt.claim.lease.job_id, attempt.model.entry, ended):
            log.error("resting", cause=self._health.resting())

    def _interrupt(self, cause: str) -> None:
        """Only the jobs that were on the GPU can be to blame. One that had already ended ignores this."""
        suspects = [ticket for ticket, attempt in self._rendering.items() if attempt.in_engine]
        crash = Failure(code="engine_crashed", message=cause)
        for ticket, attempt in self._attempts.items():
            attempt.stop()
            attempt.deliver(
                Ended(ticket, "crashed", crash, len(suspects) > 1) if ticket in suspects else Ended(ticket, "stopped")
            )
        self._rendering.clear()

    def _claims(self) -> list[Claim]:
        return [attempt.claim for attempt in self._rendering.values() if attempt.wants_gpu]

    def _has_room(self) -> bool:
        if self._ending or not self._engine.available or self._health.resting():
            return False
        backlog = len(self._attempts) - len(self._rendering)
        return backlog < MOST_PUBLISHING and self._dispatcher.has_room(self._claims())

    def _look_for_work(self) -> None:
        if time.monotonic() < self._look_at or not self._has_room():
            return
        self._look_at = time.monotonic() + POLL_SECONDS
        db, warm = self._services.db, self._engine.warm
        if warm and self._engine.card_is_news:
            with db.begin() as tx:
                registry.publish_card(tx, warm.entry, warm.card)
            self._engine.card_is_news = False
        while self._has_room():
            with db.begin() as tx:
                chosen = self._dispatcher.next(tx, warm.entry if warm else None, self._claims(), self._health.unfit())
                if chosen is None and self._preload:
                    chosen = _preloadable(tx, self._preload)
            self._preload = None
            if isinstance(chosen, Entry):
                self._engine.load(chosen)
            elif chosen and warm:
                attempt = Attempt(self._services, chosen, warm, self._engine.process.send, self._spool)
                self._attempts[attempt.ticket] = self._rendering[attempt.ticket] = attempt
                attempt.start(self._events.put)
            else:
                return

    def _drain(self) -> None:
        """Wait for the call in flight, but not for a compiler; then give the uploads a few seconds."""
        log.info("draining", jobs=len(self._attempts))
        self._consumer.listen(None)
        for attempt in self._attempts.values():
            attempt.stop()
        while any(attempt.in_engine for attempt in self._rendering.values()) and not self._engine.process.compiling:
            self._take_events()
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._attempts and time.monotonic() < deadline:
            self._take_events()
        with suppress(Unavailable):  # then the leases run out instead
            for attempt in self._attempts.values():
                with suppress(LeaseLost), self._services.db.begin() as tx:
                    transitions.set_back(tx, attempt.claim.lease, "released", HANDED_BACK)

    def _status(self) -> Status:
        engine, unfit, resting = self._engine, self._health.unfit(), self._health.resting()
        hello, loading, warm = engine.hello, engine.loading, engine.warm
        state: WorkerState = "rendering" if self._attempts else "idle"
        if not engine.greeted or self._preload:
            state = "starting"
        worker = Worker(
            id=self._id,
            state=self._ending or ("failing" if resting else "loading" if loading else state),
            device=hello and hello.device,
            gpu_memory_mb=hello.gpu_memory_mb if hello else 0,
            model=loading.name if loading else warm and warm.entry.name,
            notes=[*engine.notes, *filter(None, [resting])],
            unfit={model: mark.cause for model, mark in unfit.items()},
        )
        return worker, {model: mark.version for model, mark in unfit.items()}
