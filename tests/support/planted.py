"""Faults that only a quick path meets, planted in models and rules, and what the verifier made of them."""

import torch
from torch.nn import functional

from farm_worker.protocol import Verified
from farm_worker.speed import rewrites
from farm_worker.speed.rules.nodes import traced

OUTLIER = 1e9


def plant_wrong_rewrite(monkeypatch):
    monkeypatch.setitem(rewrites.RULES, functional.gelu, lambda node, recipe: traced(node.args[0]) * -4)


def overflow_finitely(vae):
    """Make its last activation pass float16's largest number, where a tanh turns the infinity into a 1."""
    vae.decoder.conv_act = _SaturatingActivation()


class _SaturatingActivation(torch.nn.Module):
    def forward(self, values):
        return functional.silu(torch.tanh(values * 6e4 * 8 / 6e4 / 8))


def with_open_gates(wan):
    """A random Wan's blocks add little to what passes through them. These add as much as trained ones."""
    for block in wan.transformer.blocks:
        block.scale_shift_table.data += 1
    return wan


def with_an_outlier(wan):
    """Give a layer of the second block a huge weight, on a channel that is always zero.

    The stock result doesn't feel it. In FP8 it sets the layer's scale, and the other weights round to zero.
    """
    activation, _, last_layer = wan.transformer.blocks[1].ffn.net
    activation.proj.weight.data[0] = 0
    activation.proj.bias.data[0] = 0
    last_layer.weight.data *= 10
    last_layer.weight.data[:, 0] = OUTLIER
    return wan


def verdicts(harness):
    return [report.verdict for report in harness.reports if isinstance(report, Verified)]


def outcomes(harness, part="transformer"):
    """For each speed-up in a part's last verdict: whether it was kept, or else the blocks that do without it."""
    verdict = [verdict for verdict in verdicts(harness) if verdict.part == part][-1]
    return {check.speed_up: check.kept and (check.blocks or True) for check in verdict.checks}
