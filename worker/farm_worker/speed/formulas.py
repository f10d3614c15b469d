"""Other ways to write common layers, with the same mathematics, from which the compiler makes much better kernels.

They run on traced values.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

GELU_SLOPE = -math.sqrt(8 / math.pi) * math.log2(math.e)


def _scaled(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    values = values if weight is None else values * weight
    return values if bias is None else values + bias


def layer_norm(inputs: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Two sums over a row that stays in registers. The compiler's own way divides at every element."""
    wide = inputs.float()
    centred = wide - wide.mean(-1, keepdim=True)
    variance = (centred * centred).mean(-1, keepdim=True)
    return _scaled(centred * (variance + eps).rsqrt(), weight, bias)


def group_norm(pictures: Tensor, groups: int, channels: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Reads and writes channels-last, as the convolutions on either side do."""
    wide = pictures.permute(0, 2, 3, 1).float()
    line_means, line_variances = (part.unflatten(2, (groups, -1)) for part in _moments_of_lines(wide))
    mean = line_means.mean((1, 3))
    offsets = line_means - mean[:, None, :, None]
    variance = (line_variances + offsets * offsets).mean((1, 3))
    gain = (variance + eps).rsqrt().repeat_interleave(channels // groups, 1) * weight
    shift = bias - mean.repeat_interleave(channels // groups, 1) * gain
    return torch.permute(wide * gain[:, None, None] + shift[:, None, None], (0, 3, 1, 2))


def _moments_of_lines(pictures: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel along each line, in one pass.

    Values are measured from the line's first, since the squares of a large mean would drown the variance.
    """
    offsets = pictures - pictures[:, :, :1]
    mean_offset = offsets.mean(2)
    variance = (offsets * offsets).mean(2) - mean_offset * mean_offset
    return pictures[:, :, 0] + mean_offset, variance.clamp_min(0)


def gelu(inputs: Tensor) -> Tensor:
    """The tanh form, as a sigmoid.

    On a GPU, `exp2` and `rsqrt` are one instruction each, where `exp` and a division are several.
    """
    wide = inputs.float()
    exponent = wide * (GELU_SLOPE + GELU_SLOPE * 0.044715 * (wide * wide))
    root_of_sigmoid = (1 + exponent.exp2()).rsqrt()
    return wide * root_of_sigmoid * root_of_sigmoid


def linear_by_parts(parts: list[Tensor], widths: list[int], weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on a concatenation, which then needn't be made."""
    columns = [weight[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]
    products = [functional.linear(part, own).float() for part, own in zip(parts, columns, strict=True)]
    return _scaled(reduce(torch.add, products), None, bias)


def attend_to_visible(
    attend: Callable[..., Tensor],
    heads: list[Tensor],
    query_masks: list[Tensor],
    key_masks: list[Tensor],
) -> Tensor:
    """Attention that ignores padding, by a kernel that takes a count of keys in place of a mask.

    The order of keys doesn't matter, so the visible ones move to the front. A query that sees
    nothing gets zeros. The heads are rows by tokens by heads by channels, and the masks rows by tokens.
    """
    query, key, value = heads
    visible = reduce(torch.logical_and, key_masks, torch.ones_like(key[:, :, 0, 0], dtype=torch.bool))
    counts = visible.sum(1, dtype=torch.int32)
    order = torch.argsort((~visible).to(torch.uint8), dim=1, stable=True)
    key, value = (tokens.gather(1, order[:, :, None, None].expand_as(tokens)) for tokens in (key, value))
    output = attend(query, key, value, key_counts=counts)
    sees_keys = reduce(torch.logical_and, query_masks, counts[:, None] > 0)
    return torch.where(sees_keys[:, :, None, None], output, 0)


def quarter_turn(pairs: Tensor, places: Tensor) -> Tensor:
    """Each pair (x, y) as (-y, x). `places` holds 0 and 1."""
    swapped = pairs.flip(-1)
    return torch.where(places == 0, -swapped, swapped)


def rotate_pairs(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of neighbouring bfloat16 channels.

    A pair is read as one word, so that no access is strided.
    """
    words = heads.contiguous().view(torch.int32)
    even = (words << 16).view(torch.float32)
    odd = (words & -65536).view(torch.float32)
    turned = even * cos - odd * sin, even * sin + odd * cos
    low, high = (part.to(torch.bfloat16).view(torch.int16).int() for part in turned)
    return ((high << 16) | (low & 65535)).view(torch.bfloat16)
