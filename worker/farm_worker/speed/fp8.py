"""Linear layers and attention in FP8, arranged so that outliers cost no more accuracy than ordinary values.

These run on traced values, and the compiler fuses the scaling into the kernels on either side.
"""

import torch
from torch import Tensor

from farm_worker.speed.kernels import FP8, FP8_MAX, TINY

ops = torch.ops.farm
ROUNDING = 1.15
"""The most that a product can grow when both of its factors are rounded to FP8."""


def quantize(values: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
    unit = ops.stored.default(bound.float().clamp_min(TINY) / FP8_MAX)
    return ops.stored.default((values.float() * ops.stored.default(unit.reciprocal())).to(FP8)), unit


def largest(tokens: Tensor) -> Tensor:
    return tokens.abs().amax(-1, keepdim=True).float()


def most_from_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What no output of a token can exceed, known without reading them: no dot product passes its vectors' lengths.

    It is about ten times too large, which costs three of FP8's fifteen octaves and none of its precision.
    """
    length = (inputs.float() * inputs.float()).sum(-1, keepdim=True).sqrt()
    most: Tensor = length * ops.longest_row.default(weight) * ROUNDING
    return most if bias is None else most + bias.abs().max()


def linear(small: Tensor, unit: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each token has its own unit, so a huge one can't flush the rest, nor one job's values round another's.

    The unit goes back on after the product, which lets that be cuBLAS's fastest kind.
    """
    product: Tensor = ops.linear_fp8.default(small, weight) * unit
    return product if bias is None else product + bias


def _by_head(heads: Tensor) -> tuple[Tensor, Tensor]:
    small, unit = quantize(heads, heads.abs().amax(3, keepdim=True).amax(1, keepdim=True))
    return small, unit.flatten(1)


def _usual(heads: Tensor) -> Tensor:
    """The mean of a sample of the tokens, which is near enough."""
    return heads[:, ::61].float().mean(1, keepdim=True)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, channels: int) -> Tensor:
    """On rows by tokens by heads by channels.

    What all keys share leaves the softmax as it is, and what all values share can be added afterwards. Left in, the
    first would use up FP8's three bits, and the second would be cut short by the tensor cores' narrow sums.
    """
    key, shared = ops.spread.default(key), _usual(value)
    (query, query_unit), (key, key_unit) = _by_head(ops.spread.default(query)), _by_head(key - _usual(key))
    value, value_unit = _by_head(value - shared)
    output: Tensor = ops.flash.default(query, key, value, scale / channels, query_unit, key_unit, value_unit)
    return output + shared
