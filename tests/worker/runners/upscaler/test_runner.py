"""An upscaler's file is a model with no option given, and enlarges pictures and frames as spandrel does."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from farm.spec.errors import FarmError
from farm_worker.blame import is_lasting
from farm_worker.runners.upscaler import runner
from farm_worker.runners.upscaler.network import read_network
from tests.support.engine_harness import EngineHarness
from tests.support.upscalers import TRAINED

PICTURE = np.random.default_rng(0).integers(256, size=(1, 20, 140, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def wanted():
    return read_network(TRAINED)(torch.from_numpy(PICTURE).permute(0, 3, 1, 2) / 255)


def upscaled(engine, picture, **size):
    take = engine.start(format="png", inputs={"image": picture}, **size)
    np.save(take.start.workspace.excerpt("image", 0), picture)
    return take.frames()


def levels_off(frames, wanted):
    return np.abs(frames - 255 * wanted.permute(0, 2, 3, 1).numpy()).max()


def test_a_picture_is_enlarged_by_the_network_s_scale_or_to_the_size_asked_for(tmp_path, wanted):
    engine = EngineHarness(TRAINED, tmp_path)
    assert engine.card.filter.scale == 4
    assert levels_off(upscaled(engine, PICTURE, width=560, height=80), wanted) < 0.51
    halved = functional.interpolate(wanted, scale_factor=0.5, mode="bicubic", antialias=True).clamp(0, 1)
    assert levels_off(upscaled(engine, PICTURE, width=280, height=40), halved) < 0.51


@pytest.mark.slow
def test_tiles_are_halved_until_they_fit(tmp_path, monkeypatch):
    engine = EngineHarness(TRAINED, tmp_path)
    monkeypatch.setattr(runner, "SMALLEST_TILE_SIDE", 8)
    widths = []

    def run_out_of_memory(module, arguments):
        widths.append(arguments[0].shape[-1])
        if widths[-1] > 72:
            raise torch.OutOfMemoryError

    engine.model.runner._network.model.register_forward_pre_hook(run_out_of_memory)
    picture = np.tile(PICTURE, (1, 2, 1, 1))
    whole = read_network(TRAINED)(torch.from_numpy(picture).permute(0, 3, 1, 2) / 255)
    assert levels_off(upscaled(engine, picture, width=560, height=160), whole) < 0.51
    assert widths[0] == 140


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"body.1.weight": None}, "no upscaler that spandrel"),
        ({"body.4.bias": None}, "missing or wrong"),
        ({"body.0.weight": torch.ones(64, 12, 3, 3)}, "with 12 channels"),
    ],
)
def test_a_file_that_is_no_whole_upscaler_is_refused_with_the_cause(tmp_path, changes, cause):
    tensors = {name: tensor for name, tensor in (load_file(TRAINED) | changes).items() if tensor is not None}
    save_file(tensors, tmp_path / "odd.safetensors")
    with pytest.raises(FarmError, match=cause) as raised:
        EngineHarness(tmp_path / "odd.safetensors", tmp_path / "work")
    assert is_lasting(raised.value)
