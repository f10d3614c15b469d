"""Chained windows on each family of pipeline, with their sound."""

import inspect

import av
import numpy as np
import pytest

from farm.spec.errors import InvalidRequest
from tests.support import clips, tiny

pytestmark = pytest.mark.slow

SMALL = {"prompt": "red", "width": 32, "height": 32, "num_inference_steps": 2, "quality": "exact"}
PICTURE = ("image", np.full((1, 32, 32, 3), 200, np.uint8))
CHAINS = {
    "wan-i2v": (tiny.wan_two_experts_i2v, 9, 1, PICTURE),
    "vace": (tiny.vace, 17, 9, None),
    "vace-from-a-picture": (tiny.vace, 17, 9, PICTURE),
    "ltx": (tiny.ltx, 33, 17, None),
    "ltx-dynamic-shift": (lambda: tiny.ltx(use_dynamic_shifting=True), 9, 1, None),
    "ltx-from-a-picture": (tiny.ltx, 33, 17, PICTURE),
}


@pytest.mark.parametrize("family", CHAINS)
def test_each_window_is_given_the_frames_before_it(harness_of, monkeypatch, family):
    build, window, history, opening = CHAINS[family]
    harness, _ = harness_of(build, window=window)
    continuing = harness.model.runner.siblings.continuing.pipeline
    kind = type(continuing)
    given = []
    stock = kind.__call__

    def spy(self, **arguments):
        pictures = [arguments["image"]] if "image" in arguments else arguments.get("video", [])
        if pictures and isinstance(pictures[0], list):
            [pictures] = pictures
        given.append(np.array(pictures)[:history])
        return stock(self, **arguments)

    spy.__signature__ = inspect.signature(stock)
    monkeypatch.setattr(kind, "__call__", spy)
    fresh = window - history
    frames = harness.render(**SMALL, num_frames=window + fresh + 3, opening=opening)
    assert len(frames) == window + fresh + 3
    assert np.array_equal(given[-2], frames[window - history : window])
    assert np.array_equal(given[-1], frames[window + fresh - history : window + fresh])
    assert continuing.transformer is harness.pipeline.transformer


def test_a_length_that_is_rounded_up_still_ends_on_the_last_image(harness_of):
    harness, _ = harness_of(tiny.wan_i2v, window=9)
    inputs = {"image": PICTURE[1], "last_image": PICTURE[1] // 2}
    for rendered, asked in [(9, 6), (17, 15)]:
        whole, shorter = (harness.render(**SMALL, num_frames=count, inputs=inputs) for count in (rendered, asked))
        assert len(shorter) == asked
        assert np.array_equal(shorter[[0, -1]], whole[[0, -1]])


def test_a_natively_long_pipeline_runs_as_it_is(harness_of):
    harness, folder = harness_of(tiny.skyreels)
    job = {"prompt": "red", "width": 16, "height": 16, "num_inference_steps": 2}
    take = harness.start(**job, num_frames=130, quality="exact")
    wanted = clips.plain(folder, 0, **job, num_frames=133, overlap_history=17, addnoise_condition=20)
    assert np.array_equal(take.frames(), wanted[:130])
    assert [progress.step for progress in take.progress()][-1] == take.progress()[-1].total_steps == 4


def test_a_model_that_cannot_continue_names_one_that_can(harness_of):
    harness, _ = harness_of(tiny.wan)
    with pytest.raises(InvalidRequest, match=r"at most one scene of 81 frames.*wan2\.2-5b"):
        harness.start(prompt="red", seconds=6)


@pytest.mark.parametrize(("kind", "fps"), [("mp4", None), ("mp4", 30), ("mov", None)])
def test_sound_lasts_as_long_as_the_picture_across_windows(harness_of, kind, fps):
    harness, _ = harness_of(tiny.ltx2, window=25, defaults={"max_sequence_length": 16, "stg_scale": 0.0})
    with av.open(harness.start(**SMALL, seconds=2.5, fps=fps, format=kind).file()) as container:
        audio = container.streams.audio[0]
        assert container.streams.video[0].frames == 2.5 * (fps or 24)
        assert audio.codec_context.sample_rate == 24000
        assert audio.start_time == 0
        assert float(audio.duration * audio.time_base) == pytest.approx(2.5, abs=0.002)
        assert np.abs(np.concatenate([frame.to_ndarray() for frame in container.decode(audio)], 1)).max() > 0


def test_seconds_at_another_rate_keep_their_natural_speed(demo):
    job = {
        "prompt": "a red circle moving left",
        "seconds": 3,
        "quality": "exact",
        "num_inference_steps": 4,
    }
    natural = demo.render(**job)
    assert len(natural) == 24
    assert np.array_equal(demo.render(**job, fps=24), natural.repeat(3, 0))
    assert np.abs(demo.render(**job, fps=2).astype(int) - natural[::4]).mean() < 1


def test_a_job_waits_when_its_windows_are_not_being_taken_away(demo):
    take = demo.start(prompt="red", seconds=20, num_inference_steps=1)
    while demo.model.loop.turn():
        continue
    assert take.task.computed == 3 * 2
    assert len(take.frames()) == 160
