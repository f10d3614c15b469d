"""An upscaler on a GPU gives the picture that it gives on a CPU."""

import numpy as np

from tests.support import gpu
from tests.support.engine_harness import EngineHarness
from tests.support.upscalers import TRAINED

PICTURE = np.random.default_rng(0).integers(256, size=(1, 60, 140, 3), dtype=np.uint8)


def upscaled(engine):
    take = engine.start(format="png", inputs={"image": PICTURE}, width=560, height=240)
    np.save(take.start.workspace.excerpt("image", 0), PICTURE)
    return take.frames().astype(int)


def test_the_picture_is_within_a_level_of_the_cpus(tmp_path):
    wanted = upscaled(EngineHarness(TRAINED, tmp_path / "cpu"))
    with gpu.gpu_engine(TRAINED, tmp_path / "gpu") as engine:
        assert np.abs(upscaled(engine) - wanted).mean() < 1
