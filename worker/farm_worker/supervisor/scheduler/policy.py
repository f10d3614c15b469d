"""The whole scheduling policy: given the queue and what this worker is doing, what should it try next?

in_order     which job is next: rank first, and then accounts take turns
preempts     when a waiting job takes the GPU from the running ones
hands_back   when a paused job goes back to the queue
actions      puts those together. It departs from the order only to save a model switch or to fill
             a batch, only within one tier, and only for a bounded time.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from farm.server.fleet.workers import Rivals
from farm.server.queue.lanes import Lane
from farm.server.queue.rank import Rank
from farm.spec.memory_mode import MemoryMode
from farm_worker.supervisor.scheduler.fair_share import FairShare

DWELL_FACTOR = 10
"""A worker keeps to its work for ten times what a switch costs, so switching takes a tenth of its time at most."""
LONGEST_DWELL = 300
PAUSE_COST = 0.1
"""Seconds lost by pausing a job in place."""
HAND_BACK_COST = 3
"""Seconds lost by handing a job back: its journal is stored, fetched and replayed."""
ENDS_SOON = 2
"""A job with less than this left is not interrupted for another account's turn."""
FETCH_PATIENCE = 0.1
"""How long the GPU stands idle for a job that is fetching its inputs, while another account waits."""
PREEMPTION_SECONDS = 0.5
"""How long a job takes to start by preempting. A worker that is free sooner should have it."""
SHAPE_SECONDS = 30
"""How long a worker may go on filling a batch while a job of another shape is next."""
LOAD_PATIENCE = 600
"""How long a job is left to another worker that is loading its model."""
PAUSED_SECONDS = 10
"""A job that is paused for a more urgent one goes back to the queue after this long."""
PAUSED_TURNS = 3
"""One that is paused for another account's turn may stay for this many turns."""


@dataclass(frozen=True)
class Work:
    """The jobs that have the GPU."""

    model: str
    shape: str
    ranks: tuple[Rank, ...]
    """One for each job."""
    room: int
    """How many more jobs could share their calls."""
    seconds: float
    """Since they got the GPU."""
    seconds_left: float | None
    fetching_seconds: float
    """How long they have been fetching their inputs, or 0 once any of them is ready to render."""
    can_pause: bool
    """Another job may enter the engine while they wait there."""
    can_resume: bool
    """They can be handed back, and lose nothing."""

    @property
    def accounts(self) -> set[int]:
        return {rank.account_id for rank in self.ranks}

    @property
    def tier(self) -> int:
        return max(rank.tier for rank in self.ranks)

    @property
    def leaves_gpu_idle(self) -> bool:
        return self.fetching_seconds > FETCH_PATIENCE


@dataclass(frozen=True)
class Paused:
    """A job that this worker holds, and that waits for the GPU."""

    attempt_id: str
    model: str
    rank: Rank
    seq: int
    has_begun: bool = True
    """It is in the engine. Otherwise it only has its inputs."""
    running: int = 0
    served_at: float = 0
    """This and `running` are a `Lane`'s fields, by which `in_order` sorts the two kinds together."""


@dataclass(frozen=True)
class Situation:
    work: Work | None
    """None also while the last job is only decoding, so that the next is ready when it ends."""
    paused: Sequence[Paused]
    shares: FairShare
    costs: Mapping[str, float]
    """Seconds to get each model onto the device."""
    held: Collection[str]
    """The models that the engine has, on the device or in host memory."""
    settled_seconds: float
    """Since the last model switch."""
    left_seconds: Mapping[int, float]
    """How long it has been leaving a job, known by its `seq`, to other workers."""
    rivals: Callable[[Lane], Rivals]
    expected_seconds: Callable[[Lane], float | None]
    """Of a lane's first job, if its model has been timed."""
    running_elsewhere: Callable[[int], int]
    """How many of an account's jobs other workers hold."""

    def is_warm(self, model: str) -> bool:
        """Whether a model is on the device."""
        return self.costs[model] == 0


@dataclass(frozen=True)
class Take:
    """Claim a lane's first job."""

    lane: Lane
    preempting: bool = False


@dataclass(frozen=True)
class Join:
    """Claim a lane's jobs of the shape that is being rendered."""

    lane: Lane
    shape: str
    most: int


@dataclass(frozen=True)
class Switch:
    """Load a lane's model."""

    lane: Lane


@dataclass(frozen=True)
class Resume:
    """Give the GPU back to a paused job."""

    paused: Paused


@dataclass(frozen=True)
class Leave:
    """Another worker will start it sooner."""

    lane: Lane


Action = Take | Join | Switch | Resume | Leave
Waiting = TypeVar("Waiting", bound=Lane | Paused)


def in_order(waiting: Sequence[Waiting], shares: FairShare) -> list[Waiting]:
    """The highest tier first. Within it accounts take turns, and each orders its own jobs."""
    oldest: dict[int, int] = {}
    for job in waiting:
        oldest[job.rank.account_id] = min(job.seq, oldest.get(job.rank.account_id, job.seq))
    least_ahead = min(oldest, key=shares.lead, default=0)

    def place(job: Waiting) -> tuple[float, ...]:
        account = job.rank.account_id
        return (
            -job.rank.tier,
            shares.owes(account, least_ahead),
            job.running,
            shares.last_served(account),
            job.served_at,
            oldest[account],
            -job.rank.priority,
            job.seq,
        )

    return sorted(waiting, key=place)


def preempts(job: Lane | Paused, work: Work, here: Situation) -> bool:
    """Whether a waiting job takes the GPU from the running ones."""
    if not (work.can_pause or work.can_resume):
        return False
    if any(rank.outranks(job.rank) for rank in work.ranks):
        return False
    if all(job.rank.outranks(rank) for rank in work.ranks):
        return True
    account = job.rank.account_id
    owes_them = any(here.shares.owes(account, other) for other in work.accounts)
    if any(job.rank.outranks(rank) for rank in work.ranks):
        return not owes_them  # it passes its own account's job, in a batch that others share
    if account in work.accounts:
        return False
    if isinstance(job, Lane) and here.is_warm(job.model):
        if work.leaves_gpu_idle:
            return True
        if not owes_them and _is_much_shorter(job, work, here):
            return True
    return _is_its_turn(job, work, here)


def _is_much_shorter(lane: Lane, work: Work, here: Situation) -> bool:
    """A short job needn't wait for a turn to end, if the running ones lose nothing by pausing for it."""
    if work.seconds_left is None or not work.can_pause:
        return False
    seconds = here.expected_seconds(lane)
    return seconds is not None and seconds < min(work.seconds_left, here.shares.turn_seconds) / 2


def _is_its_turn(job: Lane | Paused, work: Work, here: Situation) -> bool:
    """Whether a running account owes the job's account the GPU, and changing over now is worth what it costs."""
    account = job.rank.account_id
    debtors = [other for other in work.accounts if here.shares.owes(other, account)]
    if not debtors:
        return False
    if work.seconds_left is not None and work.seconds_left < ENDS_SOON:
        return False
    if work.seconds < _dwell(PAUSE_COST if work.can_pause else HAND_BACK_COST):
        return False
    if here.settled_seconds < _dwell(here.costs[job.model]):
        return False
    if isinstance(job, Paused):
        return True
    # In a fleet, accounts do better to divide the workers than to take turns on each.
    return here.running_elsewhere(account) <= max(map(here.running_elsewhere, debtors))


def hands_back(job: Paused, paused_seconds: float, work: Work, shares: FairShare, *, others_idle: bool) -> bool:
    """Whether a paused job that can resume goes back to the queue, where any worker may take it."""
    waits_long = work.seconds_left is not None and work.seconds_left > HAND_BACK_COST
    if others_idle and waits_long:
        return True
    if not job.has_begun:
        return False  # its next attempt would lose its place again while it fetched
    if any(rank.outranks(job.rank) for rank in work.ranks):
        return paused_seconds > PAUSED_SECONDS
    return paused_seconds > max(PAUSED_SECONDS, PAUSED_TURNS * shares.turn_seconds)


def actions(lanes: Sequence[Lane], here: Situation) -> Iterator[Action]:
    """What to try, best first. The caller stops at the first action that has an effect."""
    if here.work is None:
        yield from _start(in_order(lanes, here.shares), here)
        return
    yield from _preempt(lanes, here.work, here)
    if here.work.room:
        yield from _fill_batch(in_order(lanes, here.shares), here.work, here)


def _start(lanes: Sequence[Lane], here: Situation) -> Iterator[Action]:
    """For a worker that has nothing to render."""
    for lane in lanes:
        if here.is_warm(lane.model):
            yield Take(lane)
        elif _starts_sooner_elsewhere(lane, here.costs[lane.model], here):
            yield Leave(lane)
        else:
            for other in lanes:
                if here.is_warm(other.model) and _may_pass(other, lane, here):
                    yield Take(other)
            yield Switch(lane)


def _preempt(lanes: Sequence[Lane], work: Work, here: Situation) -> Iterator[Action]:
    waiting: list[Lane | Paused] = [*lanes, *here.paused]
    for job in in_order(waiting, here.shares):
        if not preempts(job, work, here):
            continue
        if isinstance(job, Paused):
            yield Resume(job)
        elif _is_behind_its_own_paused_job(job, here) or _can_join(job, work):
            continue
        elif _is_not_worth_preempting_for(job, work, here):
            yield Leave(job)
        elif job.model in here.held:
            yield Take(job, preempting=True)
        else:
            yield Switch(job)


def _is_not_worth_preempting_for(lane: Lane, work: Work, here: Situation) -> bool:
    """Whether another worker will start the job as soon. A GPU that stands idle yields only to an idle worker."""
    if work.leaves_gpu_idle and here.is_warm(lane.model) and not here.rivals(lane).idle:
        return False
    return _starts_sooner_elsewhere(lane, here.costs[lane.model] + PREEMPTION_SECONDS, here)


def _fill_batch(lanes: Sequence[Lane], work: Work, here: Situation) -> Iterator[Action]:
    """Add jobs in equal parts from each account, but leave idle workers their share."""
    if not here.is_warm(work.model) or any(_is_owed(job, work, here.shares) for job in here.paused):
        return
    peers = []
    for lane in lanes:
        if not _is_peer(lane, work):
            continue
        if not here.is_warm(lane.model) and _starts_sooner_elsewhere(lane, here.costs[lane.model], here):
            yield Leave(lane)
        else:
            peers.append(lane)
    mates = [lane for lane in peers if lane.model == work.model and _may_join_before(lane, peers[0], work, here)]
    jobs = len(work.ranks)
    for lane in mates:
        rivals = here.rivals(lane)
        share = math.ceil((rivals.queued + jobs) / (rivals.idle + 1)) - jobs
        if share > 0:
            yield Join(lane, work.shape, math.ceil(min(work.room, share) / len(mates)))
        else:
            yield Leave(lane)


def _is_owed(job: Paused, work: Work, shares: FairShare) -> bool:
    """Whether a paused job is due the GPU, so that the running batch should be left to end."""
    if any(rank.outranks(job.rank) for rank in work.ranks):
        return False
    return any(shares.owes(account, job.rank.account_id) for account in work.accounts)


def _is_peer(lane: Lane, work: Work) -> bool:
    return not any(lane.rank.outranks(rank) or rank.outranks(lane.rank) for rank in work.ranks)


def _is_behind_its_own_paused_job(lane: Lane, here: Situation) -> bool:
    own = [job for job in here.paused if job.rank.account_id == lane.account_id]
    return not all(lane.rank.outranks(job.rank) for job in own)


def _is_alike(lane: Lane, work: Work) -> bool:
    return lane.model == work.model and lane.shape == work.shape and lane.memory_mode == MemoryMode.NONE


def _can_join(lane: Lane, work: Work) -> bool:
    return work.room > 0 and _is_alike(lane, work) and _is_peer(lane, work)


def _may_join_before(lane: Lane, head: Lane, work: Work, here: Situation) -> bool:
    """Whether a lane may add to the batch, given the lane that is next in order."""
    if not here.is_warm(head.model):
        return _may_pass(lane, head, here)
    if _is_alike(head, work):
        return True
    if head.rank.outranks(lane.rank):
        return False
    head_has_had_a_turn = head.served_at >= head.ready_at
    return head_has_had_a_turn and work.seconds <= SHAPE_SECONDS


def _may_pass(warm: Lane, head: Lane, here: Situation) -> bool:
    """Whether a warm model's lane may go before the head, whose model would have to be loaded."""
    if head.rank.outranks(warm.rank):
        return False
    if here.settled_seconds < _dwell(here.costs[head.model]):
        return True
    # An account gains nothing if workers swap places, so long as someone is serving that model.
    rivals = here.rivals(head)
    return warm.account_id == head.account_id and rivals.warm + rivals.loading > 0


def _dwell(cost: float) -> float:
    """How long a worker keeps to its work before a change that costs that many seconds."""
    return min(DWELL_FACTOR * cost, LONGEST_DWELL)


def _starts_sooner_elsewhere(lane: Lane, delay: float, here: Situation) -> bool:
    """Whether other workers will have started all of a model's jobs before this one could start any.

    Their word is not taken for long, since they may have frozen or have other things to do.
    """
    rivals = here.rivals(lane)
    count = rivals.warm + rivals.loading
    patience = LOAD_PATIENCE if rivals.loading else 2 * delay + 2
    if not count or here.left_seconds.get(lane.seq, 0) > patience:
        return False
    first_start = math.inf if rivals.free_in is None else rivals.free_in
    if rivals.loading:
        first_start = min(first_start, delay / 2)
    later_rounds = math.ceil(rivals.queued / count) - 1
    if later_rounds <= 0:
        return first_start < delay
    return first_start + later_rounds * (rivals.job_seconds or math.inf) < delay
