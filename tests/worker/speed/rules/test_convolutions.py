"""A convolution skips the copy that was made for it, and gives the stock result."""

import pytest
import torch
from torch.nn import functional

from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.convolutions import convolve_doubled
from tests.support.rewriting import rewritten

REWRITES = Recipe(rewrites=True)


def channels_last(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 5, 4), (3, 3, 2, 7)])
@pytest.mark.parametrize("bias", [None, torch.arange(5.0)])
def test_small_filters_give_the_convolution_of_a_doubled_picture(shape, bias):
    pictures = channels_last(*shape)
    weight = channels_last(5, 3, 3, 3)
    wanted = functional.conv2d(functional.interpolate(pictures, scale_factor=2), weight, bias, padding=1)
    assert relative_l2(convolve_doubled(pictures, weight, bias), wanted) < 1e-6


@pytest.mark.parametrize(
    ("enlarging", "convolving", "is_skipped"),
    [
        ({"scale_factor": 2.0, "mode": "nearest"}, {}, True),
        ({"scale_factor": (2.0, 2.0), "mode": "nearest-exact"}, {}, True),
        ({"scale_factor": 2.0, "mode": "bilinear"}, {}, False),
        ({"scale_factor": 3.0}, {}, False),
        ({"size": (9, 8)}, {}, False),
        ({"scale_factor": 2.0}, {"padding": 0}, False),
        ({"scale_factor": 2.0}, {"padding_mode": "circular"}, False),
        ({"scale_factor": 2.0}, {"stride": 2}, False),
        ({"scale_factor": 2.0}, {"groups": 2}, False),
        ({"scale_factor": 2.0}, {"kernel_size": 1}, False),
    ],
)
def test_only_doubled_pixels_under_a_plain_3x3_filter_are_skipped(enlarging, convolving, is_skipped):
    torch.compiler.reset()
    layer = torch.nn.Conv2d(4, 6, **{"kernel_size": 3, "padding": 1} | convolving)

    def model(pictures):
        return [layer(functional.interpolate(pictures, **enlarging))]

    pictures = channels_last(2, 4, 5, 4)
    found, code = rewritten(model, REWRITES, pictures)
    assert ("conv_transpose2d" in code) == is_skipped
    assert relative_l2(found, model(pictures)[0].detach()) < 1e-6


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_change_of_layout_is_skipped_only_where_the_filter_would_undo_it(layout):
    layer = torch.nn.Conv2d(4, 6, 3).to(memory_format=layout)

    def model(pictures):
        return [layer(pictures.contiguous())]

    pictures = channels_last(2, 4, 5, 4)
    wanted = model(pictures)[0].detach()
    found, code = rewritten(model, REWRITES, pictures)
    assert ("contiguous" not in code) == (layout == torch.channels_last)
    assert found.stride() == wanted.stride()
    assert relative_l2(found, wanted) < 1e-6
