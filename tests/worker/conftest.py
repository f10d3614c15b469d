import pytest

from farm.models.presets import DEMO_SOURCE
from tests.support import tiny
from tests.support.engine_harness import EngineHarness


@pytest.fixture
def demo(tmp_path):
    return EngineHarness(DEMO_SOURCE, tmp_path)


@pytest.fixture
def studio_of(tmp_path):
    """Builds a tiny pipeline. Returns its studio and its folder."""

    def make(build, **options):
        folder = tiny.saved(build, tmp_path / "model")
        return EngineHarness(folder, tmp_path / "work", **options), folder

    return make
