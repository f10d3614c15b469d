"""Tells each attempt's log of phases what the engine is doing with it, and when its model was loaded."""

import time
from collections import defaultdict, deque
from typing import NamedTuple
from weakref import WeakSet

from farm.spec.timeline import Phase
from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.scheduler.admission import Admission
from farm_worker.supervisor.scheduler.attempt_state import AttemptState, foremost

REMEMBERED_LOADS = 4
"""Of each model."""


class LoadUnderWay(NamedTuple):
    model: str
    began_at: float


class PhaseRecorder:
    def __init__(self, engine: EngineClient, admission: Admission) -> None:
        self._engine = engine
        self._admission = admission
        self._load: LoadUnderWay | None = None
        self._past_loads: dict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=REMEMBERED_LOADS))
        self._seen: WeakSet[AttemptState] = WeakSet()

    def observe(self) -> None:
        """The supervisor calls this whenever it has acted on its events."""
        self._follow_loads()
        front = foremost(self._admission.in_phase("in_engine"))
        for state in self._admission.in_phase("fetching", "ready", "in_engine", "off_gpu"):
            phases = state.attempt.phases
            if state not in self._seen:
                self._seen.add(state)
                for began_at, ended_at in reversed(self._past_loads[state.model]):
                    phases.add_load(began_at, ended_at)
            phases.enter(self._phase_of(state, has_gpu=state in front or state.decoding))

    def _follow_loads(self) -> None:
        model = self._engine.model_on_its_way(is_idle=True)  # downloads count, even beside other jobs
        if self._load and self._load.model != model:
            self._past_loads[self._load.model].append((self._load.began_at, time.monotonic()))
            self._load = None
        if model and not self._load:
            self._load = LoadUnderWay(model, time.monotonic())

    def _phase_of(self, state: AttemptState, *, has_gpu: bool) -> Phase:
        if state.phase == "fetching":
            return "preparing"
        if state.phase == "off_gpu":
            return "publishing"
        if state.phase == "ready" or self._engine.mid_load or not has_gpu:
            return "paused"
        return "compiling" if self._engine.process.compiling else "rendering"
