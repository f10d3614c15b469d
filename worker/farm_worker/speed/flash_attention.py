"""FlashAttention-3, for Hopper GPUs, in bfloat16 and in FP8."""

from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op

from farm_worker.calls.device import nvidia_capability
from farm_worker.speed import fp8

FROM_KEYS = 2048
FP8_FROM_TOKENS = 8192
"""Below these, on an H100, the stock kernel and the bfloat16 one are as fast."""
FP8_CHANNELS = (64, 128, 256)
SAMPLE_STRIDE = 61
HEADROOM = 2
"""How far a guessed bound is above the sample's. It costs one of FP8's fifteen octaves."""
ops = torch.ops.farm


class Fp8Heads(NamedTuple):
    """Heads in FP8, each with a scale of rows by heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_scale: Tensor
    key_scale: Tensor
    value_scale: Tensor
    mean_value: Tensor
    """It was taken off the values, and must be added to the output."""


def runs_on(device: torch.device) -> bool:
    return nvidia_capability(device)[0] == 9


def suits(query: Tensor, key: Tensor) -> bool:
    channels = int(query.shape[-1])
    if query.dtype != torch.bfloat16 or channels % 8 or channels > 256:
        return False
    return bool(key.shape[1] >= FROM_KEYS)


def suits_fp8(query: Tensor, key: Tensor) -> bool:
    return int(query.shape[-1]) in FP8_CHANNELS and are_long(query, key)


def are_long(query: Tensor, key: Tensor) -> bool:
    """Whether FP8 pays. A few queries, such as a soundtrack's, don't repay the rounding of many keys."""
    return bool(key.shape[1] >= FP8_FROM_TOKENS) and bool(query.shape[1] >= FP8_FROM_TOKENS)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, key_counts: Tensor | None = None) -> Tensor:
    output: Tensor = ops.flash.default(query, key, value, scale, key_counts=key_counts)
    return output


def attend_in_fp8(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    channels: int,
    key_counts: Tensor | None = None,
) -> Tensor:
    heads = quantize_heads(query, key, value)
    head_scales = (heads.query_scale, heads.key_scale, heads.value_scale)
    output: Tensor = ops.flash.default(heads.query, heads.key, heads.value, scale / channels, *head_scales, key_counts)
    return output + heads.mean_value


def quantize_heads(query: Tensor, key: Tensor, value: Tensor) -> Fp8Heads:
    """Rotate, centre and round the heads. Their scores grow by the number of channels.

    What all keys share leaves the softmax as it is, and what all values share can be added afterwards.
    Left in, the first would use up FP8's three bits, and the tensor cores' narrow sums would cut the second short.
    """
    mean_value = _sampled_mean(value)
    query, query_scale = _rotate_to_fp8(query, mean=None)
    key, key_scale = _rotate_to_fp8(key, mean=_sampled_mean(key))
    value, value_scale = _quantize_by_head(value - mean_value)
    return Fp8Heads(query, key, value, query_scale, key_scale, value_scale, mean_value)


def _rotate_to_fp8(heads: Tensor, mean: Tensor | None) -> tuple[Tensor, Tensor]:
    """The heads' bound is guessed from a sample, which spares a pass over them.

    No rotated channel exceeds the sum of the sizes of its token's channels.
    """
    sample = heads[:, ::SAMPLE_STRIDE].float()
    centred = sample if mean is None else sample - mean
    guess = centred.abs().sum(3).amax(1).clamp_min(fp8.TINY) * HEADROOM
    rotated = ops.rotate_to_fp8.default(heads, mean, guess)
    return rotated[0], rotated[1] / fp8.FP8_MAX


def _quantize_by_head(heads: Tensor) -> tuple[Tensor, Tensor]:
    quantized, scale = fp8.quantize(heads, heads.abs().amax(3, keepdim=True).amax(1, keepdim=True))
    return quantized, scale.flatten(1)


def _sampled_mean(heads: Tensor) -> Tensor:
    """The mean of a sample of the tokens, which is near enough."""
    return heads[:, ::SAMPLE_STRIDE].float().mean(1, keepdim=True)


@custom_op("farm::flash", mutates_args=(), device_types="cuda")
def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    key_counts: Tensor | None = None,
) -> Tensor:
    """The library's kernel, as an operator that compiled code can call.

    FP8 inputs bring a scale for each head.
    """
    library = import_module("fa3_fwd_interface")
    scales = {"q_descale": query_scale, "k_descale": key_scale, "v_descale": value_scale}
    if key_counts is None:
        output: Tensor = library.flash_attn_func(query, key, value, scale, **scales)
    else:  # this entry point reads each row's length on the GPU, so nothing waits for it
        output = library.flash_attn_with_kvcache(
            query, key, value, cache_seqlens=key_counts, softmax_scale=scale, num_splits=1, **scales
        )
    return output.contiguous()


@flash.register_fake
def _(query: Tensor, *_: object, **__: object) -> Tensor:
    return query.new_empty(query.shape, dtype=torch.bfloat16)
