"""Models are held while this process's own share of the RAM has room for them."""

import pytest

from farm.host import ram
from farm.models.presets import DEMO_SOURCE

GIB = 2**30


@pytest.mark.parametrize(("available_gib", "held"), [(64, ["model", "other"]), (1, ["other"])])
def test_an_idle_model_is_dropped_when_the_next_needs_its_ram(demo, monkeypatch, available_gib, held):
    monkeypatch.setattr(ram, "available_bytes", lambda: available_gib * GIB)
    demo.load("other", DEMO_SOURCE)
    assert list(demo.engine.models.loaded) == held
