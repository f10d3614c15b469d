"""A UNet's kinds of block, channels-last, each with inputs for it."""

from functools import partial

import torch
from diffusers import Transformer2DModel
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D

CHANNELS = 64


def _with_inputs(block, *more_inputs):
    pictures = torch.randn(2, CHANNELS, 6, 10).to(memory_format=torch.channels_last)
    return block.to(memory_format=torch.channels_last).eval(), [pictures, *more_inputs]


def resnet(**settings):
    torch.manual_seed(0)
    return _with_inputs(ResnetBlock2D(in_channels=CHANNELS, temb_channels=8, **settings), torch.randn(2, 8))


def transformer(head_width=CHANNELS // 2, **settings):
    torch.manual_seed(0)
    block = Transformer2DModel(2, head_width, CHANNELS, cross_attention_dim=8, **settings)
    block.forward = partial(block.forward, return_dict=False)
    return _with_inputs(block, torch.randn(2, 5, 8))


def upsampler():
    torch.manual_seed(0)
    return _with_inputs(Upsample2D(CHANNELS, use_conv=True))


BLOCKS = {
    "resnet": resnet,
    "transformer": transformer,
    "narrow heads": partial(transformer, head_width=40),
    "upsampler": upsampler,
}
