"""The engine renders each shot as it would a job of its own."""

import numpy as np
import pytest

from tests.support import tiny

pytestmark = pytest.mark.slow

SMALL = {"width": 32, "height": 32, "num_inference_steps": 2, "quality": "exact", "fps": 16}
LIGHT = np.full((1, 32, 32, 3), 200, np.uint8)
DARK = LIGHT // 4


def test_a_shot_has_the_frames_of_a_job_with_its_pictures_seed_and_negative_prompt(harness_of):
    harness, _ = harness_of(tiny.wan_i2v, window=9, fps=16)
    own = {"seed": 5, "negative_prompt": "blue"}
    scenes = [
        {"prompt": "red", "seconds": 0.75},
        {"prompt": "green", "seconds": 0.75, "image": "file_1", "last_image": "file_2", **own},
        {"prompt": "red", "seconds": 0.5},
    ]
    pictures = {"image": LIGHT, "scenes.1.image": DARK, "scenes.1.last_image": LIGHT}

    film = harness.render(**SMALL, scenes=scenes, inputs=pictures)

    first = harness.render(**SMALL, prompt="red", seconds=0.75, inputs={"image": LIGHT})
    second = {"prompt": "green", "seconds": 0.75, "inputs": {"image": DARK, "last_image": LIGHT}}
    assert len(film) == 32
    assert np.array_equal(film[:12], first)
    assert np.array_equal(film[12:24], harness.render(**SMALL, **second, **own))
    assert not np.array_equal(film[12:24], harness.render(**SMALL, **second, seed=5))
