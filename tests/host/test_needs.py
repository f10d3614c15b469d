"""Which machines can hold which weights."""

import pytest

from farm.host import needs, ram
from farm.spec.card import Memory, Options

GB = 10**9


def preset(download_gb, weights_gb, **options):
    memory = Memory(weights_gb=weights_gb, largest_part_gb=weights_gb / 2)
    return needs.Weights.known(Options(download_gb=download_gb, memory=memory, **options), card=None)


@pytest.mark.parametrize(
    ("weights", "gpu_gb", "ram_gb", "runs"),
    [
        pytest.param(preset(126, 69), 24, 64, False, id="the two memories don't add up"),
        pytest.param(preset(126, 69), 24, 96, True, id="whole in RAM"),
        pytest.param(preset(126, 69), 80, 32, True, id="whole on the GPU"),
        pytest.param(preset(34, 34), 24, 32, True, id="mapped, and nearly fits"),
        pytest.param(preset(58, 58), 8, 16, False, id="mapped, and far too large"),
        pytest.param(preset(126, 69, quantization={"transformer": {"name": "Any"}}), 24, 32, True, id="quantized"),
        pytest.param(needs.Weights.known(Options(), card=None), 0, 1, True, id="unknown"),
    ],
)
def test_a_model_is_refused_only_where_it_cant_be_held(monkeypatch, weights, gpu_gb, ram_gb, runs):
    monkeypatch.setattr(ram, "total_bytes", lambda: ram_gb * GB)
    shortage = needs.find_shortage(weights, gpu_gb * GB)
    assert (shortage is None) == runs
    assert runs or f"{ram_gb} GB of RAM" in shortage
