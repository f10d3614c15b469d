"""The step cache computes as many steps as its budget says, wherever the measured errors move them."""

import math
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from farm_worker.speed.step_schedule import StepSchedule


def computed_steps(steps, share, bend_at=lambda step: 1.0):
    schedule = StepSchedule(steps, share)
    computed = []
    while schedule.next_step < steps:
        computed.append(schedule.next_step)
        schedule.advance([bend_at(step) for step in computed])
    return computed


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 150), st.none() | st.floats(0.1, 1), st.lists(st.floats(min_value=0), min_size=1))
def test_it_keeps_to_its_budget_and_computes_both_ends_whatever_it_measures(steps, share, bends):
    computed = computed_steps(steps, share, lambda step: bends[step % len(bends)])
    wanted = max(3, round(share * steps)) if share else max(10, round(0.45 * steps))
    assert len(computed) == min(steps, wanted)
    assert computed == sorted(set(computed))
    assert {0, min(1, steps - 1), steps - 1} <= set(computed)


def test_the_first_fifth_and_the_last_steps_get_more_than_their_share():
    computed = computed_steps(100, 0.4)
    assert sum(step < 20 for step in computed) >= 10
    assert sum(step >= 90 for step in computed) >= 6


def test_calls_move_to_where_the_answers_bend_and_the_ends_keep_theirs():
    steady = computed_steps(100, 0.3)
    bending = computed_steps(100, 0.3, lambda step: 10 if 35 <= step < 60 else 1)
    assert sum(40 <= step < 62 for step in bending) > sum(40 <= step < 62 for step in steady)
    assert bending[:7] == steady[:7]
    assert bending[-5:] == steady[-5:]


def test_errors_that_keep_growing_leave_no_long_skip_for_later():
    def longest_skip(computed):
        return max(later - earlier for earlier, later in pairwise(computed))

    assert longest_skip(computed_steps(50, None, math.exp)) <= longest_skip(computed_steps(50, None)) + 1
