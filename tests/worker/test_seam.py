"""Jobs that share an engine don't change one another."""

import gc
from itertools import product

import numpy as np
import pytest
import torch

from farm.models import presets
from farm.spec.errors import RenderFailed
from tests.support import clips, tiny
from tests.support.engine_harness import EngineHarness

VIDEO = {"width": 32, "height": 32, "num_frames": 9}


def distance(one, other):
    return np.abs(one.astype(int) - other).max()


def test_calls_of_equal_shape_but_other_position_ids_are_not_stacked(studio_of):
    engine_harness, folder = studio_of(tiny.flux)
    jobs = [
        {"prompt": "red", "width": w, "height": h, "num_inference_steps": 4, "seed": 0} for w, h in [(32, 16), (16, 32)]
    ]
    for take, job in [(engine_harness.start(**job), job) for job in jobs]:
        assert distance(take.frames(), clips.plain(folder, **job)) == 0
        assert take.task.max_batch == 1


def test_jobs_that_draw_from_the_global_generator_keep_their_own_noise(studio_of):
    engine_harness, _ = studio_of(tiny.skyreels)
    params = {"base_num_frames": 9, "overlap_history": 5, "addnoise_condition": 200}
    job = {"prompt": "red", "width": 16, "height": 16, "num_frames": 17, "num_inference_steps": 2, "params": params}
    alone = engine_harness.render(**job, quality="exact")
    for take in [engine_harness.start(**job, quality="exact") for _ in range(2)]:
        assert distance(take.frames(), alone) == 0


def test_an_odd_size_and_length_are_rendered_one_up_then_cut(studio_of):
    engine_harness, folder = studio_of(tiny.wan)
    frames = engine_harness.render(
        prompt="red", width=21, height=40, num_frames=6, num_inference_steps=2, quality="exact"
    )
    larger = clips.plain(folder, 0, prompt="red", width=32, height=48, num_frames=9, num_inference_steps=2)
    assert np.array_equal(frames, larger[:6, 4:44, 5:26])


def test_a_filtered_picture_fails_instead_of_coming_out_black(studio_of):
    engine_harness, _ = studio_of(lambda: tiny.stable_diffusion(filtered=True))
    error = engine_harness.start(prompt="red", num_inference_steps=2).finish()
    assert isinstance(error, RenderFailed)
    assert error.code == "content_filtered"


@pytest.mark.parametrize("stopped", [False, True])
def test_a_job_that_has_ended_lets_go_of_its_tensors_with_no_collection(demo, stopped):
    def latents():
        return sum(type(thing) is torch.Tensor and thing.ndim == 5 for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before, take = latents(), demo.start(prompt="red", quality="fast")
        demo.run_until(lambda: take.task.computed > 5)
        assert latents() > before
        take.stop() if stopped else take.finish()
        assert latents() == before
    finally:
        gc.enable()


def test_the_demo_draws_every_combination_of_its_words(demo):
    wanted = list(product(clips.COLOURS, ["circle", "square", "triangle"], ["left", "right", "up", "down"]))
    takes = [demo.start(prompt="a {} {} moving {}".format(*words), seed=seed) for seed, words in enumerate(wanted)]
    for take, (colour, shape, way) in zip(takes, wanted, strict=True):
        frames = take.frames()
        assert (*clips.meaning(frames), clips.shape(frames[8])) == (colour, way, shape)


def test_the_shipped_card_is_what_probing_the_demo_gives(tmp_path):
    assert EngineHarness(presets.DEMO_FOLDER, tmp_path).card == presets.demo_card()
    assert sum(path.stat().st_size for path in presets.DEMO_FOLDER.rglob("*.*")) <= 10_000_000
