"""The rule for convolutions whose input was just copied: enlarged, or put into another layout."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import arguments, example, traced


def convolution(node: Node, recipe: Recipe) -> Any:
    """Convolve the original and not its copy, if the output is channels-last: both formulas give that layout."""
    if node.kwargs or not _is_channels_last(example(node)):
        return None
    source, weight, bias = arguments(node, "input", "weight", "bias")
    [original] = arguments(source, "input")
    if _is_doubled(source) and _is_plain_3x3(node):
        return convolve_doubled(traced(original), traced(weight), traced(bias))
    if _is_made_channels_first(source):
        return torch.conv2d(traced(original), *map(traced, node.args[1:]))
    return None


def convolve_doubled(pictures: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same result from the small picture, with four products for each nine.

    A doubled pixel meets two neighbouring taps each way. So it spreads over 4x4 outputs, by the sums of those taps.
    """
    padded = functional.pad(weight.float().flip(2, 3), (1, 1, 1, 1))
    lines_merged = padded[:, :, 1:] + padded[:, :, :-1]
    merged = (lines_merged[..., 1:] + lines_merged[..., :-1]).to(weight.dtype)
    filters = merged.transpose(0, 1).contiguous(memory_format=torch.channels_last)
    return functional.conv_transpose2d(pictures, filters, bias, stride=2, padding=1)


def _is_channels_last(pictures: Tensor) -> bool:
    return pictures.ndim == 4 and statically_known_true(pictures.stride(1) == 1)


def _is_made_channels_first(node: Node) -> bool:
    """The convolution would only change it back."""
    return node.op == "call_method" and node.target == "contiguous" and _is_channels_last(example(node.args[0]))


def _is_doubled(node: Node) -> bool:
    if node.target is not functional.interpolate or len(node.users) != 1 or example(node).ndim != 4:
        return False
    _, _, factor, mode = arguments(node, "input", "size", "scale_factor", "mode")
    return factor in (2, (2, 2)) and mode in (None, "nearest", "nearest-exact")


def _is_plain_3x3(node: Node) -> bool:
    _, weight, _, *settings = arguments(node, "input", "weight", "bias", "stride", "padding", "dilation", "groups")
    stride, padding, dilation, groups = settings
    is_dense = stride == dilation == (1, 1) and groups == 1
    return is_dense and padding == (1, 1) and tuple(example(weight).shape[2:]) == (3, 3)
