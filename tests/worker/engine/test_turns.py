"""Precedence decides whose call is next, and can change while a job runs."""

import numpy as np
import pytest

from farm.models.presets import DEMO_SOURCE
from farm.spec.memory_mode import MemoryMode
from farm_worker.protocol import Holding, Promote, Sleep, Unload
from tests.support import clips, tiny

JOB = {"prompt": "a red circle moving left", "quality": "exact", "num_inference_steps": 4}
PICTURE = {"prompt": "red", "num_inference_steps": 3, "width": 32, "height": 32, "seed": 0}
VIDEO = PICTURE | {"num_frames": 5}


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


@pytest.mark.slow
def test_an_urgent_job_of_another_model_takes_the_next_turn_and_sleep_loses_nothing(harness_of, tmp_path):
    harness, folder = harness_of(tiny.wan)
    video = harness.start(**VIDEO, quality="exact")
    harness.run_until(lambda: video.task.computed == 2)
    other = tiny.saved(tiny.flux, tmp_path / "other")
    harness.load("other", other)
    urgent = harness.start(**PICTURE, model="other", priority=1, quality="exact")
    assert np.array_equal(urgent.frames(), clips.plain(other, **PICTURE))
    assert video.task.computed == 2

    for command in (Unload("other"), Sleep()):
        harness.engine.obey(command)
    assert [report for report in harness.reports if isinstance(report, Holding)][-1].models == {"model": "host"}
    assert np.array_equal(video.frames(), clips.plain(folder, **VIDEO))
    assert video.task.computed == 6


@pytest.mark.slow
def test_a_job_that_runs_alone_gives_way_at_its_next_window(demo):
    long = demo.start(**JOB, num_frames=20, memory_mode=MemoryMode.TILED)
    urgent = demo.start(**JOB)
    demo.run_until(lambda: long.task.computed == 3)
    demo.engine.obey(Promote(urgent.start.attempt_id, 1))
    demo.run_until(lambda: urgent.task.computed == 1)
    assert long.task.computed == 2 * JOB["num_inference_steps"]
    assert urgent.finish() is None
    assert np.array_equal(long.frames(), demo.render(**JOB, num_frames=20))
