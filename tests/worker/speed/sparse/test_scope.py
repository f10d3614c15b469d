"""Which calls may be sparse, and the grid that each kind of latents makes."""

from types import SimpleNamespace

import pytest
import torch

from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.speed.sparse.layout import Grid
from farm_worker.speed.sparse.scope import grid_of

WAN = {"patch_size": (1, 2, 2), "in_channels": 16}
WAN_480P = (1, 16, 21, 60, 104)


def grid(shape, config, step=10, steps=50, **arguments):
    denoiser = Denoiser("transformer", "Model", ("hidden_states",), "cpu")
    call = Call(denoiser, (torch.empty(shape, device="meta"),), arguments, None, Position(1, step, steps), 0)
    return grid_of(call, SimpleNamespace(config=config))


@pytest.mark.parametrize(
    ("shape", "config", "arguments", "wanted"),
    [
        (WAN_480P, WAN, {}, Grid(21, 30, 52)),
        ((1, 16, 16, 60, 104), WAN, {}, Grid(16, 30, 52)),
        ((1, 65, 31, 30, 53), {"patch_size": 1, "patch_size_t": 1, "in_channels": 65}, {}, Grid(31, 30, 53)),
        ((2, 13, 16, 60, 90), {"patch_size": 2, "patch_size_t": None, "in_channels": 16}, {}, Grid(13, 30, 45)),
        ((2, 22, 16, 96, 170), {"patch_size": 2, "patch_size_t": 2, "in_channels": 16}, {}, Grid(11, 48, 85)),
        ((2, 16, 256, 256), {"patch_size": 2, "in_channels": 16}, {}, Grid(1, 128, 128)),
        ((1, 14080, 128), {"patch_size": 1}, {"num_frames": 16, "height": 22, "width": 40}, Grid(16, 22, 40)),
        ((1, 16384, 64), {"patch_size": 1}, {}, Grid(1, 1, 16384)),
    ],
)
def test_the_grid_comes_from_the_latents_and_the_patches(shape, config, arguments, wanted):
    assert grid(shape, config, **arguments) == wanted


@pytest.mark.parametrize(("steps", "dense_steps"), [(50, 10), (28, 6), (15, 3), (4, 1), (1, 1)])
def test_the_first_fifth_of_the_steps_is_dense(steps, dense_steps):
    dense = [step for step in range(steps) if grid(WAN_480P, WAN, step, steps) is None]
    assert dense == list(range(dense_steps))


def test_few_tokens_a_unet_and_a_call_outside_the_steps_are_dense():
    assert grid((1, 16, 7, 60, 104), WAN) is None
    assert grid((2, 4, 256, 256), {"in_channels": 4}) is None
    assert grid(WAN_480P, WAN, step=0, steps=0) is None
