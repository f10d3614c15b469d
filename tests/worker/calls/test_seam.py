"""Calls cross the seam as plain data, and jobs that share an engine don't change one another."""

import pickle
from dataclasses import replace

import numpy as np

from farm_worker.calls.call import Position
from farm_worker.calls.job_thread import Finished, Pause
from tests.support import clips, tiny

PROMPT = "a red circle moving left"


def distance(one, other):
    return np.abs(one.astype(int) - other).max()


def test_calls_of_equal_shape_but_other_position_ids_are_not_stacked(harness_of, every_call_is_short):
    harness, folder = harness_of(tiny.flux)
    jobs = [
        {"prompt": "red", "width": w, "height": h, "num_inference_steps": 4, "seed": 0} for w, h in [(32, 16), (16, 32)]
    ]
    takes = [harness.start(**job) for job in jobs]
    for take, job in zip(takes, jobs, strict=True):
        assert distance(take.frames(), clips.plain(folder, **job)) == 0
        assert take.task.max_batch == 1


def test_jobs_that_draw_from_the_global_generator_keep_their_own_noise(harness_of):
    harness, _ = harness_of(tiny.skyreels)
    params = {"base_num_frames": 9, "overlap_history": 5, "addnoise_condition": 200}
    job = {
        "prompt": "red",
        "width": 16,
        "height": 16,
        "num_frames": 17,
        "num_inference_steps": 2,
        "params": params,
    }
    alone = harness.render(**job, quality="exact")
    for take in [harness.start(**job, quality="exact") for _ in range(2)]:
        assert distance(take.frames(), alone) == 0


def test_a_call_knows_its_step_and_gives_the_same_result_after_pickling(demo, monkeypatch):
    job = {"prompt": PROMPT, "num_inference_steps": 3, "quality": "exact"}
    wanted = demo.render(**job)
    launch = demo.model.executor.launch
    places = []

    def launch_a_copy(call, *, replayable):
        copy = pickle.loads(pickle.dumps(call))
        assert copy.layout == call.layout
        places.append((copy.position, copy.ordinal))
        return launch(copy, replayable=replayable)

    monkeypatch.setattr(demo.model.executor, "launch", launch_a_copy)
    assert np.array_equal(demo.render(**job), wanted)
    assert places == [(Position(run=1, step=step, steps=3), ordinal) for step in range(3) for ordinal in range(2)]


def test_a_job_decodes_while_the_others_next_call_is_in_flight(demo, monkeypatch, every_call_is_short):
    launch = demo.model.executor.launch
    states_around_calls = []

    def watched(call, *, replayable):
        launched = launch(call, replayable=replayable)
        before = brief.task.state

        def output():
            states_around_calls.append((type(before), type(brief.task.state)))
            return launched.output()

        return replace(launched, output=output)

    monkeypatch.setattr(demo.model.executor, "launch", watched)
    brief = demo.start(prompt=PROMPT, num_inference_steps=2)
    long = demo.start(prompt=PROMPT, num_inference_steps=6)
    assert brief.finish() is None
    assert long.finish() is None
    assert (Pause, Finished) in states_around_calls
