"""The scheduling policy, with no database."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from farm.server.fleet.workers import Rivals
from farm.server.queue.lanes import Lane
from farm_worker.supervisor.dispatch import LONGEST_DWELL, Leave, Situation, Switch, Take, Work, steps, turn

WARM = Lane("warm", 1, account_id=1, priority=0, seq=9, shape="a", thrift=0, ready_at=0, served_at=1, running=0, cap=0)
COLD = replace(WARM, model="cold", seq=1)
ALONE = Rivals(warm=0, idle=0, loading=0, free_in=None, queued=100, job_seconds=None)
STACK = Work("warm", "a", priority=0, jobs=1, room=15, seconds=0, yields=True)
COSTS = {"warm": 0, "cold": 10}


def first(*lanes, work=None, settled=0, rivals=ALONE, left=0):
    here = Situation(work, COSTS, settled, {lane.seq: left for lane in lanes})
    return next(steps(lanes, here, lambda lane: rivals), None)


def test_a_worker_keeps_to_its_warm_model_for_ten_loads_and_never_against_priority():
    assert first(WARM, COLD, settled=99) == Take(WARM)
    assert first(WARM, COLD, settled=101) == Switch(COLD)
    assert first(WARM, urgent := replace(COLD, priority=1)) == Switch(urgent)


def test_it_stays_for_good_only_if_the_other_model_is_being_served_for_the_same_account():
    served = replace(ALONE, warm=1, free_in=60)
    assert first(WARM, COLD, settled=999, rivals=served) == Take(WARM)
    assert first(WARM, other := replace(COLD, account_id=2), settled=999, rivals=served) == Switch(other)


def test_a_cold_worker_leaves_jobs_that_a_warm_one_will_start_sooner_but_not_for_ever():
    soon = replace(ALONE, warm=1, free_in=3, queued=2, job_seconds=4)
    assert first(COLD, rivals=soon) == Leave(COLD)
    for late in (replace(soon, free_in=7), replace(soon, queued=3), replace(soon, job_seconds=None)):
        assert first(COLD, rivals=late) == Switch(COLD)
    assert first(COLD, rivals=soon, left=30) == Switch(COLD)


def test_only_as_many_workers_load_a_model_as_there_are_jobs():
    assert first(COLD, rivals=replace(ALONE, loading=2, queued=2)) == Leave(COLD)
    assert first(COLD, rivals=replace(ALONE, loading=2, queued=3)) == Switch(COLD)


def test_an_urgent_job_preempts_unless_work_would_be_lost_or_an_idle_worker_has_its_model():
    full, urgent = replace(STACK, room=0), replace(WARM, priority=1, shape="b")
    assert first(WARM, work=full) is None
    assert first(urgent, work=full) == Take(urgent)
    assert first(cold := replace(COLD, priority=1), work=full) == Switch(cold)
    assert first(urgent, work=replace(full, yields=False)) is None
    assert first(urgent, work=full, rivals=replace(ALONE, warm=1, idle=1, free_in=0, queued=1)) == Leave(urgent)


def test_a_stack_is_filled_in_one_go_but_idle_workers_keep_their_share():
    assert first(WARM, work=STACK) == Take(WARM, "a", 15)
    assert first(WARM, work=STACK, rivals=replace(ALONE, warm=3, idle=3, queued=15)) == Take(WARM, "a", 3)
    assert first(WARM, work=STACK, rivals=replace(ALONE, warm=1, idle=1, queued=1)) == Leave(WARM)


def test_filling_passes_over_another_shape_for_a_while_but_never_an_account_that_has_had_no_turn():
    other = replace(WARM, account_id=2, shape="b", seq=1)
    assert first(WARM, other, work=STACK).joining == "a"
    assert first(WARM, other, work=replace(STACK, seconds=31)) is None
    assert first(WARM, replace(other, served_at=0, ready_at=0.5), work=STACK) is None


LANES = st.lists(
    st.builds(
        Lane,
        model=st.sampled_from(list(COSTS)),
        account_id=st.integers(1, 3),
        priority=st.integers(0, 2),
        seq=st.integers(1, 99),
        shape=st.sampled_from("ab"),
        ready_at=st.floats(0, 9),
        served_at=st.floats(0, 9),
        running=st.integers(0, 2),
    ),
    min_size=1,
    unique_by=lambda lane: lane.seq,
)


@given(LANES, st.floats(0, 999), st.none() | st.just(STACK))
def test_a_lone_worker_takes_only_the_top_priority_and_in_the_end_the_very_head(lanes, settled, work):
    head, step = min(lanes, key=turn), first(*lanes, settled=settled, work=work)
    assert work or step
    assert step is None or step.lane.priority == head.priority
    assert first(*lanes, settled=LONGEST_DWELL).lane == head
