"""A UNet's skip connections are joined along a contiguous axis, and nothing else changes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from farm_worker.speed.skip_connections import join_quickly
from tests.support import tiny


class Joins(TorchDispatchMode):
    """Notes whether each `cat` of pictures was given contiguous ones."""

    def __init__(self):
        super().__init__()
        self.contiguous = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.cat.default and args[0][0].ndim == 4:
            self.contiguous.append(all(part.is_contiguous() for part in args[0]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("with_freeu", [False, True])
@torch.no_grad()
def test_a_unet_gives_the_same_bits(layout, with_freeu):
    unet = tiny.stable_diffusion().unet.to(memory_format=layout)
    if with_freeu:
        unet.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4)
    inputs = (torch.randn(2, 4, 8, 12), 1, torch.randn(2, 3, unet.config.cross_attention_dim))
    wanted = unet(*inputs).sample

    join_quickly(unet, compiled_blocks=[])
    with Joins() as joins:
        found = unet(*inputs).sample
    assert type(found) is torch.Tensor
    assert torch.equal(found, wanted)
    assert found.stride() == wanted.stride()
    assert joins.contiguous
    assert with_freeu or all(joins.contiguous)
