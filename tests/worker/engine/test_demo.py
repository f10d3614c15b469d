"""The model that ships with the farm draws what it is asked for, and its card is true."""

import pytest

from farm.models import presets
from tests.support import clips
from tests.support.engine_harness import EngineHarness

pytestmark = pytest.mark.slow
STEPS = 6
"""Half its default, which is harder to get right and saves a third of the time."""


def test_the_demo_draws_every_pair_of_its_words(demo):
    shapes = ["circle", "square", "triangle"]
    wanted = [
        (colour, shapes[(row + column) % len(shapes)], way)
        for row, colour in enumerate(clips.COLOURS)
        for column, way in enumerate(["left", "right", "up", "down"])
    ]
    takes = [
        demo.start(prompt="a {} {} moving {}".format(*words), seed=seed, num_inference_steps=STEPS)
        for seed, words in enumerate(wanted)
    ]
    for take, (colour, shape, way) in zip(takes, wanted, strict=True):
        frames = take.frames()
        assert clips.meaning(frames) == (colour, way)
        assert clips.shape(frames[8]) == shape


def test_the_shipped_card_is_what_probing_the_demo_gives(tmp_path):
    assert EngineHarness(presets.DEMO_FOLDER, tmp_path).card == presets.demo_card()
    assert sum(path.stat().st_size for path in presets.DEMO_FOLDER.rglob("*.*")) <= 10_000_000
