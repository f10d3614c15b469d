"""Operators for the layers of UNets and VAEs. Each is plain torch, and a Triton kernel on a GPU."""

from torch import Tensor
from torch.library import custom_op
from torch.nn import functional

from farm_worker.calls.device import AMPERE, nvidia_capability
from farm_worker.speed.fp8 import HALF_DTYPES
from farm_worker.speed.triton_kernels import launching_triton

GEGLU_TILE = 64
MOST_GEGLU_INPUTS = 640
"""With more channels than this, cuBLAS and a separate gate are as fast on an H100."""
NARROW_HEADS = (40, 48)
NARROW_FROM_KEYS = 1024
"""With wider heads or fewer keys, cuDNN is as fast on an H200."""


def suits_group_norm(pictures: Tensor) -> bool:
    return pictures.dtype in HALF_DTYPES and nvidia_capability(pictures.device) >= AMPERE


def suits_geglu(weight: Tensor) -> bool:
    if weight.dtype not in HALF_DTYPES or nvidia_capability(weight.device)[0] != 9:
        return False
    outputs, inputs = map(int, weight.shape)
    return inputs <= MOST_GEGLU_INPUTS and inputs % GEGLU_TILE == 0 and outputs % (2 * GEGLU_TILE) == 0


def suits_narrow_attention(query: Tensor, key: Tensor) -> bool:
    if query.dtype not in HALF_DTYPES or nvidia_capability(query.device)[0] != 9:
        return False
    return int(query.shape[-1]) in NARROW_HEADS and bool(key.shape[1] >= NARROW_FROM_KEYS)


@custom_op("farm::group_norm", mutates_args=())
def group_norm(
    pictures: Tensor, offsets: Tensor | None, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool
) -> Tensor:
    """Add the offsets, normalize, and apply SiLU if asked.

    The pictures have their channels last, and the offsets are rows by channels.
    """
    wide = pictures.float() if offsets is None else pictures.float() + offsets[:, None, None]
    channels_first = wide.movedim(-1, 1).contiguous()  # on channels-last, a large mean drowns the variance
    normal = functional.group_norm(channels_first, groups, weight.float(), bias.float(), eps)
    output = functional.silu(normal) if silu else normal
    return output.movedim(1, -1).to(pictures.dtype).contiguous()


@group_norm.register_kernel("cuda")
def _(
    pictures: Tensor, offsets: Tensor | None, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool
) -> Tensor:
    with launching_triton():
        from farm_worker.speed.triton_kernels.group_norm import normalize

        offsets = None if offsets is None else offsets.contiguous()
        weight, bias = weight.contiguous(), bias.contiguous()
        output = normalize(pictures.contiguous().flatten(1, 2), offsets, groups, weight, bias, eps, silu=silu)
    return output.view(pictures.shape)


@group_norm.register_fake
def _(pictures: Tensor, *_: object) -> Tensor:
    return pictures.new_empty(pictures.shape)


@custom_op("farm::linear_geglu", mutates_args=())
def linear_geglu(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The first half of a linear layer's output times the GELU of the second. The kernel stores neither half."""
    values, gates = functional.linear(inputs, weight, bias).chunk(2, dim=-1)
    return values * functional.gelu(gates)


@linear_geglu.register_kernel("cuda")
def _(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    with launching_triton():
        from farm_worker.speed.triton_kernels.geglu import gated_linear

        output = gated_linear(inputs.contiguous().flatten(0, -2), weight.contiguous(), bias.contiguous())
    return output.view(*inputs.shape[:-1], -1)


@linear_geglu.register_fake
def _(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0] // 2))


@custom_op("farm::narrow_attention", mutates_args=())
def narrow_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attention of every query to every key. Each is rows by tokens by heads by channels."""
    return _stock_attention(query, key, value, scale)


@narrow_attention.register_kernel("cuda")
def _(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    with launching_triton():
        from farm_worker.speed.triton_kernels.narrow_attention import attend, takes

        if takes(query, key):
            return attend(query.contiguous(), key.contiguous(), value.contiguous(), scale)
    return _stock_attention(query, key, value, scale)


@narrow_attention.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


def _stock_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Torch has the heads before the tokens."""
    output = functional.scaled_dot_product_attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale=scale
    )
    return output.transpose(1, 2).contiguous()
