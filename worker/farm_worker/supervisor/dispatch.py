"""The scheduling policy: given the queue's lanes and what this worker is doing, what should it try next?

Priority comes first. Then accounts take turns. A worker departs from that order only to save a model switch or to fill
a stacked call, only within one priority, and only for a bounded time.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from farm.server.fleet.workers import Rivals
from farm.server.queue.lanes import Lane

DWELL_FACTOR, LONGEST_DWELL = 10, 300
"""A worker keeps to its warm models for ten times what a switch costs, so switching takes a tenth of it at most."""
SHAPE_SECONDS = 30
"""How long it may go on filling a stack while a job of another shape is next."""
PREEMPTION_SECONDS = 0.5
"""What pausing a job is taken to cost: a worker that is free sooner should have the urgent one."""
LOAD_PATIENCE = 600


@dataclass(frozen=True)
class Work:
    """The jobs that have the GPU's turns."""

    model: str
    shape: str
    priority: int
    jobs: int
    room: int
    seconds: float
    """Since the worker turned to this shape."""
    yields: bool
    """They can be paused or handed back, and lose nothing."""


@dataclass(frozen=True)
class Situation:
    work: Work | None
    """None also while the last job is only decoding, so that the next is ready when it ends."""
    costs: Mapping[str, float]
    """Seconds to get each model onto the device."""
    settled_seconds: float
    """Since the last switch."""
    left_seconds: Mapping[int, float]
    """How long it has been leaving a job, known by its `seq`, to other workers."""


@dataclass(frozen=True)
class Take:
    lane: Lane
    joining: str | None = None
    most: int = 1


@dataclass(frozen=True)
class Switch:
    lane: Lane


@dataclass(frozen=True)
class Leave:
    """Another worker will start it sooner."""

    lane: Lane


Step = Take | Switch | Leave
Scout = Callable[[Lane], Rivals]


def turn(lane: Lane) -> tuple[int, int, float, int]:
    """Within a priority: the account with the fewest jobs running, then the one served longest ago; then age."""
    return -lane.priority, lane.running, lane.served_at, lane.seq


def steps(lanes: Sequence[Lane], here: Situation, scout: Scout) -> Iterator[Step]:
    """Best first. The caller stops at a `Switch`, or at a `Take` that gets something."""
    work = here.work
    least = work.priority + (work.room == 0) if work else -math.inf
    lanes = sorted((lane for lane in lanes if lane.priority >= least), key=turn)
    for lane in lanes:
        urgent = work is not None and lane.priority > work.priority
        cost = here.costs[lane.model]
        delay = cost + PREEMPTION_SECONDS * urgent
        if delay and _sooner(scout(lane), delay, here.left_seconds.get(lane.seq, 0)):
            yield Leave(lane)
        elif work and urgent:
            if work.yields:
                yield Switch(lane) if cost else Take(lane)
            return
        elif work:
            yield from _join(lane, lanes, work, here, scout)
            return
        elif cost:
            yield from (
                Take(other) for other in lanes if not here.costs[other.model] and _stays(other, lane, here, scout)
            )
            yield Switch(lane)
            return
        else:
            yield Take(lane)


def _sooner(rivals: Rivals, delay: float, waited: float) -> bool:
    """Whether other workers will have started all of a model's jobs before this one could start any.

    Their word is not taken for long, since they may have frozen or have other things to do.
    """
    count = rivals.warm + rivals.loading
    if not count or waited > (LOAD_PATIENCE if rivals.loading else 2 * delay + 2):
        return False
    first = min(math.inf if rivals.free_in is None else rivals.free_in, delay / 2 if rivals.loading else math.inf)
    rounds = math.ceil(rivals.queued / count) - 1
    return first + (rounds * (rivals.job_seconds or math.inf) if rounds > 0 else 0) < delay


def _stays(warm: Lane, head: Lane, here: Situation, scout: Scout) -> bool:
    """Whether a warm model's lane may go before the head, whose model would have to be loaded."""
    if warm.priority < head.priority:
        return False
    if here.settled_seconds < min(DWELL_FACTOR * here.costs[head.model], LONGEST_DWELL):
        return True
    # An account gains nothing if workers swap places, so long as someone is serving that model.
    rivals = scout(head)
    return warm.account_id == head.account_id and rivals.warm + rivals.loading > 0


def _join(head: Lane, lanes: Sequence[Lane], work: Work, here: Situation, scout: Scout) -> Iterator[Step]:
    """Fill the stack, in equal parts from each account, but leave idle workers their share."""
    mates = [lane for lane in lanes if lane.model == work.model and lane.priority == work.priority]
    if not mates or here.costs[work.model]:
        return
    if here.costs[head.model]:
        mates = [lane for lane in mates if _stays(lane, head, here, scout)]
    elif (head.model, head.shape, head.thrift) != (work.model, work.shape, 0):
        unserved = head.served_at < head.ready_at
        mates = [] if unserved or work.seconds > SHAPE_SECONDS else mates
    for lane in mates:
        rivals = scout(lane)
        share = math.ceil((rivals.queued + work.jobs) / (rivals.idle + 1)) - work.jobs
        yield Take(lane, work.shape, math.ceil(min(work.room, share) / len(mates))) if share > 0 else Leave(lane)
