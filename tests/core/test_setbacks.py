"""The retry policy."""

from hypothesis import given
from hypothesis import strategies as st

from farm.server.jobs.retry_policy import MOST_LOSSES, UNFIT, RetryState, judge
from farm.spec.job import Failure
from farm.spec.memory_mode import MemoryMode

FRESH, CAUSE = RetryState(0, 0, MemoryMode.NONE), Failure(code="why", message="Because.")


@given(
    st.lists(st.sampled_from(["lost", "crashed", "errored", "out_of_memory"]), min_size=30, max_size=30), st.booleans()
)
def test_a_job_that_never_advances_always_ends(setbacks, shared):
    standing = FRESH
    for setback in setbacks:
        standing = judge(standing, setback, CAUSE, advanced=False, shared=shared and not standing.thrift)
        if standing.failure:
            break
    assert standing.failure


@given(st.sampled_from(["lost", "crashed", "errored", "released"]))
def test_an_attempt_that_advanced_is_free(setback):
    worn = RetryState(2, MOST_LOSSES - 1, MemoryMode.ALONE)
    assert judge(worn, setback, CAUSE, advanced=True, shared=False) == worn


def test_a_job_on_which_worker_after_worker_turns_unfit_ends_at_the_fifth():
    standing, full, failures = FRESH, Failure(code=UNFIT, message="No space left."), []
    for _ in range(5):
        failures.append((standing := judge(standing, "released", full, advanced=False, shared=False)).failure)
    assert failures == [None] * 4 + [full]


def test_memory_is_spared_rung_by_rung():
    standing, rungs = FRESH, []
    while not (standing := judge(standing, "out_of_memory", CAUSE, advanced=False, shared=True)).failure:
        rungs.append(standing.thrift)
    assert rungs == [MemoryMode.ALONE, MemoryMode.TILED, MemoryMode.OFFLOADED]
