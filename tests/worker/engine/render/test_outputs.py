"""What a job hands over: frames of the size asked for, previews, and never a blocked picture."""

import numpy as np
import pytest

from farm.spec.errors import RenderFailed
from farm_worker.protocol import Previewed
from tests.support import clips, tiny


def test_an_odd_size_and_length_are_rendered_one_up_then_cut(harness_of):
    harness, folder = harness_of(tiny.wan)
    frames = harness.render(prompt="red", width=21, height=40, num_frames=6, num_inference_steps=2, quality="exact")
    larger = clips.plain(folder, 0, prompt="red", width=32, height=48, num_frames=9, num_inference_steps=2)
    assert np.array_equal(frames, larger[:6, 4:44, 5:26])


def test_a_filtered_picture_fails_instead_of_coming_out_black(harness_of):
    harness, _ = harness_of(lambda: tiny.stable_diffusion(filtered=True))
    error = harness.start(prompt="red", num_inference_steps=2).finish()
    assert isinstance(error, RenderFailed)
    assert error.code == "content_filtered"


@pytest.mark.slow
def test_previews_approach_the_result_and_leave_it_as_it_is(demo):
    job = {"prompt": "a green square moving up", "quality": "exact"}
    take = demo.start(**job, previews=3)
    frames = take.frames()
    assert np.array_equal(frames, demo.render(**job))
    shown = [np.load(take.start.workspace.preview(report.number)) for report in take.reports(Previewed)]
    first, second, third = (np.abs(picture.astype(int) - frames[8]).mean() for picture in shown)
    assert 1.5 > third <= second <= first
    assert take.task.computed == 24
