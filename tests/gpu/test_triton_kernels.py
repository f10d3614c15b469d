"""The Triton kernels behind the farm's operators compute what those do on a CPU."""

import pytest
import torch

from farm_worker.speed import fp8
from farm_worker.speed.distance import relative_l2
from tests.support import gpu


@pytest.fixture(autouse=True)
def needs_fp8():
    if not fp8.runs_on(torch.device(gpu.DEVICE)):
        pytest.skip("this GPU has no FP8")


@pytest.mark.parametrize(("channels", "has_mean"), [(64, True), (128, False), (256, True)])
def test_heads_are_rotated_as_on_a_cpu_whether_or_not_their_bound_was_guessed(channels, has_mean):
    if channels == 256 and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only FlashAttention-3 takes such heads")
    torch.manual_seed(0)
    heads = torch.randn(2, 3, 1111, channels).bfloat16().transpose(1, 2)
    heads[1, -1, 2] *= 100
    mean = torch.randn(2, 1, 3, channels) if has_mean else None
    guess = torch.full((2, 3), 200.0)
    wanted, wanted_bound = torch.ops.farm.rotate_to_fp8(heads, mean, guess)

    on_gpu = [None if tensor is None else tensor.to(gpu.DEVICE) for tensor in (heads, mean, guess)]
    found, bound = torch.ops.farm.rotate_to_fp8(*on_gpu)
    assert (bound.cpu() > guess).sum() == 1
    assert torch.allclose(bound.cpu(), wanted_bound, rtol=1e-4)
    assert relative_l2(found.cpu(), wanted) < 0.002
