"""Obeys the supervisor between turns, and gives each turn to the model whose job is most urgent."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NoReturn

import structlog
import torch

from farm.spec.model_config import ModelConfig
from farm_worker import blame, protocol
from farm_worker.calls import faults
from farm_worker.calls.job_thread import Finished
from farm_worker.calls.loop import Stopped
from farm_worker.calls.task import next_up
from farm_worker.engine import self_test
from farm_worker.engine.model_cache import ModelCache, free_memory
from farm_worker.engine.profiler import Profiler
from farm_worker.engine.render.job import RenderJob
from farm_worker.protocol import Command, Configure, Ended, Left, LoadFailed, Note, Profiled, Pulse, Sender

PULSE_SECONDS = 0.25
log = structlog.get_logger()


class Engine:
    def __init__(self, config: Configure, device: torch.device, send: Sender) -> None:
        self._config, self._device, self._send = config, device, send
        self.shelf = ModelCache(config, device, send)
        self.jobs: dict[str, RenderJob] = {}
        self.writer = ThreadPoolExecutor(1, "writer")
        self._profiler: Profiler | None = None

    def serve(self, commands: SimpleQueue[Command]) -> NoReturn:
        busy, pulsed = False, 0.0
        while True:
            with suppress(Empty):
                self.obey(commands.get(not busy, 0.02 if self.jobs else None))
                while True:
                    self.obey(commands.get_nowait())
            if self._profiler:
                self._profiler.tick(busy)
            busy = self.turn()
            if time.monotonic() - pulsed > PULSE_SECONDS:
                self._send(Pulse())
                pulsed = time.monotonic()

    def turn(self) -> bool:
        """Returns whether there was anything to do."""
        tasks = {name: resident.loop.tasks for name, resident in self.shelf.residents.items()}
        wanting = {name: max(task.rank for task in waiting) for name, waiting in tasks.items() if next_up(waiting)}
        if wanting:
            self.shelf.bring(max(wanting, key=wanting.__getitem__)).loop.turn()
        self._retire()
        return bool(wanting)

    def obey(self, command: Command) -> None:
        match command:
            case protocol.Load(entry, local):
                self._load(entry, local)
            case protocol.Unload(model):
                self._stop_all(model)
                self.shelf.drop(model)
                self.shelf.tell()
            case protocol.Sleep():
                self.shelf.park()
            case protocol.Profile(None):
                self._profiler = self._profiler or Profiler()
            case protocol.Profile(Path() as path):
                self._save_profile(path)
            case protocol.Start():
                self._start(command)
            case protocol.Stop(attempt_id) if job := self.jobs.get(attempt_id):
                job.stop()
            case protocol.Promote(attempt_id, precedence) if job := self.jobs.get(attempt_id):
                job.task.priority = precedence
            case protocol.SelfTest(model):
                self._send(protocol.SelfTested(model, self._self_test(model)))

    def _self_test(self, model: str) -> str | None:
        reserved = any(job.task.alone and job.task.begun for job in self.jobs.values())
        try:
            if reserved or model not in self.shelf.residents:
                return self_test.find_arithmetic_fault(self._device)
            resident = self.shelf.bring(model)
            return self_test.find_fault(resident, lambda: self._send(Pulse()), other_jobs=bool(self.jobs))
        except Exception as error:  # noqa: BLE001 - the boundary of the engine's own job
            faults.raise_if_fatal(error, self._device)
            return blame.describe(error)

    def _load(self, entry: ModelConfig, local: Path | None) -> None:
        if entry.name in self.shelf.residents and self.shelf.residents[entry.name].version != entry.version:
            self._stop_all(entry.name)
        self._send(Pulse(compiling=True))  # like compiling, a download may take long while other jobs wait
        try:
            self._send(self.shelf.load(entry, local))
        except Exception as error:  # a model can be wrong in any way
            faults.raise_if_fatal(error, self._device)
            log.exception("load_failed", model=entry.name)
            self.shelf.drop(entry.name)
            self.shelf.tell()
            self._send(LoadFailed(entry, blame.describe(error), blame.is_lasting(error)))
        self._send(Pulse())

    def _start(self, start: protocol.Start) -> None:
        """Its model may have been dropped for another since the supervisor last heard."""
        if (resident := self.shelf.residents.get(start.request.model or "")) is None:
            self._send(Ended(start.attempt_id, "stopped"))
            self._send(Left(start.attempt_id))
            return
        if not self.jobs and self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.jobs[start.attempt_id] = RenderJob(start, resident, self._config, self.writer, self._send)

    def _stop_all(self, model: str) -> None:
        for job in self.jobs.values():
            if job.model == model:
                job.stop()
        self._retire()

    def _save_profile(self, path: Path) -> None:
        profiler, self._profiler = self._profiler or Profiler(), None
        try:
            profiler.save(path)
        except (OSError, RuntimeError) as error:
            self._send(Note(f"The trace could not be written. {blame.describe(error)}"))
        self._send(Profiled(path))

    def _retire(self) -> None:
        for attempt_id in [attempt_id for attempt_id, job in self.jobs.items() if isinstance(job.task.state, Finished)]:
            model, how = self.jobs[attempt_id].model, self._end(attempt_id).how
            if how == "out_of_memory":
                self.shelf.park(but=model)
            elif how in ("errored", "failed"):
                free_memory()  # the traceback held the job's tensors
            self._send(Left(attempt_id))

    def _end(self, attempt_id: str) -> Ended:
        job = self.jobs.pop(attempt_id)
        error = job.task.state.error if isinstance(job.task.state, Finished) else None
        ended = Ended(attempt_id, "stopped" if error else "rendered")
        if isinstance(error, Stopped):
            error.__traceback__ = None  # it holds the job's tensors
        elif error:
            faults.raise_if_fatal(error, self._device)
            verdict = blame.judge(error, job.workspace.path, checking_request=not job.task.sizes)
            ended = Ended(attempt_id, verdict.how, verdict.cause, shared=bool(self.jobs))
            log.warning("render_ended", attempt=attempt_id, how=ended.how, exc_info=error)
        job.close(ended)
        return ended
