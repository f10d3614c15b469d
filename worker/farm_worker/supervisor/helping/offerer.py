"""Lends an idle worker's GPU to another worker's job.

A helper has no lease and writes nothing, and its worker goes on claiming as any idle one does.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import structlog

from farm.server.jobs import helping
from farm.server.services import Services
from farm.spec.errors import Unavailable
from farm_worker.protocol import Help, HelpEnded
from farm_worker.supervisor.engine_client import EngineClient, Helping
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.helping import defaults
from farm_worker.supervisor.helping.board import Board, Notice, Slot
from farm_worker.supervisor.scheduler.catalogue import Catalogue

LOAD_FACTOR = 3
"""A model is loaded for a job that has this many times the load's seconds left.

One helper halves what is left after the load, so the job then gains at least as long as the load kept this worker
from jobs of its own.
"""
SLOTS = 64
FIRST_WAIT = 0.2
LONGEST_WAIT = 30
log = structlog.get_logger()


@dataclass
class History:
    """How it has gone with one notice."""

    failures: int = 0
    retry_at: float = 0

    def wait(self) -> None:
        self.retry_at = time.monotonic() + min(FIRST_WAIT * 2 ** min(self.failures, 20), LONGEST_WAIT)
        self.failures += 1

    def give_up(self) -> None:
        self.retry_at = math.inf


class HelpOfferer:
    def __init__(
        self,
        services: Services,
        worker_id: str,
        engine: EngineClient,
        catalogue: Catalogue,
        health: ModelHealth,
        board: Board,
    ) -> None:
        self._services = services
        self._worker_id = worker_id
        self._engine = engine
        self._catalogue = catalogue
        self._health = health
        self._board = board
        self._slot: Slot | None = None
        """At the job that it helps with, or is on its way to."""
        self._histories: dict[str, History] = {}

    def update(self, *, is_free: bool) -> None:
        """`is_free`: the worker has no job, and would take one."""
        notices = self._servable_notices() if is_free else []
        self._review_slot(notices)
        if self._slot is None and self._engine.available:
            self._slot = self._find_slot(notices)
        self._go_to_slot()

    def on_help_ended(self, ended: HelpEnded) -> None:
        log.info("help_ended", attempt=ended.attempt_id, cause=ended.cause)
        was_told_to_leave = self._engine.helping is None or self._engine.helping.is_leaving
        self._engine.helping = None
        if self._slot is None or was_told_to_leave:
            return
        history = self._histories[self._slot.notice.name]
        if ended.lasting:
            history.give_up()
        else:
            history.wait()
        self._leave_slot()

    def on_death(self) -> None:
        """The job may be what crashed the engine, so it gets no more help from here."""
        if self._slot:
            self._histories[self._slot.notice.name].give_up()
            self._leave_slot()

    def _servable_notices(self) -> list[Notice]:
        if defaults.most_helpers(self._services.settings, self._engine.gpu_mb) == 0:
            return []
        notices = self._board.read()
        names = {notice.name for notice in notices}
        self._histories = {name: history for name, history in self._histories.items() if name in names}
        return [notice for notice in notices if self._may_run(notice) and self._may_try(notice)]

    def _may_run(self, notice: Notice) -> bool:
        """Whether this worker would render that model's jobs itself, and round as the job's own worker does."""
        hello = self._engine.hello
        if notice.worker == self._worker_id or hello is None or hello.device != notice.device:
            return False
        if notice.model in self._health.troubles():
            return False
        return self._catalogue.knows(notice.model, notice.model_version) and self._catalogue.takes(notice.model)

    def _may_try(self, notice: Notice) -> bool:
        """Whether the job is this farm's, and the wait after a failure to help with it is over."""
        if notice.name not in self._histories:
            try:
                with self._services.db.read() as tx:
                    is_ours = helping.is_held_by(tx, notice.lease, notice.worker)
            except Unavailable:
                return False
            self._histories[notice.name] = History(retry_at=0 if is_ours else math.inf)
        return time.monotonic() >= self._histories[notice.name].retry_at

    def _review_slot(self, notices: Sequence[Notice]) -> None:
        """Leave a slot that is of no more use, or change it for one at a job that has fewer helpers."""
        slot = self._slot
        if slot is None:
            return
        current = next((notice for notice in notices if notice.name == slot.notice.name), None)
        is_at_work = self._engine.helping is not None and not self._engine.helping.is_leaving
        if current is None or not (is_at_work or current.has_room):
            self._leave_slot()
        elif is_at_work:
            # A move always lowers its slot's number, so helpers settle.
            needier = [notice for notice in self._warm(notices) if notice.joined + 1 < current.joined]
            if better := self._lowest_slot(needier, below=slot.number):
                self._leave_slot()
                self._slot = better

    def _find_slot(self, notices: Sequence[Notice]) -> Slot | None:
        """Take a slot at a job that this worker could help.

        With the model at hand it may take any: the engine turns away a helper too many, at no cost. To load the model
        it needs a slot among those wanted, so that no more workers load it than the job can use.
        """
        if slot := self._lowest_slot(self._warm(notices), below=SLOTS):
            return slot
        for notice in sorted(notices, key=lambda notice: -notice.seconds_left):
            if notice.has_room and self._load_pays(notice) and (slot := self._lowest_slot([notice], notice.wanted)):
                return slot
        return None

    def _warm(self, notices: Sequence[Notice]) -> list[Notice]:
        """Those that have room, and whose model is on the device."""
        configs = self._catalogue.configs
        models = self._engine.models
        return [notice for notice in notices if notice.has_room and models.is_on_device(configs[notice.model])]

    def _load_pays(self, notice: Notice) -> bool:
        if self._services.settings.split_seconds == 0:
            return True
        config = self._catalogue.configs[notice.model]
        seconds = self._engine.models.cost(config) if self._engine.models.holds(config) else notice.load_seconds
        return notice.seconds_left > LOAD_FACTOR * seconds

    def _lowest_slot(self, notices: Sequence[Notice], below: int) -> Slot | None:
        """Take the lowest free slot, so that jobs get helpers evenly and the longest gets any that is left over."""
        longest_first = sorted(notices, key=lambda notice: -notice.seconds_left)
        for number in range(below):
            for notice in longest_first:
                if slot := self._board.take_slot(notice, number):
                    return slot
        return None

    def _go_to_slot(self) -> None:
        """Take the engine one step towards its slot: away from another job, through the load, and into this one."""
        engine = self._engine
        notice = self._slot.notice if self._slot else None
        if engine.helping:
            if notice is None or notice.attempt_id != engine.helping.attempt_id:
                engine.stop_helping()
            return
        if notice is None or not engine.available:
            return
        config = self._catalogue.configs[notice.model]
        if engine.models.is_on_device(config):
            log.info("helping", job=notice.lease.job_id, attempt=notice.attempt_id, owner=notice.worker)
            engine.helping = Helping(notice.lease.job_id, notice.attempt_id, config)
            engine.send(Help(notice.socket, notice.attempt_id, notice.model, self._worker_id))
        elif not engine.is_fetching(config):
            engine.load(config, preempting=False)

    def _leave_slot(self) -> None:
        if self._slot:
            self._slot.release()
            self._slot = None
