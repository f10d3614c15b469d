"""When each good job arrives and each fault strikes. It follows from the seed alone, so two runs compare.

Nothing in it waits for the farm. A slow farm gets its jobs at the same moments, and the delay shows.
"""

import random
from dataclasses import dataclass

from bench.chaos.faults import FAULTS, NEED_A_LONG_JOB, Strike
from bench.chaos.good_account import COLOURS, KINDS, Order
from bench.chaos.testbed import WORKERS
from tests.support.attempts import DAMAGES

LONG_JOB_LEAD_SECONDS = 1
LONG_JOB_SECONDS = 6
"""Faults that are closer together than this share one long job."""


@dataclass(frozen=True)
class Schedule:
    seconds: float
    arrivals: list[tuple[float, Order]]
    strikes: list[tuple[float, Strike]]


def make_schedule(seed, *, jobs, seconds, rounds):
    dice = random.Random(seed)
    strikes = _strikes(dice, seconds, rounds)
    arrivals = _long_jobs_for(strikes)
    shares = [kind.share for kind in KINDS.values()]
    each_once = [name for name, kind in KINDS.items() if kind.share]
    kinds = [*each_once, *dice.choices(list(KINDS), shares, k=jobs)]
    arrivals += [(dice.uniform(0, seconds), Order(kind, dice.choice(COLOURS))) for kind in kinds]
    return Schedule(seconds, sorted(arrivals[:jobs], key=lambda arrival: arrival[0]), strikes)


def _long_jobs_for(strikes):
    """The farm is often idle, so a fault that is meant to hit a render brings one along."""
    moments = []
    for moment, strike in strikes:
        is_provided_for = moments and moment - moments[-1] < LONG_JOB_SECONDS
        if strike.fault in NEED_A_LONG_JOB and not is_provided_for:
            moments.append(moment)
    order = Order("long and journalled", COLOURS[0])
    return [(max(0, moment - LONG_JOB_LEAD_SECONDS), order) for moment in moments]


def _strikes(dice, seconds, rounds):
    """Each round has every fault once, in a new order. They are evenly spaced."""
    faults = [fault for _ in range(rounds) for fault in dice.sample(FAULTS, len(FAULTS))]
    first_manner = dice.randrange(len(DAMAGES))
    strikes = []
    for index, fault in enumerate(faults):
        round_number = index // len(FAULTS)
        manner = DAMAGES[(first_manner + FAULTS.index(fault) + round_number) % len(DAMAGES)]
        moment = (index + 0.5) * seconds / len(faults)
        strikes.append((moment, Strike(fault, dice.choice(WORKERS), manner)))
    return strikes
