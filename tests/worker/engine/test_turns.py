"""Precedence decides whose call is next, and can change while a job runs."""

import numpy as np
import pytest

from farm.models.presets import DEMO_SOURCE
from farm_worker.protocol import Promote

JOB = {"prompt": "a red circle moving left", "quality": "exact", "num_inference_steps": 4}


@pytest.mark.parametrize("second_model", ["model", "other"])
def test_a_promoted_job_takes_the_next_call_and_the_other_loses_nothing(demo, second_model):
    wanted = demo.render(**JOB)
    demo.load(second_model, DEMO_SOURCE)
    first = demo.start(**JOB, priority=1)
    second = demo.start(**JOB, model=second_model)
    demo.run_until(lambda: first.task.computed == 3)

    demo.engine.obey(Promote(second.start.attempt_id, 2))
    demo.run_until(lambda: second.task.computed == 3)
    assert first.task.computed == 3

    demo.engine.obey(Promote(second.start.attempt_id, 0))
    assert np.array_equal(first.frames(), wanted)
    assert second.task.computed == 3
    assert np.array_equal(second.frames(), wanted)


def test_promoting_a_job_that_has_left_changes_nothing(demo):
    demo.engine.obey(Promote("gone", 5))
    assert not demo.turn()
