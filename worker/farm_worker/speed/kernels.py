"""The library kernels that the compiler doesn't reach by itself, as operators that it can call."""

from functools import cache, partial
from importlib import import_module
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.library import custom_op

from farm_worker.speed.echo import first_attention

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
TINY = 1e-12


class InFp8(NamedTuple):
    matrix: Tensor
    one: Tensor
    unit: Tensor
    longest_row: Tensor


_in_fp8: WeakKeyDictionary[torch.UntypedStorage, dict[int, InFp8]] = WeakKeyDictionary()
"""Made at first use, and gone when the weight leaves the device."""


@custom_op("farm::flash", mutates_args=(), device_types="cuda")
def flash(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None,
    query_unit: Tensor | None = None, key_unit: Tensor | None = None, value_unit: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """FlashAttention-3, on rows by tokens by heads by channels. FP8 inputs bring a unit for each row and head."""
    attend = partial(import_module("fa3_fwd_interface").flash_attn_func, query, key, value, scale)
    units = {"q_descale": query_unit, "k_descale": key_unit, "v_descale": value_unit}
    inputs = [part for part in (query, key, value, *units.values()) if part is not None]
    return first_attention(lambda: attend(**units).contiguous(), inputs, scale)


@flash.register_fake
def _(query: Tensor, *_: object, **__: object) -> Tensor:
    return query.new_empty(query.shape, dtype=torch.bfloat16)


@custom_op("farm::linear_gelu", mutates_args=(), device_types="cuda")
def linear_gelu(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLAS applies GELU's tanh form as it writes the product, which saves a pass over the widest tensor."""
    product = torch._addmm_activation(bias, inputs.flatten(0, -2), weight.T, use_gelu=True)
    return product.view(*inputs.shape[:-1], -1)


@linear_gelu.register_fake
def _(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]))


def _fp8_copy(weight: Tensor) -> InFp8:
    copies = _in_fp8.setdefault(weight.untyped_storage(), {})
    if (place := weight.data_ptr()) not in copies:
        wide = weight.float()
        unit = wide.abs().max().clamp_min(TINY) / FP8_MAX
        copies[place] = InFp8((wide / unit).to(FP8).T, torch.ones_like(unit), unit, wide.norm(dim=1).max())
    return copies[place]


@custom_op("farm::linear_fp8", mutates_args=())
def linear_fp8(inputs: Tensor, weight: Tensor) -> Tensor:
    """FP8 inputs times the FP8 copy of a weight."""
    matrix, one, unit, _ = _fp8_copy(weight)
    product = torch._scaled_mm(inputs.flatten(0, -2), matrix, one, unit, out_dtype=torch.bfloat16, use_fast_accum=True)
    return product.view(*inputs.shape[:-1], -1)


@linear_fp8.register_fake
def _(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]), dtype=torch.bfloat16)


@custom_op("farm::longest_row", mutates_args=())
def longest_row(weight: Tensor) -> Tensor:
    return _fp8_copy(weight).longest_row.clone()


@longest_row.register_fake
def _(weight: Tensor) -> Tensor:
    return weight.new_empty((), dtype=torch.float32)


def forget_fp8(weight: Tensor) -> None:
    """For a weight that has changed in place."""
    _in_fp8.pop(weight.untyped_storage(), None)


@custom_op("farm::stored", mutates_args=())
def stored(values: Tensor) -> Tensor:
    """The compiler works these out once, and not again for each channel or layer that reads them."""
    return values.clone()


@stored.register_fake
def _(values: Tensor) -> Tensor:
    return torch.empty_like(values)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Orthogonal but for a factor of the root of its size, which keeps its entries exact in half precision."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device, torch.bfloat16)


@custom_op("farm::spread", mutates_args=())
def spread(heads: Tensor) -> Tensor:
    """Mixes each head's channels, so that no outlier stays in one. Dot products grow by the number of channels."""
    return heads @ _hadamard(heads.shape[-1], heads.device)


@spread.register_fake
def _(heads: Tensor) -> Tensor:
    return heads.new_empty(heads.shape)


@cache
def flash_fault(device: torch.device) -> str | None:
    """The start-up check: why FlashAttention-3 can't be used on this Hopper GPU, if it can't."""
    heads = torch.randn(3, 1, 512, 2, 128, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    query, key, value = heads.transpose(2, 3).float()
    wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)
    try:
        error = float((flash(*heads, None) - wanted).norm() / wanted.norm())
    except (ImportError, OSError, RuntimeError) as cause:
        return f"{type(cause).__name__}: {cause}"
    return None if error < 0.01 else f"Its result is {error:.0%} off."


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
