"""Models and rules with a fault planted in them, which only a quick path meets."""

import torch
from torch.nn import functional

from farm_worker.speed import rewrites
from farm_worker.speed.rules.nodes import traced
from tests.support import tiny

OUTLIER = 1e9


def plant_wrong_rewrite(monkeypatch):
    monkeypatch.setitem(rewrites.RULES, functional.gelu, lambda node, recipe: traced(node.args[0]) * -4)


def overflowing_finitely():
    """Its last activation passes float16's largest number, and a tanh turns the infinity into a 1."""
    pipeline = tiny.stable_diffusion()
    pipeline.vae.decoder.conv_act = _SaturatingActivation()
    return pipeline


class _SaturatingActivation(torch.nn.Module):
    def forward(self, values):
        return functional.silu(torch.tanh(values * 6e4 * 8 / 6e4 / 8))


def plant_outlier(feed_forward):
    """Give the second layer a huge weight on a channel that is always zero.

    The stock result doesn't feel it. In FP8 it sets the layer's scale, and the other weights round to zero.
    """
    first = feed_forward.net[0].proj
    second = feed_forward.net[2]
    first.weight.data[0] = 0
    first.bias.data[0] = 0
    second.weight.data *= 30
    second.weight.data[:, 0] = OUTLIER
