"""Lets claimed attempts and loads into the engine, and keeps track of who has the GPU."""

import time
from dataclasses import replace

from farm.spec.job import Failure
from farm_worker.protocol import Ended, JobReport, Promote, Rendered, Start, Stepped, Stop
from farm_worker.sharing import Sharing
from farm_worker.supervisor.attempt.attempt import Attempt
from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.scheduler import gpu_meter
from farm_worker.supervisor.scheduler.attempt_state import AttemptState, Phase, foremost, room_in
from farm_worker.supervisor.scheduler.backlog import Backlog
from farm_worker.supervisor.scheduler.fair_share import FairShare
from farm_worker.supervisor.scheduler.policy import PAUSED_SECONDS, Paused, Work

KNOWN_SHAPES = 1000
"""How many shapes' batch sizes are remembered."""


class Admission:
    def __init__(self, engine: EngineClient, shares: FairShare) -> None:
        self._engine = engine
        self._meter = gpu_meter.GpuMeter(shares)
        self._states: dict[str, AttemptState] = {}
        self._batch_sizes: dict[tuple[str, str], int] = {}
        self._turn: tuple[int, tuple[str, str]] | None = None
        """The precedence and the batch key of the jobs that have the GPU."""
        self._turn_began_at = time.monotonic()

    # What the worker is doing. The heartbeat's thread asks too, which is why these copy `_states`.

    def in_phase(self, *phases: Phase) -> list[AttemptState]:
        return [state for state in list(self._states.values()) if state.phase in phases]

    def attempts(self) -> list[Attempt]:
        return [state.attempt for state in list(self._states.values()) if not state.closed]

    def is_empty(self) -> bool:
        return not self._states

    def renders(self, model: str) -> bool:
        return any(state.model == model for state in self.in_phase("in_engine"))

    def work(self) -> Work | None:
        """The jobs that have the GPU, or are about to."""
        wanting = self._wanting_gpu()
        front = foremost(wanting)
        if not front:
            return None
        model, shape = front[0].batch_key
        etas = [state.seconds_left for state in front]
        return Work(
            model=model,
            shape=shape,
            ranks=tuple(state.rank for state in front),
            room=room_in(front),
            seconds=time.monotonic() - self._turn_began_at,
            seconds_left=max((eta for eta in etas if eta is not None), default=None),
            fetching_seconds=min(state.fetching_seconds for state in front),
            can_pause=all(state.can_pause for state in front),
            can_resume=all(state.can_resume for state in front),
        )

    def paused(self) -> dict[Paused, AttemptState]:
        wanting = self._wanting_gpu()
        front = foremost(wanting)
        return {state.as_paused(): state for state in wanting if state not in front and not state.stopping}

    def busy_seconds(self) -> float | None:
        """Until all of its jobs have left the GPU, if that is known."""
        longest: dict[int, float] = {}
        for state in self.in_phase("in_engine"):
            if (left := state.seconds_left) is not None:
                longest[state.precedence] = max(left, longest.get(state.precedence, 0))
        if not longest and self.work():
            return None
        return sum(longest.values())

    def backlog(self) -> Backlog:
        slow_to_fetch = [state for state in self.in_phase("fetching") if state.is_slow_to_fetch]
        return Backlog(slow_to_fetch, publishing=self.in_phase("off_gpu"))

    # What the poller decided.

    def add(self, attempt: Attempt, sharing: Sharing, *, preempting: bool) -> None:
        batch_size = self._batch_sizes.get((attempt.claim.model, attempt.claim.shape), 1)
        precedence = self._highest_precedence() + 1 if preempting else self._highest_precedence()
        self._note_turn()  # a turn that has just ended must be seen to end, in case this job's looks the same
        self._states[attempt.attempt_id] = AttemptState(attempt, precedence, sharing, batch_size)
        self._note_turn()

    def resume(self, attempt_id: str) -> None:
        """Give the GPU to a paused job, and to the jobs of its account that were in its batch."""
        chosen = self._states[attempt_id]
        batch = [state for state in self._wanting_gpu() if state.precedence == chosen.precedence]
        precedence = self._highest_precedence() + 1
        for state in batch:
            if state.rank.account_id == chosen.rank.account_id:
                self._set_precedence(state, precedence)

    # Events.

    def on_start_request(self, start: Start) -> None:
        state = self._states.get(start.attempt_id)
        if state is None or state.phase != "fetching":
            return
        if state.is_slow_to_fetch:
            self._put_last(state)
        state.phase = "ready"
        state.start = start

    def on_stop_request(self, stop: Stop) -> None:
        state = self._states.get(stop.attempt_id)
        if state is None or state.phase == "off_gpu":
            return
        if state.phase == "in_engine":
            state.stopping = True
            self._engine.send(stop)
        else:
            self._turn_away(state)

    def on_report(self, report: JobReport) -> None:
        state = self._states.get(report.attempt_id)
        if state is None:
            return
        if isinstance(report, Stepped):
            report = self._on_step(state, report)
        elif isinstance(report, Rendered):
            state.window_ended_at = time.monotonic()
        state.attempt.deliver(report)

    def on_left(self, attempt_id: str) -> None:
        self._charge()
        if state := self._states.get(attempt_id):
            state.phase = "off_gpu"
            self._forget_if_over(state)

    def on_close(self, attempt_id: str) -> Attempt:
        """An attempt that lost its lease keeps its place until the engine says that it has left."""
        state = self._states[attempt_id]
        state.closed = True
        self._forget_if_over(state)
        return state.attempt

    def on_death(self, cause: str) -> None:
        """End every attempt. Only those that had the GPU can be to blame, and one that had ended ignores this."""
        suspects = [] if self._engine_is_elsewhere() else foremost(self.in_phase("in_engine"))
        self._meter.charge_for_crash(suspects)
        crash = Failure(code="engine_crashed", message=cause)
        shared = len(self.in_phase("in_engine")) > 1
        for state in list(self._states.values()):
            state.attempt.stop()
            if state in suspects:
                state.attempt.deliver(Ended(state.id, "crashed", crash, shared=shared))
            else:
                state.attempt.deliver(Ended(state.id, "stopped"))
            state.phase = "off_gpu"
            self._forget_if_over(state)

    def admit(self) -> None:
        """Let in the load and the attempts that may go."""
        self._charge()
        gpu_meter.update_costs(self.in_phase("in_engine"))
        self._admit_load()
        for state in sorted(self.in_phase("ready"), key=lambda state: -state.precedence):
            if not self._engine.mid_load:
                self._admit_attempt(state)
        self._settle_overtaken()
        self._note_turn()

    def _settle_overtaken(self) -> None:
        """Deal with the jobs in the engine that others have overtaken, but that can't simply wait there."""
        in_engine = self.in_phase("in_engine")
        front = foremost(in_engine)
        for state in in_engine:
            if state in front:
                continue
            if state.decoding:  # it can't be handed back, and is nearly done
                self._set_precedence(state, front[0].precedence)
            elif not state.can_pause and state.can_resume:  # the engine is still running it
                state.hand_back()

    def _admit_load(self) -> None:
        loading = self._engine.loading
        if loading is None or not self._engine.can_send_load():
            return
        if not loading.from_host and self.renders(loading.config.name):
            return  # the version that it replaces still has jobs
        in_the_way = self.in_phase("in_engine")
        if loading.preempting:
            # The engine can't hand a job back in the middle of a load, so only a brief one leaves them paused.
            brief = self._engine.models.cost(loading.config) < PAUSED_SECONDS
            in_the_way = [state for state in in_the_way if not self._may_stay_during_load(state, brief=brief)]
            self._hand_back(in_the_way)
        if not in_the_way:
            self._engine.send_load()

    def _may_stay_during_load(self, state: AttemptState, *, brief: bool) -> bool:
        if state.decoding:
            return False  # a model that has a job can't be dropped to make room, so this is worth waiting for
        return state.can_pause and (brief or not state.can_resume)

    def _admit_attempt(self, state: AttemptState) -> None:
        if not self._engine.models.holds(state.attempt.model.config):
            self._turn_away(state)
            return
        in_engine = self.in_phase("in_engine")
        running = foremost(other for other in in_engine if not other.decoding)
        if running and self._can_join(state, running):
            state.precedence = running[0].precedence
            self._start(state)
            return
        if running and running[0].precedence >= state.precedence:
            if running[0].precedence == state.precedence:
                self._put_last(state)  # the batch that it was claimed for has no room after all
            return
        in_the_way = [other for other in in_engine if not (state.can_pause and other.can_pause)]
        if in_the_way:
            self._hand_back(in_the_way)
        else:
            self._start(state)

    def _start(self, state: AttemptState) -> None:
        assert state.start is not None
        state.phase = "in_engine"
        state.had_gpu_at = time.monotonic()
        self._engine.start(replace(state.start, precedence=state.precedence))
        state.attempt.log.info("attempt_started", model=state.model)

    def _can_join(self, state: AttemptState, batch: list[AttemptState]) -> bool:
        if state.sharing is not Sharing.STACKS_CALLS or room_in(batch) == 0:
            return False
        if any(state.rank.outranks(other.rank) or other.rank.outranks(state.rank) for other in batch):
            return False
        alike = all(other.batch_key == state.batch_key for other in batch)
        return alike and all(other.can_pause for other in self.in_phase("in_engine"))

    def _on_step(self, state: AttemptState, report: Stepped) -> Stepped:
        """Take note of a job's progress. Returns the report with the job's cost."""
        self._charge()
        state.decoding = report.progress.step == report.progress.total_steps
        state.sharing = report.sharing
        if report.batch_size:
            state.batch_size = report.batch_size
            self._batch_sizes[state.batch_key] = report.batch_size
        if len(self._batch_sizes) > KNOWN_SHAPES:
            del self._batch_sizes[next(iter(self._batch_sizes))]
        return gpu_meter.with_cost(state, report)

    def _charge(self) -> None:
        """Account for the time since this was last called. Call it before the GPU changes hands."""
        wanting = self._wanting_gpu()
        for state in foremost(wanting):
            state.had_gpu_at = time.monotonic()
        if self._engine_is_elsewhere():
            self._meter.skip()
        else:
            self._meter.charge(self.in_phase("in_engine"), wanting)

    def _engine_is_elsewhere(self) -> bool:
        """Whether its jobs wait for a load, or for the last call that it makes for another worker."""
        return self._engine.mid_load or self._engine.helping is not None

    def _note_turn(self) -> None:
        front = foremost(self._wanting_gpu())
        turn = (front[0].precedence, front[0].batch_key) if front else None
        if turn != self._turn:
            self._turn = turn
            self._turn_began_at = time.monotonic()

    def _wanting_gpu(self) -> list[AttemptState]:
        placed = self.in_phase("fetching", "ready", "in_engine")
        return [state for state in placed if not (state.decoding or state.is_slow_to_fetch)]

    def _highest_precedence(self) -> int:
        states = self._wanting_gpu() or self.in_phase("in_engine")
        return max((state.precedence for state in states), default=0)

    def _put_last(self, state: AttemptState) -> None:
        others = [other.precedence for other in self._wanting_gpu() if other is not state]
        state.precedence = min(others) - 1 if others else self._highest_precedence()

    def _set_precedence(self, state: AttemptState, precedence: int) -> None:
        state.precedence = precedence
        if state.phase == "in_engine":
            self._engine.send(Promote(state.id, precedence))

    def _hand_back(self, states: list[AttemptState]) -> None:
        for state in states:
            if state.can_resume:
                state.hand_back()

    def _turn_away(self, state: AttemptState) -> None:
        state.phase = "off_gpu"
        state.attempt.deliver(Ended(state.id, "stopped"))

    def _forget_if_over(self, state: AttemptState) -> None:
        if state.closed and state.phase != "in_engine":
            del self._states[state.id]
