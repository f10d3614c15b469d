"""Obeys the supervisor between turns, and gives each turn to the model whose job is most urgent."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NoReturn

import structlog
import torch

from farm_worker import blame, protocol
from farm_worker.calls.device import find_arithmetic_fault, free_memory, raise_if_fatal
from farm_worker.calls.task import Task, next_up
from farm_worker.engine import rehearsal, self_test
from farm_worker.engine.helping.helper_loop import HelperLoop
from farm_worker.engine.helping.shared_jobs import SharedJobs
from farm_worker.engine.model_cache import ModelCache
from farm_worker.engine.profiler import Profiler
from farm_worker.engine.render.job import RenderJob
from farm_worker.protocol import (
    Command,
    Configure,
    Ended,
    HelpEnded,
    Left,
    LoadFailed,
    Note,
    Profiled,
    Pulse,
    Report,
)
from farm_worker.speed.recipe import Recipe

PULSE_SECONDS = 0.25
POLL_SECONDS = 0.02
"""How often a job that waits for its uploads is looked at."""
ENDS_HELPING = (
    protocol.Start,
    protocol.Load,
    protocol.Unload,
    protocol.Sleep,
    protocol.SelfTest,
    protocol.Help,
    protocol.StopHelping,
)
log = structlog.get_logger()


class Engine:
    def __init__(self, settings: Configure, device: torch.device, send: Callable[[Report], None]) -> None:
        # Some of cuDNN's transposed convolutions add in any order, and a resumed job must give the same file.
        torch.backends.cudnn.deterministic = True
        self._settings = settings
        self._device = device
        self._send = send
        self.models = ModelCache(settings, device, send)
        self.jobs: dict[str, RenderJob] = {}
        self.writer = ThreadPoolExecutor(1, "writer")
        self._profiler: Profiler | None = None
        self._pulsed_at = 0.0
        self.shared_jobs = SharedJobs(settings, send, self._pulse)
        self.helper_loop = HelperLoop(self.models, send, self._pulse)

    def serve(self, commands: SimpleQueue[Command]) -> NoReturn:
        def is_wanted() -> bool:
            return not commands.empty()

        busy = False
        while True:
            with suppress(Empty):
                self.obey(commands.get(block=not busy, timeout=POLL_SECONDS if self.jobs else None))
                while True:
                    self.obey(commands.get_nowait())
            if self._profiler:
                self._profiler.tick(busy=busy)
            busy = self.turn(is_wanted)
            self._pulse()
            if not (self.jobs or self.helper_loop.is_helping):
                self.rehearse(is_wanted)

    def turn(self, is_wanted: Callable[[], bool] = lambda: False) -> bool:
        """Take one turn, and return whether there was anything to do.

        `is_wanted` tells whether a command waits.
        """
        if self.helper_loop.is_helping:
            self.helper_loop.turn(is_wanted)
            return True
        ready = {name: tasks for name, model in self.models.loaded.items() if (tasks := next_up(model.loop.tasks))}
        if ready:
            name = max(ready, key=self._rank_of)
            self.shared_jobs.on_turn(ready[name])
            self._take_turn(name, ready[name][0])
        self.retire_ended_jobs()
        return bool(ready)

    def rehearse(self, is_wanted: Callable[[], bool]) -> None:
        """Use idle time to compile the models whose first jobs ran uncompiled."""
        for model in self.models.loaded.values():
            rehearsal.rehearse(model, is_wanted)

    def obey(self, command: Command) -> None:
        if isinstance(command, ENDS_HELPING):
            self.helper_loop.leave()
        match command:
            case protocol.Load():
                self._load(command)
            case protocol.Unload(model):
                self._unload(model)
            case protocol.Sleep():
                self.models.park_all()
            case protocol.Profile(None):
                self._profiler = self._profiler or Profiler()
            case protocol.Profile(Path() as path):
                self._save_profile(path)
            case protocol.Start():
                self._start(command)
            case protocol.Stop(attempt_id) if attempt_id in self.jobs:
                self.jobs[attempt_id].stop()
            case protocol.Promote(attempt_id, precedence) if attempt_id in self.jobs:
                self.jobs[attempt_id].task.precedence = precedence
            case protocol.SelfTest(model):
                self._send(protocol.SelfTested(model, self._self_test(model)))
            case protocol.LimitHelpers(attempt_id, max_helpers):
                self.shared_jobs.limit(attempt_id, max_helpers)
            case protocol.Help() if self.jobs:
                self._send(HelpEnded(command.attempt_id, "This worker has a job of its own."))
            case protocol.Help():
                self.helper_loop.join(command)

    def retire_ended_jobs(self) -> None:
        for attempt_id, job in list(self.jobs.items()):
            if job.cannot_write:
                job.stop()
            if job.has_finished:
                del self.jobs[attempt_id]
                self.shared_jobs.on_end(attempt_id)
                ended = job.close(shared=bool(self.jobs))
                if ended.how == "out_of_memory":
                    torch.cuda.empty_cache()
                self._send(Left(attempt_id))
        if not self.jobs:
            self.models.bring_back_displaced()

    def _pulse(self) -> None:
        if time.monotonic() - self._pulsed_at > PULSE_SECONDS:
            self._send(Pulse())
            self._pulsed_at = time.monotonic()

    def _rank_of(self, name: str) -> tuple[int, int]:
        """A model ranks as its most urgent job, even while that waits for another job's window to end."""
        return max(task.rank for task in self.models.loaded[name].loop.tasks)

    def _take_turn(self, name: str, front: Task[Recipe]) -> None:
        loop = self.models.loaded[name].loop
        try:
            self.models.bring(name, front.recipe)
        except Exception as error:  # noqa: BLE001 - the job boundary
            loop.interrupt(front, error)
        else:
            loop.turn()

    def _start(self, start: protocol.Start) -> None:
        model = self.models.loaded.get(start.request.model or "")
        if model is None:  # it was dropped for another since the supervisor last heard
            self._turn_away(Ended(start.attempt_id, "stopped"))
            return
        if not self.jobs and self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        try:
            job = RenderJob(start, model, self._settings, self.writer, self._send)
        except Exception as error:
            raise_if_fatal(error, self._device)
            log.exception("start_failed", attempt=start.attempt_id)
            judgement = blame.judge(error, start.workspace.path)
            self._turn_away(Ended(start.attempt_id, judgement.how, judgement.cause))
            return
        self.jobs[start.attempt_id] = job
        self.shared_jobs.on_start(start, job.task, model)

    def _turn_away(self, ended: Ended) -> None:
        self._send(ended)
        self._send(Left(ended.attempt_id))

    def _load(self, load: protocol.Load) -> None:
        config = load.config
        if not self.models.holds(config):
            self._stop_jobs_of(config.name)
        self._send(Pulse(compiling=True))  # like compiling, a load may take long while other jobs wait
        try:
            report: Report = self.models.load(config, load.snapshot)
            self.models.loaded[config.name].verifier.learn(load.verdicts)
        except Exception as error:  # a model can be wrong in any way
            raise_if_fatal(error, self._device)
            log.exception("load_failed", model=config.name)
            report = LoadFailed(config, blame.describe(error), blame.is_lasting(error))
        if isinstance(report, LoadFailed):
            free_memory()  # only now has the error let go of what was loaded
            self._unload(config.name)
        self._send(report)
        self._send(Pulse())

    def _unload(self, model: str) -> None:
        self._stop_jobs_of(model)
        self.models.drop(model)
        self.models.report_holding()

    def _stop_jobs_of(self, model: str) -> None:
        for job in self.jobs.values():
            if job.model_name == model:
                job.stop()
        self.retire_ended_jobs()

    def _self_test(self, name: str) -> str | None:
        would_disturb = any(job.task.holds_model for job in self.jobs.values())
        try:
            if would_disturb or name not in self.models.loaded:
                return find_arithmetic_fault(self._device)
            return self_test.find_fault(self.models.bring(name), self._pulse, beside_jobs=bool(self.jobs))
        except Exception as error:  # noqa: BLE001 - the boundary of the engine's own job
            raise_if_fatal(error, self._device)
            return blame.describe(error)

    def _save_profile(self, path: Path) -> None:
        profiler = self._profiler or Profiler()
        self._profiler = None
        try:
            profiler.save(path)
        except (OSError, RuntimeError) as error:
            self._send(Note(f"The trace could not be written. {blame.describe(error)}"))
        self._send(Profiled(path))
