"""The worker's main loop. Everything reaches it as an event, so its state has one writer."""

import os
import secrets
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Literal

import structlog

from farm.server.bus import Consumer, model_queue
from farm.server.fleet import workers
from farm.server.jobs import transitions
from farm.server.jobs.claim import Claim
from farm.server.models import registry
from farm.server.services import Services
from farm.spec.errors import LeaseLost, Unavailable
from farm_worker.protocol import (
    Configure,
    Ended,
    Hello,
    HelpEnded,
    HelpWanted,
    Journalled,
    Left,
    Loaded,
    LoadFailed,
    Previewed,
    Rendered,
    Report,
    SelfTest,
    SelfTested,
    Start,
    Stepped,
    Stop,
)
from farm_worker.sharing import sharing_of
from farm_worker.supervisor.attempt.attempt import HANDED_BACK, Attempt
from farm_worker.supervisor.commands import CommandRunner
from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.engine_process import Died
from farm_worker.supervisor.health.machine import MachineHealth
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.health.self_test import SelfTests
from farm_worker.supervisor.heartbeat import Heartbeat, Orders
from farm_worker.supervisor.helping import defaults
from farm_worker.supervisor.helping.board import Board
from farm_worker.supervisor.helping.offerer import HelpOfferer
from farm_worker.supervisor.helping.requester import HelpRequester
from farm_worker.supervisor.model_fetcher import Fetched
from farm_worker.supervisor.phase_recorder import PhaseRecorder
from farm_worker.supervisor.scheduler import idle_loads
from farm_worker.supervisor.scheduler.admission import Admission
from farm_worker.supervisor.scheduler.catalogue import Catalogue
from farm_worker.supervisor.scheduler.fair_share import FairShare
from farm_worker.supervisor.scheduler.poller import Poller
from farm_worker.supervisor.status import Status, StatusReader

TICK_SECONDS = 0.1
DRAIN_SECONDS = 7
"""For uploads, once the engine has stopped."""
CUT_OFF_SECONDS = 10
"""A worker that can't use the bucket keeps its jobs this long. Then they go to others, if any can."""
log = structlog.get_logger()


@dataclass(frozen=True)
class Closed:
    """An attempt has written all that it will."""

    ended: Ended


Event = Report | Died | Fetched | Start | Stop | Closed | Orders | Literal["wake", "drain"]


class Supervisor:
    def __init__(self, services: Services, spool: Path, engine_socket: Path | None, gpu: int) -> None:
        settings = services.settings
        self._services = services
        self._spool = spool
        self._id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._ending: Literal["draining", "stopped"] | None = None
        self._has_preloaded = False
        self._check_cut_off_at = 0.0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

        self._machine = MachineHealth(services, spool)
        self._model_health = ModelHealth(settings.model_wait_seconds)
        self._self_tests = SelfTests(self._model_health)
        config = Configure(
            device=settings.device,
            gpu=gpu,
            compile=settings.compile,
            max_batch=settings.max_batch,
            journal_seconds=settings.journal_seconds,
            socket=engine_socket,
            split_seconds=defaults.split_seconds(settings),
        )
        self._engine = EngineClient(services, config, self._events.put, self._model_health)

        shares = FairShare(settings.turn_seconds)
        self._catalogue = Catalogue(settings.models, self._model_health)
        self._admission = Admission(self._engine, shares)
        self._phase_recorder = PhaseRecorder(self._engine, self._admission)
        self._poller = Poller(services, self._id, self._engine, self._admission, self._catalogue, shares)
        self._commands = CommandRunner(
            services, self._engine, self._admission, self._catalogue, self._model_health, spool
        )
        board = Board.in_folder(spool.parent)
        self._requester = HelpRequester(services, self._id, self._engine, self._admission, board, engine_socket)
        self._offerer = HelpOfferer(services, self._id, self._engine, self._catalogue, self._model_health, board)
        self._status_reader = StatusReader(
            self._id,
            self._engine,
            self._admission,
            self._catalogue,
            self._machine,
            self._model_health,
            settings.turn_seconds,
        )
        self._heartbeat = Heartbeat(services, self._admission.attempts, self._status, self._events.put)
        self._consumer = Consumer(services.bus, self._id, lambda: self._events.put("wake"), self._heartbeat.recheck)

    def run(self) -> None:
        try:
            while not self._ending:
                self._services.db.check_invite()
                self._act()
                self._take_events()
            self._drain()
        finally:
            self._ending = "stopped"
            self._requester.withdraw_all()
            self._engine.process.kill()
            with suppress(Unavailable):
                self._heartbeat.beat()

    def _on_signal(self, *_: object) -> None:
        self._services.db.prepare_to_exit()
        self._events.put("drain")

    def _act(self) -> None:
        self._engine.set_slow_load_aside()
        self._admission.admit()
        self._requester.update()
        if self._engine.available and (model := self._self_tests.begin_next(self._engine.models.on_device())):
            self._engine.send(SelfTest(model))
        for answer in self._commands.advance():
            self._heartbeat.answer(answer)
            self._poller.hurry()
        with suppress(Unavailable):
            self._publish_cards()
            self._poller.review_paused()
            self._give_up_jobs_if_cut_off()
            if self._may_claim() and self._poller.poll(self._begin):
                self._load_if_idle()
        self._offerer.update(is_free=self._is_free())
        self._listen_for_jobs()
        self._phase_recorder.observe()

    def _listen_for_jobs(self) -> None:
        """Take Celery's messages for the models that are held, but only while there is room for a job."""
        if self._may_claim() and self._poller.has_room():
            self._consumer.listen(*map(model_queue, self._engine.models.places))
        else:
            self._consumer.listen()

    def _take_events(self) -> None:
        with suppress(Empty):
            self._handle(self._events.get(timeout=TICK_SECONDS))
            while True:
                self._handle(self._events.get_nowait())
        self._watch_for_hang()

    def _watch_for_hang(self) -> None:
        is_rendering = self._admission.in_phase("in_engine") or self._self_tests.running
        if is_rendering or self._engine.mid_load or self._engine.helping:
            self._engine.process.kill_if_hung(self._services.settings.hang_seconds)
        else:
            self._engine.process.reset_silence()

    def _handle(self, event: Event) -> None:
        match event:
            case "drain":
                self._ending = "draining"
            case "wake":
                self._poller.hurry()
            case Start():
                self._admission.on_start_request(self._requester.with_limit(event))
            case Stop():
                self._admission.on_stop_request(event)
            case Stepped() | Journalled() | Previewed() | Ended():
                self._admission.on_report(event)
            case Rendered():
                self._admission.on_report(event)
                self._poller.on_window_end()
            case Left(attempt_id):
                self._admission.on_left(attempt_id)
            case Closed(ended):
                self._on_close(ended)
            case HelpWanted():
                self._requester.on_help_wanted(event)
            case HelpEnded():
                self._offerer.on_help_ended(event)
            case Orders(pending):
                self._commands.accept(pending)
            case SelfTested(_, fault):
                self._self_tests.finish(fault)
                self._poller.hurry()
            case Died(cause):
                self._on_death(cause)
            case _:
                self._engine.on_report(event)
                if isinstance(event, Hello | Fetched | Loaded | LoadFailed):
                    self._poller.hurry()

    def _on_death(self, cause: str) -> None:
        helping = self._engine.helping
        self._self_tests.on_death(cause, had_jobs=bool(helping or self._admission.in_phase("in_engine")))
        if helping:
            self._self_tests.suspect(helping.config)
        self._offerer.on_death()
        self._admission.on_death(cause)
        self._engine.on_death(cause, restart=not self._ending)

    def _may_work(self) -> bool:
        return self._commands.allows_claims and self._machine.is_fit and not self._self_tests.running

    def _may_claim(self) -> bool:
        return self._may_work() and self._engine.available and not self._admission.backlog().is_full

    def _is_free(self) -> bool:
        """Whether it may help other workers."""
        return self._admission.is_empty() and self._may_work() and not self._model_health.resting()

    def _begin(self, claim: Claim, *, preempting: bool) -> None:
        model = self._engine.models.by_name()[claim.model]
        attempt = Attempt(self._services, claim, model, self._events.put, self._spool)
        sharing = sharing_of(claim.request["quality"], claim.memory_mode, model.card.abilities)
        self._admission.add(attempt, sharing, preempting=preempting)

        def run() -> str:
            ended = attempt.run()
            self._events.put(Closed(ended))
            return ended.how

        self._consumer.run_attempt(claim.lease.job_id, claim.lease.attempt, run)

    def _on_close(self, ended: Ended) -> None:
        attempt = self._admission.on_close(ended.attempt_id)
        if attempt.claim.request["webhook"]:
            self._services.bus.webhooks_due()
        if ended.how not in ("rendered", "failed"):
            self._services.bus.job_queued(attempt.claim.model, attempt.claim.lease.job_id)
        if ended.how == "failed" and attempt.claim.parts > 1:
            self._services.bus.recheck_leases()  # so that its other parts stop
        if ended.how in ("unfit", "postponed"):
            self._machine.suspect()
        self._self_tests.observe(attempt.model.config, ended)
        if self._poller.has_room():  # a stage may have been waiting for it, or its account for a place under its cap
            self._poller.hurry()

    def _publish_cards(self) -> None:
        while self._engine.new_cards:
            loaded = self._engine.new_cards[0]
            with self._services.db.begin() as tx:
                registry.publish_card(tx, loaded.config, loaded.card)
            del self._engine.new_cards[0]

    def _load_if_idle(self) -> None:
        settings = self._services.settings
        if self._engine.available and self._admission.is_empty():
            if self._has_preloaded:
                idle_loads.update_models(self._engine, self._catalogue)
            else:
                idle_loads.preload(self._engine, self._catalogue, [settings.preload, *settings.models])
        self._has_preloaded = True

    def _give_up_jobs_if_cut_off(self) -> None:
        """Hand the jobs back if this worker has long been unable to use the bucket.

        If no other worker is taking jobs either, the bucket itself is away, and the work is best kept here.
        """
        fault = self._machine.fault
        now = time.monotonic()
        if fault is None or not fault.is_bucket or now < max(fault.since + CUT_OFF_SECONDS, self._check_cut_off_at):
            return
        self._check_cut_off_at = now + 1
        with self._services.db.read() as tx:
            for attempt in self._admission.attempts():
                if workers.other_takers(tx, self._id, attempt.claim.model):
                    attempt.postpone(fault.cause)

    def _drain(self) -> None:
        """Wait for the call in flight, but not for a compiler or a load; then give the uploads a few seconds."""
        admission = self._admission
        log.info("draining", jobs=len(admission.attempts()))
        self._consumer.listen()
        self._offerer.update(is_free=False)
        for attempt in admission.attempts():
            attempt.stop()
        while admission.in_phase("in_engine") and not (self._engine.process.compiling or self._engine.mid_load):
            self._take_events()
        deadline = time.monotonic() + DRAIN_SECONDS
        while admission.attempts() and time.monotonic() < deadline:
            self._take_events()
        with suppress(Unavailable):  # then the leases run out instead
            for attempt in admission.attempts():
                with suppress(LeaseLost), self._services.db.begin() as tx:
                    transitions.set_back(tx, attempt.claim.lease, "released", HANDED_BACK)

    def _status(self) -> Status:
        """The heartbeat's thread calls this."""
        return self._status_reader.read(self._ending or self._commands.state, has_preloaded=self._has_preloaded)
