"""Engines in this process, for the worker's tests."""

import gc

import pytest

from farm.models.presets import DEMO_SOURCE
from farm_worker.calls import batch_sizer
from tests.support import tiny
from tests.support.engine_harness import EngineHarness


@pytest.fixture(autouse=True)
def quick_collections():
    """The engine collects garbage when a model moves. That need not walk what earlier tests left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def demo(tmp_path):
    return EngineHarness(DEMO_SOURCE, tmp_path)


@pytest.fixture
def harness_of(tmp_path):
    """Builds a tiny pipeline. Returns a harness that has loaded it, and its folder."""

    def make(build, **options):
        folder = tiny.saved(build, tmp_path / "model")
        return EngineHarness(folder, tmp_path / "work", **options), folder

    return make


@pytest.fixture
def every_call_is_short(monkeypatch):
    """Jobs stack however slow this machine is just now, and whatever stacking gains."""
    monkeypatch.setattr(batch_sizer, "CALL_SECONDS", 1000)
    monkeypatch.setattr(batch_sizer, "LEAST_GAIN", 0)
