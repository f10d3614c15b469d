"""Which arrangement a job's GPUs take, before and after it has been measured."""

import pytest

from farm_worker.engine.helping.arrangement import (
    ALONE,
    COMPILE_WORTH_SECONDS,
    ROUNDS,
    TEAM_SIZES,
    Arrangement,
    CompileBudget,
    Gains,
    arrangements,
)

GUIDED = arrangements("calls", TEAM_SIZES)


def measured(gains_by_arrangement, *, must_gain=True):
    gains = Gains(must_gain=must_gain)
    for arrangement, gain in gains_by_arrangement.items():
        for _ in range(ROUNDS):
            gains.observe(arrangement, gain)
    return gains


@pytest.mark.parametrize(
    ("helpers", "expected"),
    [(0, ALONE), (1, ("calls", 1)), (2, (None, 3)), (3, ("calls", 2)), (4, ("calls", 2)), (7, ("calls", 4))],
)
def test_guidance_comes_before_sequence(helpers, expected):
    assert measured({}).best(GUIDED, helpers) == expected


def test_a_smaller_arrangement_is_tried_only_if_it_could_be_faster():
    largest = Arrangement("calls", 4)
    assert measured({largest: 5.5}).best(GUIDED, 7) == largest
    assert measured({largest: 1.5}).best(GUIDED, 7) != largest


def test_one_slow_round_changes_nothing():
    gains = measured({Arrangement("calls", 1): 1.9})
    gains.observe(Arrangement("calls", 1), 0.1)
    assert gains.best(GUIDED, 1) == ("calls", 1)


@pytest.mark.parametrize(("must_gain", "gpus"), [(True, 1), (False, 2)])
def test_help_that_gains_nothing_is_kept_only_if_it_need_not_gain(must_gain, gpus):
    assert measured(dict.fromkeys(GUIDED, 1.0), must_gain=must_gain).best(GUIDED, 1).gpus == gpus


def test_short_jobs_add_up_until_compiling_is_worth_it():
    budget = CompileBudget()
    assert not budget.allows(seconds_left=COMPILE_WORTH_SECONDS / 2)
    budget.count(COMPILE_WORTH_SECONDS / 2)
    assert budget.allows(seconds_left=COMPILE_WORTH_SECONDS / 2)
    assert budget.allows(seconds_left=0)
