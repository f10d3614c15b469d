"""Batch sizes follow what calls have taken."""

from farm_worker.calls.batch_sizer import RETRIAL_CALLS, BatchSizer, Workload

WORKLOAD = Workload(size="size", shapes="shapes")


def sizer_that_timed(alone, each_of_four):
    sizer = BatchSizer(16, compiled=True)
    sizer.observe(WORKLOAD, 1, alone)
    for _ in range(20):
        sizer.observe(WORKLOAD, 4, 4 * each_of_four)
    return sizer


def test_short_calls_that_gain_from_it_are_stacked():
    assert sizer_that_timed(alone=0.01, each_of_four=0.004).batch_size(WORKLOAD) == 16


def test_calls_that_nearly_fill_the_time_alone_are_not_worth_compiling_again():
    assert sizer_that_timed(alone=0.08, each_of_four=0.07).batch_size(WORKLOAD) == 1


def test_stacking_that_gains_nothing_stops_and_is_tried_again_later():
    sizer = sizer_that_timed(alone=0.01, each_of_four=0.01)
    assert sizer.batch_size(WORKLOAD) == 1
    for _ in range(RETRIAL_CALLS):
        sizer.observe(WORKLOAD, 1, 0.01)
    assert sizer.batch_size(WORKLOAD) == 16


def test_a_ceiling_holds_only_for_calls_of_the_same_shapes():
    sizer = sizer_that_timed(alone=0.01, each_of_four=0.004)
    longer_text = WORKLOAD._replace(shapes="other")
    sizer.set_ceiling(longer_text, 2)
    assert sizer.batch_size(longer_text) == 2
    assert sizer.batch_size(WORKLOAD) == 16
