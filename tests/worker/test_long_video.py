"""Chained windows on each family of pipeline, with their sound and their colour."""

import inspect

import av
import numpy as np
import pytest
import torch

from farm.spec.errors import InvalidRequest
from farm_worker.engine.render import colour
from tests.support import clips, tiny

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
def test_each_window_is_given_the_frames_before_it(studio_of, monkeypatch, family):
    build, window, history, opening = CHAINS[family]
    engine_harness, _ = studio_of(build, window=window)
    kind, given = type(engine_harness.resident.continuer.pipeline), []
    stock = kind.__call__

    def spy(self, **arguments):
        video = arguments.get("video") or [arguments["image"]] if {"video", "image"} & arguments.keys() else []
        given.append(np.array(video[0] if video and isinstance(video[0], list) else video)[:history])
        return stock(self, **arguments)

    spy.__signature__ = inspect.signature(stock)
    monkeypatch.setattr(kind, "__call__", spy)
    fresh = window - history
    frames = engine_harness.render(**SMALL, num_frames=window + fresh + 3, opening=opening)
    assert len(frames) == window + fresh + 3
    assert np.array_equal(given[-2], frames[window - history : window])
    assert np.array_equal(given[-1], frames[window + fresh - history : window + fresh])
    assert (
        engine_harness.resident.continuer.pipeline.transformer
        is engine_harness.resident.variants[0].pipeline.transformer
    )


def test_a_length_that_is_rounded_up_still_ends_on_the_last_image(studio_of):
    engine_harness, _ = studio_of(tiny.wan_i2v, window=9)
    inputs = {"image": PICTURE[1], "last_image": PICTURE[1] // 2}
    for rendered, asked in [(9, 6), (17, 15)]:
        whole, shorter = (
            engine_harness.render(**SMALL, num_frames=count, inputs=inputs) for count in (rendered, asked)
        )
        assert len(shorter) == asked
        assert np.array_equal(shorter[[0, -1]], whole[[0, -1]])


def test_a_natively_long_pipeline_runs_as_it_is(studio_of):
    engine_harness, folder = studio_of(tiny.skyreels)
    job = {"prompt": "red", "width": 16, "height": 16, "num_inference_steps": 2}
    take = engine_harness.start(**job, num_frames=130, quality="exact")
    wanted = clips.plain(folder, 0, **job, num_frames=133, overlap_history=17, addnoise_condition=20)
    assert np.array_equal(take.frames(), wanted[:130])
    assert [progress.step for progress in take.progress()][-1] == take.progress()[-1].total_steps == 4


def test_a_model_that_cannot_continue_names_one_that_can(studio_of):
    engine_harness, _ = studio_of(tiny.wan)
    with pytest.raises(InvalidRequest, match=r"at most one scene of 81 frames.*wan2\.2-5b"):
        engine_harness.start(prompt="red", seconds=6)


@pytest.mark.parametrize(("kind", "fps"), [("mp4", None), ("mp4", 30), ("mov", None)])
def test_sound_lasts_as_long_as_the_picture_across_windows(studio_of, kind, fps):
    engine_harness, _ = studio_of(tiny.ltx2, window=25, defaults={"max_sequence_length": 16, "stg_scale": 0.0})
    with av.open(engine_harness.start(**SMALL, seconds=2.5, fps=fps, format=kind).file()) as container:
        video, audio = container.streams.video[0], container.streams.audio[0]
        assert (video.frames, audio.sample_rate, audio.start_time) == (2.5 * (fps or 24), 24000, 0)
        assert float(audio.duration * audio.time_base) == pytest.approx(2.5, abs=0.002)
        assert np.abs(np.concatenate([frame.to_ndarray() for frame in container.decode(audio)], 1)).max() > 0


def scene(frames=17):
    ramp = torch.linspace(0.2, 0.7, 64)
    return torch.stack([ramp.expand(64, 64), ramp.expand(64, 64).T, ramp.flip(0).expand(64, 64)]).repeat(
        frames, 1, 1, 1
    )


def chain(model, windows, steadied, opens=()):
    """Each window's frames, where `model(last, index)` draws a window from the frame before."""
    made = [scene()]
    anchor = colour.steady(made[0], 0, None, None)
    for index in range(1, windows):
        frames = model(last := made[-1][-1:], index)
        if steadied:
            anchor = colour.steady(frames, 1, last, None if index in opens else anchor)
        made.append(frames[1:])
    return made


def drifting(last, index):
    """It redraws the given frame a little redder, then gains contrast through the window."""
    gain = torch.linspace(1.01, 1.06, 17).view(-1, 1, 1, 1)
    return (last - 0.45) * gain + 0.45 + torch.tensor([0.015, 0, -0.01]).view(1, 3, 1, 1)


def test_drift_is_held_without_a_step_at_the_seams():
    assert (chain(drifting, 12, steadied=False)[-1][-1] - scene()[0]).abs().max() > 0.3
    frames = torch.cat(chain(drifting, 12, steadied=True))
    assert (frames - scene()[0]).abs().max() < 0.01
    assert frames.diff(dim=0).abs().max() < 0.002


@pytest.mark.parametrize(("dimming", "opens"), [(0.95, [3]), (0.5, [])], ids=["slight, by a new scene", "large"])
def test_a_change_that_is_meant_stays(dimming, opens):
    def dusk(last, index):
        return last * torch.linspace(1, dimming if index == 3 else 1, 17).view(-1, 1, 1, 1)

    assert (chain(dusk, 8, steadied=True, opens=opens)[-1][-1] - scene()[0] * dimming).abs().max() < 0.025 * (
        1 + 4 * (1 - dimming)
    )


def test_seconds_at_another_rate_keep_their_natural_speed(demo):
    job = {"prompt": "a red circle moving left", "seconds": 3, "quality": "exact", "num_inference_steps": 4}
    natural = demo.render(**job)
    assert len(natural) == 24
    assert np.array_equal(demo.render(**job, fps=24), natural.repeat(3, 0))
    assert np.abs(demo.render(**job, fps=2).astype(int) - natural[::4]).mean() < 1


def test_a_job_waits_when_its_windows_are_not_being_taken_away(demo):
    take = demo.start(prompt="red", seconds=20, num_inference_steps=1)
    while demo.resident.loop.turn():
        continue
    assert take.task.computed == 3 * 2
    assert len(take.frames()) == 160
