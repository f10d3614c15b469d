"""Every seed that torch takes, through the whole farm."""

import numpy as np

from farm.models.presets import DEMO_FOLDER
from tests.support import clips

PROMPT = "a red circle moving left"
LARGEST = 2**64 - 1


def test_the_largest_seed_renders_as_in_torch_and_the_next_output_has_seed_zero(farm):
    call = clips.DEMO_CALL | {"prompt": PROMPT, "num_inference_steps": 2}
    job = farm.client.generate(**call, model="demo", seed=LARGEST, n=2, quality="exact", format="frames")
    assert job.request["seed"] == LARGEST
    assert np.array_equal(clips.frames_of(job, 0), clips.plain(DEMO_FOLDER, LARGEST, **call))
    assert np.array_equal(clips.frames_of(job, 1), clips.plain(DEMO_FOLDER, 0, **call))
