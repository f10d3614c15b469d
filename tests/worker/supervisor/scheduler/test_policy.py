"""The scheduling policy, with no database."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.server.fleet.workers import Rivals
from farm.server.queue.lanes import Lane
from farm.server.queue.rank import Rank
from farm_worker.supervisor.scheduler import policy
from farm_worker.supervisor.scheduler.fair_share import FairShare
from farm_worker.supervisor.scheduler.policy import Join, Leave, Paused, Resume, Situation, Switch, Take, Work

TURN = 10
ORDINARY = 10
GRANTED = 1000
WARM = Lane(
    model="warm",
    version=1,
    account_id=1,
    priority=0,
    seq=9,
    shape="a",
    memory_mode=0,
    ready_at=0,
    served_at=1,
    running=0,
    cap=0,
    ceiling=ORDINARY,
    job_id="job_9",
)
COLD = replace(WARM, model="cold", seq=1)
NEIGHBOUR = replace(WARM, account_id=2, shape="b", seq=20)
NO_RIVALS = Rivals(warm=0, idle=0, loading=0, free_in=None, queued=100, job_seconds=None)
COSTS = {"warm": 0, "cold": 10}
BATCH = Work(
    "warm",
    "a",
    (WARM.rank,),
    room=15,
    seconds=0,
    seconds_left=None,
    fetching_seconds=0,
    can_pause=True,
    can_resume=True,
)
LONG_JOB = replace(BATCH, room=0, seconds=20, seconds_left=3600)


def after(seconds_by_account):
    """The shares once accounts have used so much while others waited."""
    shares = FairShare(TURN)
    shares.queued = {1, 2}
    for account, seconds in seconds_by_account.items():
        shares.charge(account, seconds)
    return shares


def first(*lanes, work=None, settled=0, rivals=NO_RIVALS, left=0, shares=None, paused=(), elsewhere=None, takes=None):
    """The first action that the policy would try."""
    here = Situation(
        work=work,
        paused=paused,
        shares=shares or FairShare(TURN),
        costs=COSTS,
        held=["warm"],
        settled_seconds=settled,
        left_seconds={lane.seq: left for lane in lanes},
        rivals=lambda lane: rivals,
        expected_seconds=takes if callable(takes) else lambda lane: takes,
        running_elsewhere=lambda account: (elsewhere or {}).get(account, 0),
    )
    return next(policy.actions(lanes, here), None)


def test_a_worker_keeps_to_its_warm_model_for_ten_loads_and_never_against_priority():
    urgent = replace(COLD, priority=1)
    assert first(WARM, COLD, settled=99) == Take(WARM)
    assert first(WARM, COLD, settled=101) == Switch(COLD)
    assert first(WARM, urgent) == Switch(urgent)


def test_it_stays_for_good_only_if_the_other_model_is_being_served_for_the_same_account():
    served = replace(NO_RIVALS, warm=1, free_in=60)
    neighbours = replace(COLD, account_id=2)
    assert first(WARM, COLD, settled=999, rivals=served) == Take(WARM)
    assert first(WARM, neighbours, settled=999, rivals=served) == Switch(neighbours)


def test_a_cold_worker_leaves_jobs_that_a_warm_one_will_start_sooner_but_not_for_ever():
    soon = replace(NO_RIVALS, warm=1, free_in=3, queued=2, job_seconds=4)
    assert first(COLD, rivals=soon) == Leave(COLD)
    for late in (replace(soon, free_in=7), replace(soon, queued=3), replace(soon, job_seconds=None)):
        assert first(COLD, rivals=late) == Switch(COLD)
    assert first(COLD, rivals=soon, left=30) == Switch(COLD)


def test_only_as_many_workers_load_a_model_as_there_are_jobs():
    assert first(COLD, rivals=replace(NO_RIVALS, loading=2, queued=2)) == Leave(COLD)
    assert first(COLD, rivals=replace(NO_RIVALS, loading=2, queued=3)) == Switch(COLD)


def test_an_urgent_job_preempts_unless_work_would_be_lost_or_an_idle_worker_has_its_model():
    urgent = replace(WARM, priority=1, shape="b")
    urgent_and_cold = replace(COLD, priority=1)
    idle_rival = replace(NO_RIVALS, warm=1, idle=1, free_in=0, queued=1)
    assert first(WARM, work=LONG_JOB) is None
    assert first(urgent, work=LONG_JOB) == Take(urgent, preempting=True)
    assert first(urgent_and_cold, work=LONG_JOB) == Switch(urgent_and_cold)
    assert first(urgent, work=replace(LONG_JOB, can_pause=False, can_resume=False)) is None
    assert first(urgent, work=LONG_JOB, rivals=idle_rival) == Leave(urgent)


def test_priority_passes_another_account_only_by_a_grant():
    ordinary = replace(NEIGHBOUR, priority=10, served_at=2)
    granted = replace(ordinary, ceiling=GRANTED)
    assert first(WARM, ordinary) == Take(WARM)
    assert first(ordinary, work=LONG_JOB) is None
    assert first(WARM, granted) == Take(granted)
    assert first(granted, work=LONG_JOB) == Take(granted, preempting=True)


def test_any_account_may_put_its_jobs_behind_the_others():
    background = replace(NEIGHBOUR, priority=-1, served_at=0)
    assert first(background, WARM) == Take(WARM)
    assert first(background, work=LONG_JOB, shares=after({1: 60})) is None


def test_a_long_job_gives_way_to_another_account_once_it_has_had_its_turn():
    assert first(NEIGHBOUR, work=LONG_JOB, shares=after({1: 4})) is None
    assert first(NEIGHBOUR, work=LONG_JOB, shares=after({1: 5})) == Take(NEIGHBOUR, preempting=True)
    assert first(NEIGHBOUR, work=replace(LONG_JOB, seconds_left=1), shares=after({1: 5})) is None
    assert first(WARM, work=LONG_JOB, shares=after({1: 60})) is None


def test_time_that_nobody_waited_through_is_not_owed():
    shares = FairShare(TURN)
    shares.charge(1, 3600)
    assert not shares.owes(1, 2)


def test_a_short_job_passes_another_accounts_long_one_at_once_while_its_account_is_within_its_share():
    just_begun = replace(LONG_JOB, seconds=0)
    assert first(NEIGHBOUR, work=just_begun, takes=1) == Take(NEIGHBOUR, preempting=True)
    assert first(NEIGHBOUR, work=just_begun, takes=1, shares=after({2: 5})) is None
    assert first(NEIGHBOUR, work=just_begun, takes=6) is None
    assert first(NEIGHBOUR, work=replace(just_begun, seconds_left=1.5), takes=1) is None
    assert first(NEIGHBOUR, work=replace(just_begun, can_pause=False), takes=1) is None


def test_the_gpu_doesnt_wait_for_one_accounts_inputs_while_another_has_work():
    fetching = replace(LONG_JOB, fetching_seconds=0.2, seconds=0.2, seconds_left=None)
    assert first(NEIGHBOUR, work=fetching) == Take(NEIGHBOUR, preempting=True)
    assert first(WARM, work=fetching) is None
    assert first(replace(NEIGHBOUR, model="cold"), work=fetching) is None
    assert first(work=fetching, paused=[Paused("paused", "warm", NEIGHBOUR.rank, seq=3)]) is None


def test_a_gpu_that_waits_for_inputs_leaves_a_job_only_to_an_idle_worker():
    fetching = replace(LONG_JOB, fetching_seconds=0.2, seconds=0.2, seconds_left=None)
    soon_free = replace(NO_RIVALS, warm=1, free_in=0.2, queued=1)
    assert first(NEIGHBOUR, work=fetching, rivals=soon_free) == Take(NEIGHBOUR, preempting=True)
    assert first(NEIGHBOUR, work=fetching, rivals=replace(soon_free, idle=1, free_in=0)) == Leave(NEIGHBOUR)


def test_a_batch_is_not_refilled_while_its_account_owes_a_paused_job():
    paused = [Paused("paused", "warm", NEIGHBOUR.rank, seq=3)]
    ending = replace(BATCH, seconds=20, seconds_left=1)
    assert first(WARM, work=ending, paused=paused, shares=after({1: 1})) == Join(WARM, "a", 15)
    assert first(WARM, work=ending, paused=paused, shares=after({1: 5})) is None


def test_a_turn_lasts_until_the_switch_is_worth_its_cost():
    cold = replace(NEIGHBOUR, model="cold")
    must_leave = replace(LONG_JOB, can_pause=False)
    shares = after({1: 60})
    assert first(cold, work=LONG_JOB, settled=99, shares=shares) is None
    assert first(cold, work=replace(LONG_JOB, seconds=2), settled=101, shares=shares) == Switch(cold)
    assert first(NEIGHBOUR, work=replace(must_leave, seconds=29), shares=shares) is None
    assert first(NEIGHBOUR, work=replace(must_leave, seconds=31), shares=shares) == Take(NEIGHBOUR, preempting=True)


def test_accounts_divide_a_fleet_rather_than_take_turns_on_every_worker():
    shares = after({1: 60})
    assert first(NEIGHBOUR, work=LONG_JOB, shares=shares, elsewhere={1: 3, 2: 4}) is None
    assert first(NEIGHBOUR, work=LONG_JOB, shares=shares, elsewhere={1: 4, 2: 3}) == Take(NEIGHBOUR, preempting=True)


def test_a_paused_job_goes_on_before_its_account_starts_another():
    paused = Paused("paused", "warm", NEIGHBOUR.rank, seq=3)
    assert first(NEIGHBOUR, work=LONG_JOB, shares=after({1: 60}), paused=[paused]) == Resume(paused)


def test_a_paused_job_is_handed_back_when_it_would_do_better_in_the_queue():
    paused = Paused("paused", "warm", NEIGHBOUR.rank, seq=3)
    urgent = replace(LONG_JOB, ranks=(Rank(1, 5, GRANTED),))

    def hands_back(seconds, work, others_idle=False):
        return policy.hands_back(paused, seconds, work, FairShare(TURN), others_idle=others_idle)

    assert [hands_back(seconds, urgent) for seconds in (9, 11)] == [False, True]
    assert [hands_back(seconds, LONG_JOB) for seconds in (29, 31)] == [False, True]
    assert hands_back(1, LONG_JOB, others_idle=True)
    assert not hands_back(1, replace(LONG_JOB, seconds_left=1), others_idle=True)


def test_a_job_that_was_slow_to_fetch_is_kept_unless_another_worker_is_idle():
    ready = Paused("ready", "warm", WARM.rank, seq=3, has_begun=False)
    assert not policy.hands_back(ready, 3600, LONG_JOB, FairShare(TURN), others_idle=False)
    assert policy.hands_back(ready, 1, LONG_JOB, FairShare(TURN), others_idle=True)


def test_an_account_that_crashed_the_engine_waits_until_the_others_have_had_that_time():
    shares = FairShare(TURN)
    shares.queued = {1, 2}
    shares.penalise(1, 60)
    shares.charge(2, 50)
    assert shares.owes(1, 2)
    shares.charge(2, 20)
    assert shares.owes(2, 1)


def test_a_batch_is_filled_in_one_go_but_idle_workers_keep_their_share():
    assert first(WARM, work=BATCH) == Join(WARM, "a", 15)
    assert first(WARM, work=BATCH, rivals=replace(NO_RIVALS, warm=3, idle=3, queued=15)) == Join(WARM, "a", 3)
    assert first(WARM, work=BATCH, rivals=replace(NO_RIVALS, warm=1, idle=1, queued=1)) == Leave(WARM)


def test_filling_passes_over_another_shape_for_a_while_but_never_an_account_that_has_had_no_turn():
    other = replace(NEIGHBOUR, seq=1)
    assert first(WARM, other, work=BATCH).shape == "a"
    assert first(WARM, other, work=replace(BATCH, seconds=31)) is None
    assert first(WARM, replace(other, served_at=0, ready_at=0.5), work=BATCH) is None


@st.composite
def queues(draw):
    lanes = []
    for account in draw(st.sets(st.integers(1, 3), min_size=1)):
        facts = {
            "account_id": account,
            "ceiling": draw(st.sampled_from([ORDINARY, GRANTED])),
            "served_at": draw(st.floats(0, 9)),
            "running": draw(st.integers(0, 2)),
        }
        for model in draw(st.sets(st.sampled_from(list(COSTS)), min_size=1)):
            job = {"priority": draw(st.integers(-1, 2)), "shape": draw(st.sampled_from("ab")), "seq": len(lanes)}
            lanes.append(replace(WARM, model=model, **facts, **job))
    return lanes


@given(queues(), st.floats(0, 999), st.none() | st.just(BATCH))
def test_a_lone_worker_never_takes_an_outranked_job_and_in_the_end_takes_the_very_head(lanes, settled, work):
    step = first(*lanes, settled=settled, work=work)
    assert work or step
    assert step is None or not any(lane.rank.outranks(step.lane.rank) for lane in lanes if lane.rank.tier >= 0)
    assert first(*lanes, settled=policy.LONGEST_DWELL).lane == policy.in_order(lanes, FairShare(TURN))[0]


@given(st.lists(st.sampled_from([1, 3, 8, 40, 10_000]), min_size=2, max_size=4))
def test_accounts_get_equal_time_however_long_their_jobs_are(job_seconds):
    """Each account always has a job waiting, and the worker is simulated second by second."""
    lanes = [replace(WARM, account_id=account, seq=account) for account in range(len(job_seconds))]
    shares = FairShare(TURN)
    shares.queued = range(len(lanes))
    left = list(job_seconds)
    used = Counter()
    waited = Counter()
    running = None
    for _ in range(400):
        work = running and replace(LONG_JOB, ranks=(running.rank,), seconds_left=left[running.account_id])
        if step := first(*lanes, work=work, shares=shares, takes=lambda lane: left[lane.account_id]):
            running = step.lane
        account = running.account_id
        shares.charge(account, 1)
        used[account] += 1
        waited.update(lane.account_id for lane in lanes)
        waited[account] = 0
        assert max(waited.values()) <= 1.5 * TURN * (len(lanes) - 1)
        left[account] -= 1
        if left[account] == 0:
            left[account] = job_seconds[account]
            running = None
    assert min(used[lane.account_id] for lane in lanes) == pytest.approx(400 / len(lanes), rel=0.5)
