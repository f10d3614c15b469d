"""Reads the queue, asks the policy what to do, and does it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Protocol

from farm.server.db import Tx
from farm.server.fleet import workers
from farm.server.fleet.workers import Rivals
from farm.server.jobs import claim
from farm.server.jobs.claim import Claim, Claimant
from farm.server.queue import lanes, timings
from farm.server.queue.lanes import Lane
from farm.server.services import Services
from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.scheduler import policy
from farm_worker.supervisor.scheduler.admission import Admission
from farm_worker.supervisor.scheduler.catalogue import Catalogue
from farm_worker.supervisor.scheduler.fair_share import FairShare
from farm_worker.supervisor.scheduler.policy import Action, Join, Leave, Resume, Situation, Switch, Take, Work

POLL_SECONDS = 1
SOON_SECONDS = 0.2
FLEET_GLANCES_A_SECOND = 20
"""Busy workers share this rate, down to one glance a second each."""
COUNT_WORKERS_SECONDS = 10
SOMEONE_IS_DECIDING = Rivals(warm=0, idle=0, loading=1, free_in=None, queued=1, job_seconds=None)
"""While another worker decides whether to load a model, it is taken to be loading it."""


class Begin(Protocol):
    def __call__(self, claim: Claim, *, preempting: bool) -> None: ...


@dataclass
class Outcome:
    """What one look at the queue came to."""

    action: Action | None = None
    """The one that had an effect."""
    claims: list[Claim] = field(default_factory=list)
    newly_left: list[Lane] = field(default_factory=list)
    """Lanes that it has just left to others. This worker may have consumed the message that was meant to wake one."""
    look_again_soon: bool = False


class Poller:
    def __init__(
        self,
        services: Services,
        worker_id: str,
        engine: EngineClient,
        admission: Admission,
        catalogue: Catalogue,
        shares: FairShare,
    ) -> None:
        self._services = services
        self._worker_id = worker_id
        self._engine = engine
        self._admission = admission
        self._catalogue = catalogue
        self._shares = shares
        self._poll_at = 0.0
        self._review_paused_at = 0.0
        self._room: float = 0
        self._glance_at = 0.0
        self._glance_seconds: float = POLL_SECONDS
        self._count_workers_at = 0.0
        self._left_since: dict[int, float] = {}

    def hurry(self) -> None:
        self._poll_at = 0

    def on_window_end(self) -> None:
        """Look at the queue now: a job that can neither pause nor resume gives way only as a window ends."""
        work = self._admission.work()
        if work and not work.can_pause:
            self.hurry()

    def has_room(self) -> bool:
        return _room(self._admission.work()) > 0

    def poll(self, begin: Begin) -> bool:
        """Look at the queue if it is time to. A busy worker looks too, for a job that may preempt.

        Returns whether it looked.
        """
        work = self._admission.work()
        if not self._should_look(work):
            return False
        with self._services.db.begin() as tx:
            outcome = self._try_actions(tx, work)
        self._carry_out(outcome, begin)
        return True

    def review_paused(self) -> None:
        """Hand back the paused jobs that would do better in the queue."""
        paused = self._admission.paused()
        work = self._admission.work()
        now = time.monotonic()
        if not paused or work is None or now < self._review_paused_at:
            return
        self._review_paused_at = now + POLL_SECONDS
        with self._services.db.read() as tx:
            models = {job.model for job in paused}
            idle = {model: workers.other_takers(tx, self._worker_id, model, idle=True) for model in models}
        for job, state in paused.items():
            waited = now - state.had_gpu_at
            if state.can_resume and policy.hands_back(job, waited, work, self._shares, others_idle=idle[job.model]):
                state.hand_back()

    def _should_look(self, work: Work | None) -> bool:
        now = time.monotonic()
        gained_room = _room(work) > self._room
        self._room = _room(work)
        is_due = gained_room or now >= self._poll_at
        if is_due:
            self._poll_at = now + POLL_SECONDS
        if work is None:
            return is_due
        if is_due and (work.room or self._admission.paused()):
            return True
        ends_soon = work.seconds_left is not None and work.seconds_left < 2 * self._glance_seconds
        if is_due or (now >= self._glance_at and not ends_soon):
            return self._glance(work, for_priority=is_due)
        return False

    def _glance(self, work: Work, *, for_priority: bool) -> bool:
        """Whether anything is queued that might preempt. It is much cheaper than reading the lanes.

        A full worker hears no messages, so this is how it learns of another account's job.
        """
        now = time.monotonic()
        self._glance_at = now + self._glance_seconds
        with self._services.db.read() as tx:
            if now >= self._count_workers_at:
                self._count_workers_at = now + COUNT_WORKERS_SECONDS
                self._glance_seconds = min(max(workers.taking(tx), 1) / FLEET_GLANCES_A_SECOND, POLL_SECONDS)
            if lanes.any_besides(tx, work.accounts):
                return True
            self._shares.queued = ()
            return for_priority and lanes.any_above(tx, min(rank.tier for rank in work.ranks))

    def _try_actions(self, tx: Tx, work: Work | None) -> Outcome:
        open_lanes = self._open_lanes(tx)
        self._shares.queued = {lane.account_id for lane in open_lanes}
        now = time.monotonic()
        self._left_since = {lane.seq: self._left_since[lane.seq] for lane in open_lanes if lane.seq in self._left_since}
        claimant = Claimant(self._worker_id, self._engine.gpu_mb, self._services.settings.lease_seconds)
        outcome = Outcome()
        for action in policy.actions(open_lanes, self._situation(tx, open_lanes, work)):
            match action:
                case Take(lane):
                    outcome.claims = claim.take(tx, claimant, lane)
                    outcome.look_again_soon |= not outcome.claims
                case Join(lane, shape, most):
                    outcome.claims = claim.take(tx, claimant, lane, shape, most)
                case Switch(lane):
                    workers.announce_load(tx, self._worker_id, lane.model)
                case Leave(lane):
                    outcome.look_again_soon = True
                    if lane.seq not in self._left_since:
                        self._left_since[lane.seq] = now
                        outcome.newly_left.append(lane)
            if outcome.claims or isinstance(action, Switch | Resume):
                outcome.action = action
                break
        return outcome

    def _open_lanes(self, tx: Tx) -> list[Lane]:
        """The lanes that this worker could take a job from."""
        stalled = self._admission.backlog().stalled_accounts
        found = [lane for lane in lanes.open_to(tx, self._engine.gpu_mb) if lane.account_id not in stalled]
        catalogue = self._catalogue
        outdated = not all(catalogue.knows(lane.model, lane.version) for lane in found)
        if outdated or catalogue.is_stale():
            catalogue.refresh(tx, self._engine.gpu_mb)
        return [lane for lane in found if catalogue.knows(lane.model, lane.version) and self._can_serve(lane.model)]

    def _can_serve(self, model: str) -> bool:
        if not self._catalogue.takes(model):
            return False
        config = self._catalogue.configs[model]
        if self._engine.models.holds(config):
            return True
        older_version_has_jobs = self._admission.renders(model)
        return not (older_version_has_jobs or self._engine.is_fetching(config))

    def _situation(self, tx: Tx, open_lanes: Sequence[Lane], work: Work | None) -> Situation:
        engine = self._engine
        costs = {name: engine.models.cost(loaded.config) for name, loaded in engine.models.by_name().items()}
        costs |= {lane.model: engine.models.cost(self._catalogue.configs[lane.model]) for lane in open_lanes}
        paused = [job for job in self._admission.paused() if job.model in costs]
        if work:
            costs.setdefault(work.model, math.inf)  # it was dropped, and its job is about to be turned away
        now = time.monotonic()
        return Situation(
            work=work,
            paused=paused,
            shares=self._shares,
            costs=costs,
            held={lane.model for lane in open_lanes if engine.models.holds(self._catalogue.configs[lane.model])},
            settled_seconds=now - engine.models.switched_at,
            left_seconds={seq: now - since for seq, since in self._left_since.items()},
            rivals=self._rivals_reader(tx, costs),
            expected_seconds=lambda lane: timings.expected_seconds(tx, lane.job_id),
            running_elsewhere=self._running_elsewhere_reader(tx),
        )

    def _rivals_reader(self, tx: Tx, costs: dict[str, float]) -> Callable[[Lane], Rivals]:
        @cache
        def read(model: str, priority: int) -> Rivals:
            # Workers decide one at a time, or every idle one would load a model for the same job.
            if costs[model] and not tx.try_lock(f"load {model}"):
                return SOMEONE_IS_DECIDING
            return workers.rivals(tx, self._worker_id, model, priority)

        def with_spare_parts(lane: Lane) -> Rivals:
            rivals = read(lane.model, lane.priority)
            if not lane.spare_parts or rivals is SOMEONE_IS_DECIDING:
                return rivals
            part_seconds = timings.expected_seconds(tx, lane.job_id)
            return replace(rivals, queued=rivals.queued + lane.spare_parts, job_seconds=part_seconds)

        return with_spare_parts

    def _running_elsewhere_reader(self, tx: Tx) -> Callable[[int], int]:
        held_here = Counter(attempt.claim.account_id for attempt in self._admission.attempts())

        @cache
        def read(account_id: int) -> int:
            return max(0, lanes.running(tx, account_id) - held_here[account_id])

        return read

    def _carry_out(self, outcome: Outcome, begin: Begin) -> None:
        """Act on an outcome. This follows the commit, so that nothing is begun that Postgres doesn't know of."""
        action = outcome.action
        for claimed in outcome.claims:
            begin(claimed, preempting=isinstance(action, Take) and action.preempting)
            if claimed.lease.attempt == 1:  # the job's submission woke only one worker
                for _ in range(claimed.parts - 1):
                    self._services.bus.job_queued(claimed.model, claimed.lease.job_id)
        for lane in outcome.newly_left:
            self._services.bus.job_queued(lane.model, lane.job_id)
        if isinstance(action, Switch):
            self._engine.load(self._catalogue.configs[action.lane.model], preempting=True)
        elif isinstance(action, Resume):
            self._admission.resume(action.paused.attempt_id)
        self._room = _room(self._admission.work())
        if outcome.claims and self._room:
            self.hurry()  # after the next event: one of those jobs is about to be ready
        elif outcome.look_again_soon:
            self._poll_at = time.monotonic() + SOON_SECONDS


def _room(work: Work | None) -> float:
    """How many more jobs the worker could run now."""
    return work.room if work else math.inf
