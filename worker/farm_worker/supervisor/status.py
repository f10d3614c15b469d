"""What a worker says of itself in its row. The heartbeat's thread reads it, so nothing here changes any state."""

from dataclasses import dataclass, field

from farm.server.fleet.workers import Turn
from farm.spec.admin import Worker, WorkerState
from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.health.machine import MachineHealth
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.scheduler.admission import Admission
from farm_worker.supervisor.scheduler.catalogue import Catalogue


@dataclass(frozen=True)
class Status:
    """The worker's row. A change in the fields that are compared is written at once."""

    worker: Worker
    hopeless_versions: dict[str, int]
    busy_seconds: float | None = field(compare=False)
    turn: Turn | None = field(compare=False)


@dataclass(frozen=True)
class StatusReader:
    worker_id: str
    engine: EngineClient
    admission: Admission
    catalogue: Catalogue
    machine: MachineHealth
    models: ModelHealth
    turn_seconds: float

    def read(self, out_of_work: WorkerState | None, *, has_preloaded: bool) -> Status:
        """`out_of_work` is its state if a signal or a command has stopped it from taking jobs."""
        engine = self.engine
        job_ids = list(dict.fromkeys(attempt.claim.lease.job_id for attempt in self.admission.attempts()))
        held = engine.models.for_status()
        loading = engine.model_on_its_way(is_idle=not job_ids)
        fault = self._fault(is_idle=not job_ids)
        helping = engine.helping
        state = _state(
            is_failing=bool(fault),
            is_loading=bool(loading),
            has_started=engine.is_up and has_preloaded,
            has_jobs=bool(job_ids),
        )
        worker = Worker(
            id=self.worker_id,
            state=out_of_work or state,
            device=engine.hello.device if engine.hello else None,
            gpu_memory_mb=engine.gpu_mb,
            model=loading or (engine.latest_model if engine.latest_model in held else None),
            notes=[*engine.notes, fault] if fault else engine.notes,
            unfit={model: trouble.cause for model, trouble in self.models.troubles().items()},
            declined=self.catalogue.declined,
            models=held,
            memory_mb=engine.models.memory_mb,
            download=engine.download,
            jobs=job_ids,
            helping=helping.job_id if helping else None,
            profiling=engine.profiling,
        )
        return Status(worker, self.models.hopeless_versions(), self.admission.busy_seconds(), self._turn())

    def _fault(self, *, is_idle: bool) -> str | None:
        """Why the worker shows as failing."""
        if fault := self.machine.fault:
            return fault.cause
        return self.models.resting() if is_idle else None

    def _turn(self) -> Turn | None:
        work = self.admission.work()
        if work is None:
            return None
        return Turn(work.ranks[0].account_id, work.tier, self.turn_seconds)


def _state(*, is_failing: bool, is_loading: bool, has_started: bool, has_jobs: bool) -> WorkerState:
    if is_failing:
        return "failing"
    if is_loading:
        return "loading"
    if not has_started:
        return "starting"
    return "rendering" if has_jobs else "idle"
