"""A trained upscaler gives the same picture in tiles as whole."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from farm_worker.runners.upscaler.network import read_network
from farm_worker.runners.upscaler.tiles import in_tiles
from tests.support.upscalers import TRAINED


@pytest.fixture(scope="module")
def network():
    return read_network(TRAINED)


def as_frame(picture):
    return torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 255


@pytest.mark.slow
def test_tiles_equal_the_whole_frame_within_rounding(network):
    frame = torch.rand(1, 3, 71, 150, generator=torch.Generator().manual_seed(0))
    sizes = []

    def upscale(tile):
        sizes.append(tile.shape[2:])
        return network(tile)

    assert (in_tiles(upscale, frame, scale=4, side=36) - network(frame)).abs().max() < 0.01 / 255
    assert len(sizes) == 10
    assert max(max(size) for size in sizes) == 100


def test_it_gives_a_drawing_sharper_edges_than_bicubic_does(network):
    sharp = Image.new("RGB", (128, 128), "navy")
    ImageDraw.Draw(sharp).ellipse((20, 30, 100, 110), fill="orange")
    small = sharp.resize((32, 32), Image.Resampling.BICUBIC)
    bicubic = as_frame(small.resize(sharp.size, Image.Resampling.BICUBIC))
    upscaled = network(as_frame(small))
    assert (upscaled - as_frame(sharp)).square().mean() < 0.005
    assert upscaled.diff().abs().max() > 1.5 * bicubic.diff().abs().max()
