"""The retry policy."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.server.jobs.retry_policy import LOST_LEASES, UNFIT, RetryState, judge
from farm.spec.job import Failure
from farm.spec.memory_mode import MemoryMode

FRESH = RetryState(crashes=0, losses=0, memory_mode=MemoryMode.NONE)
CAUSE = Failure(code="why", message="Because.")
SETBACKS = st.sampled_from(["lost", "crashed", "errored", "out_of_memory"])


@given(st.lists(SETBACKS, min_size=30, max_size=30), st.booleans())
def test_a_job_that_never_advances_always_ends(setbacks, has_neighbours):
    state = FRESH
    for setback in setbacks:
        shared = has_neighbours and state.memory_mode == MemoryMode.NONE
        state = judge(state, setback, CAUSE, advanced=False, shared=shared)
        if state.failure:
            break
    assert state.failure


@given(st.sampled_from(["lost", "crashed", "errored", "released"]))
def test_an_attempt_that_advanced_is_free(setback):
    worn = RetryState(crashes=2, losses=LOST_LEASES.tries - 1, memory_mode=MemoryMode.ALONE)
    assert judge(worn, setback, CAUSE, advanced=True, shared=False) == worn


@pytest.mark.parametrize("code", [UNFIT, "unavailable"])
def test_a_job_that_keeps_meeting_trouble_on_its_workers_waits_about_an_hour_before_it_fails(code):
    trouble = Failure(code=code, message="No space left.")
    state = FRESH
    waits = []
    while not (state := judge(state, "released", trouble, advanced=False, shared=False)).failure:
        waits.append(state.wait)
    assert waits[0] < 1
    assert 3600 < sum(waits) < 4500
    assert state.failure.code == UNFIT


def test_memory_is_spared_step_by_step():
    state = FRESH
    modes = []
    while not (state := judge(state, "out_of_memory", CAUSE, advanced=False, shared=True)).failure:
        modes.append(state.memory_mode)
    assert modes == [MemoryMode.ALONE, MemoryMode.TILED, MemoryMode.OFFLOADED]
