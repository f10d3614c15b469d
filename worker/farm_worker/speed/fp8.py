"""Linear layers in FP8, arranged so that outliers cost no more accuracy than ordinary values.

The plain functions run on traced values, and the compiler fuses their scaling into the kernels on either side.
"""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.library import custom_op

from farm_worker.speed import kernels  # noqa: F401 - it registers `stored`

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
TINY = 1e-12
ROUNDING = 1.15
"""The most that a product can grow when both of its factors are rounded to FP8."""
ops = torch.ops.farm


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def quantize(values: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
    """The values in FP8, and the scale that gives them back. None of them may exceed `bound`."""
    scale = ops.stored.default(bound.float().clamp_min(TINY) / FP8_MAX)
    quantized = (values.float() * ops.stored.default(scale.reciprocal())).to(FP8)
    return ops.stored.default(quantized), scale


def largest(tokens: Tensor) -> Tensor:
    """Each token's largest channel."""
    return tokens.abs().amax(-1, keepdim=True).float()


def bound_of_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A bound on each token's outputs that needn't read them: no dot product passes its vectors' lengths.

    It is about ten times too large, which costs three of FP8's fifteen octaves and none of its precision.
    """
    length = (inputs.float() * inputs.float()).sum(-1, keepdim=True).sqrt()
    bound: Tensor = length * ops.longest_row.default(weight) * ROUNDING
    return bound if bias is None else bound + bias.abs().max()


def linear(quantized: Tensor, scale: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on quantized tokens.

    Each token has its own scale, so a huge one can't flush the rest, nor one job's values round another's.
    The scale goes back on after the product, which lets that be cuBLAS's fastest kind.
    """
    product: Tensor = ops.linear_fp8.default(quantized, weight) * scale
    return product if bias is None else product + bias


class _WeightCopy(NamedTuple):
    matrix: Tensor
    one: Tensor
    scale: Tensor
    longest_row: Tensor


_copies: WeakKeyDictionary[torch.UntypedStorage, dict[int, _WeightCopy]] = WeakKeyDictionary()
"""Each is made at its first use, and goes when its weight leaves the device."""


def _copy_of(weight: Tensor) -> _WeightCopy:
    copies = _copies.setdefault(weight.untyped_storage(), {})
    address = weight.data_ptr()
    if address not in copies:
        wide = weight.float()
        scale = wide.abs().max().clamp_min(TINY) / FP8_MAX
        matrix = (wide / scale).to(FP8).T
        copies[address] = _WeightCopy(matrix, torch.ones_like(scale), scale, wide.norm(dim=1).max())
    return copies[address]


def forget_copy(weight: Tensor) -> None:
    """Drop the FP8 copy of a weight that has changed in place."""
    _copies.pop(weight.untyped_storage(), None)


def bytes_of_copies(models: Iterable[torch.nn.Module]) -> int:
    return sum(weight.numel() for model in models for weight in model.parameters())


@custom_op("farm::linear_fp8", mutates_args=())
def linear_fp8(inputs: Tensor, weight: Tensor) -> Tensor:
    """FP8 inputs times the FP8 copy of a weight."""
    copy = _copy_of(weight)
    product = torch._scaled_mm(
        inputs.flatten(0, -2),
        copy.matrix,
        copy.one,
        copy.scale,
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    return product.view(*inputs.shape[:-1], -1)


@linear_fp8.register_fake
def _(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]), dtype=torch.bfloat16)


@custom_op("farm::longest_row", mutates_args=())
def longest_row(weight: Tensor) -> Tensor:
    return _copy_of(weight).longest_row.clone()


@longest_row.register_fake
def _(weight: Tensor) -> Tensor:
    return weight.new_empty((), dtype=torch.float32)
